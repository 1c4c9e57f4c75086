"""`workbridge logs`, `wait` and `cancel`: the commands that take an operation's id."""

import sys

import click

from workbridge import WorkbridgeError
from workbridge.cli.client_options import (
    DurationType,
    create_client,
    json_option,
    print_json,
    url_option,
)
from workbridge.cli.messages import escape_control_characters, print_notice
from workbridge.cli.workspace.operation_output import (
    EXIT_OUTPUT_INCOMPLETE,
    PrintedOutput,
    ProgressSpinner,
    exit_on_error,
    exit_on_write_error,
    print_document,
    relay_output,
    report_exit_status,
    write_bytes,
)
from workbridge.protocol.api.documents import OperationDocument

# The worker sends SIGKILL after 2 s.
CANCEL_WAIT_SECONDS = 5


@click.command(epilog='\b\nExample:\n  workbridge logs -f "$(workbridge exec --no-wait -- make)"')
@click.option(
    "-f", "--follow", is_flag=True, help="Follow it to its end, and exit as `exec` would."
)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON per chunk.")
@url_option
@click.argument("operation_id", metavar="ID")
def logs(follow: bool, as_json: bool, url: str | None, operation_id: str) -> None:
    """Print an operation's stdout and stderr from the start. Ctrl-C leaves it running."""
    client = create_client(url)
    with exit_on_error() if follow else exit_on_write_error():
        output = relay_output(client.operation(operation_id), follow=follow, as_json=as_json)
        if follow:
            sys.exit(report_exit_status(output))
        sys.exit(EXIT_OUTPUT_INCOMPLETE if output.dropped_bytes else 0)


@click.command(epilog='\b\nExample:\n  workbridge wait --timeout 10m "$id" | jq .result.exitCode')
@click.option(
    "--timeout", type=DurationType(), help="Stop waiting after this long, with exit status 75."
)
@json_option
@url_option
@click.argument("operation_id", metavar="ID")
def wait(timeout: float | None, as_json: bool, url: str | None, operation_id: str) -> None:
    """Wait for an operation to end, and exit as `exec` would. Ctrl-C leaves it running."""
    client = create_client(url)
    with exit_on_error():
        operation = client.operation(operation_id)
        with ProgressSpinner(while_running=True) as spinner:
            document = operation.join(timeout, on_status=spinner.update)
        if as_json:
            sys.exit(report_exit_status(print_document(operation, document)))
        write_bytes("stdout", f"{_describe_operation(document)}\n".encode())
        sys.exit(report_exit_status(PrintedOutput(document)))


@click.command(epilog="\b\nExample:\n  workbridge cancel $(workbridge ops -q --state queued)")
@json_option
@url_option
@click.argument("operation_ids", metavar="ID...", nargs=-1, required=True)
def cancel(as_json: bool, url: str | None, operation_ids: tuple[str, ...]) -> None:
    """Cancel operations. Queued ones never start; a command gets SIGTERM, then SIGKILL."""
    client = create_client(url)
    cancelled_operations = []
    for operation_id in operation_ids:
        try:
            operation = client.operation(operation_id)
            operation.cancel()
            cancelled_operations.append(operation)
        except WorkbridgeError as error:
            print_notice(f"{operation_id}: {error}")
    # Wait only after all are cancelled, or the next queued one could start when the first ends.
    documents = [operation.poll(CANCEL_WAIT_SECONDS) for operation in cancelled_operations]
    if as_json:
        print_json({"operations": documents})
    else:
        for document in documents:
            click.echo(_describe_operation(document))
    sys.exit(len(cancelled_operations) < len(operation_ids))


def _describe_operation(document: OperationDocument) -> str:
    detail = document.ending if document.ended else "its worker has not confirmed the cancellation"
    suffix = f": {detail}" if detail and detail.lower() != document.state else ""
    return escape_control_characters(f"{document.operation_id} {document.state}{suffix}")

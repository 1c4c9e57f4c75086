"""`workbridge exec`: a sandboxed command that behaves like a local one."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Thread

import click

from workbridge import NotStarted, Operation, OutcomeUnknown, WorkbridgeError
from workbridge.cli.client_options import (
    DurationType,
    create_client,
    encode_json,
    find_default_workdir,
    url_option,
)
from workbridge.cli.workspace.operation_output import (
    EXIT_OUTPUT_INCOMPLETE,
    EXIT_SIGNAL_BASE,
    EXIT_USAGE,
    OutputWriteError,
    PrintedOutput,
    ProgressSpinner,
    exit_on_error,
    print_document,
    print_warning,
    relay_output,
    report_exit_status,
    write_bytes,
)
from workbridge.cli.workspace.options import (
    workspace_option,
    worktree_option,
)
from workbridge.cli.workspace.stdin_forwarding import (
    StdinForwarder,
    has_pending_input,
    is_stdin_redirected,
    read_stdin,
)
from workbridge.cli.workspace.terminal_size import get_terminal_size
from workbridge.client.operation import QUEUE_POLL_SECONDS
from workbridge.protocol.link.command_io import CLOSED_CODE, COMMAND_IO_FEATURE
lazy from workbridge.cli.workspace.terminal import run_terminal


def _parse_variables(
    _context: click.Context, _parameter: click.Parameter, entries: tuple[str, ...]
) -> dict[str, str]:
    variables = {}
    for entry in entries:
        name, has_value, value = entry.partition("=")
        if not has_value and name not in os.environ:
            raise click.BadParameter(f"{name} is not set here; use NAME=VALUE")
        variables[name] = value if has_value else os.environ[name]
    return variables


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog="""\b
Examples:
  workbridge exec -- pytest -k 'not slow'
  workbridge exec -w api --timeout 2h 'make clean && make'
  id=$(workbridge exec --no-wait --detached -- npm run dev)

\b
Exit status: the command's own, or
  74     some of its input, or of a successful command's output, was dropped
  124    it timed out
  125    it never started, so it is safe to try again
  128+N  signal N ended it
  255    its outcome is unknown""",
)
@workspace_option
@click.option("-C", "--cwd", metavar="PATH", help="A directory of the workspace to start in.")
@worktree_option
@click.option("--timeout", type=DurationType(), help="How long it may run. Default: 1h.")
@click.option("--queue-timeout", type=DurationType(), help="How long it may queue. Default: 1h.")
@click.option(
    "-e",
    "--env",
    "variables",
    metavar="NAME[=VALUE]",
    multiple=True,
    callback=_parse_variables,
    help="Set a variable; without a value, to the one that it has here. May be repeated.",
)
@click.option("-n", "--no-stdin", is_flag=True, help="Do not pass stdin on.")
@click.option("-t", "--tty", "has_terminal", is_flag=True, help="Give it a terminal.")
@click.option(
    "--detached/--no-detached",
    default=None,
    help="Neither wait for the workspace nor hold it. The default with -t.",
)
@click.option("--no-wait", is_flag=True, help="Print the operation's id and return at once.")
@click.option("--idempotency-key", metavar="KEY", help="Join the command first sent with this key.")
@click.option("--json", "as_json", is_flag=True, help="Print the operation, not its output.")
@url_option
@click.argument("command", nargs=-1, required=True)
def exec(
    workspace: str | None,
    cwd: str | None,
    worktree: str | None,
    timeout: float | None,
    queue_timeout: float | None,
    variables: dict[str, str],
    no_stdin: bool,
    has_terminal: bool,
    detached: bool | None,
    no_wait: bool,
    idempotency_key: str | None,
    as_json: bool,
    url: str | None,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND in a workspace, stream its output and exit with its status.

    One argument is bash text; several are a program and its arguments. Ctrl-C cancels it. A
    stdin that is not a terminal is passed on. With -t, ~. at the start of a line detaches.
    """
    if has_terminal and (no_stdin or (as_json and not no_wait)):
        raise click.UsageError("-t cannot go with -n, nor with --json unless --no-wait is given")
    if has_terminal and not no_wait:
        check_terminal_support()
    interrupt_handler = InterruptHandler()
    with exit_on_error():
        client = create_client(url)
        workspace, default_cwd = find_default_workdir(client, workspace, worktree)
        target_workspace = client.workspace(workspace, worktree=worktree)
        if has_terminal and os.environ.get("TERM"):
            variables = {"TERM": os.environ["TERM"], **variables}
        start = partial(
            target_workspace.start,
            command[0] if len(command) == 1 else command,
            cwd=default_cwd if cwd is None else cwd,
            timeout=timeout,
            queue_timeout=queue_timeout,
            detached=detached,
            idempotency_key=idempotency_key or None,
            env=variables,
            terminal=get_terminal_size() if has_terminal else None,
        )
        has_input = not (no_stdin or has_terminal) and is_stdin_redirected()
        operation, forwarder = _start_command(start, has_input, no_wait)
        interrupt_handler.operation = operation
        try:
            if no_wait:
                _print_started(operation, as_json)
                return
            if has_terminal:
                exit_status = follow_terminal(operation, url, from_start=True)
            else:
                exit_status = _follow_operation(operation, as_json)
        except NotStarted as error:
            if not interrupt_handler.signal_number:
                raise
            print_warning(f"not started: {error}")
        finally:
            if forwarder and forwarder.error:
                print_warning(f"the command did not receive all of stdin: {forwarder.error}")
    if forwarder and forwarder.error:
        exit_status = EXIT_OUTPUT_INCOMPLETE
    signal_number = interrupt_handler.signal_number
    sys.exit(EXIT_SIGNAL_BASE + signal_number if signal_number else exit_status)


def _start_command(
    start: Callable[..., Operation], has_input: bool, no_wait: bool
) -> tuple[Operation, StdinForwarder | None]:
    if not has_input:
        return start(), None
    if no_wait:  # An inherited stdin may never end.
        return start(stdin=b"".join(iter(read_stdin, b"")) if has_pending_input() else None), None
    try:
        operation = start(open_stdin=True)
    except NotStarted as error:
        is_unsupported = f"`{COMMAND_IO_FEATURE}`" in str(error) or "`openStdin`" in str(error)
        if not is_unsupported or has_pending_input():
            raise
        return start(), None
    return operation, StdinForwarder(operation)


def check_terminal_support() -> None:
    if sys.platform == "win32":
        raise click.UsageError("A terminal needs Linux, macOS or WSL")


def follow_terminal(operation: Operation, url: str | None, *, from_start: bool) -> int:
    """Attach to the terminal of `operation`, and return the exit status."""
    with ProgressSpinner() as spinner:
        document = operation.poll()
        while document.state == "queued":
            spinner.update(document)
            document = operation.poll(QUEUE_POLL_SECONDS, cursor="0")
    reattach_hint = f"return to it with `workbridge attach {operation.id}`"
    try:
        signal_number = run_terminal(url, operation.id, from_start=from_start)
    except OutcomeUnknown as error:
        if error.code == "BAD_REQUEST":
            print_warning(f"{error} Follow it with `workbridge logs -f {operation.id}`.")
            return EXIT_USAGE
        if error.code == CLOSED_CODE:  # It ended before the terminal was attached.
            return report_exit_status(relay_output(operation))
        raise OutcomeUnknown(f"{error} If it still runs, {reattach_hint}.") from None
    if signal_number is None:
        return report_exit_status(PrintedOutput(operation.join()))
    print_warning(f"detached; {reattach_hint}")
    return signal_number and EXIT_SIGNAL_BASE + signal_number


def _print_started(operation: Operation, as_json: bool) -> None:
    line = encode_json(operation.poll()) if as_json else operation.id.encode()
    try:
        write_bytes("stdout", line + b"\n")
    except OutputWriteError, BrokenPipeError:
        print_warning(f"the command was started as {operation.id}")
        raise


def _follow_operation(operation: Operation, as_json: bool) -> int:
    """Print the output of `operation`, and return the exit status."""
    if as_json:
        with ProgressSpinner(while_running=True) as spinner:
            document = operation.join(on_status=spinner.update)
        return report_exit_status(print_document(operation, document))
    try:
        return report_exit_status(relay_output(operation))
    except OutputWriteError, OSError:
        # A local command would get SIGPIPE or a write error.
        _cancel_operation(operation)
        raise


class InterruptHandler:
    """The first SIGINT or SIGTERM cancels `operation`, and its output continues; a second exits."""

    def __init__(self) -> None:
        self.operation: Operation | None = None
        self.signal_number = 0
        signal.signal(signal.SIGINT, self._handle_signal)
        signal.signal(signal.SIGTERM, self._handle_signal)

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        if self.signal_number or self.operation is None:
            sys.exit(EXIT_SIGNAL_BASE + signal_number)  # an interrupted `start` cancels its command
        self.signal_number = signal_number
        # The main thread may be blocked writing to a full pipe.
        Thread(target=_cancel_operation, args=[self.operation], daemon=True).start()


def _cancel_operation(operation: Operation) -> None:
    with suppress(WorkbridgeError):  # the thread that follows the operation gets the same error
        operation.cancel()

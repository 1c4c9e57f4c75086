"""`workbridge shell` and `workbridge attach`."""

import sys

import click

from workbridge.cli.client_options import create_client, url_option
from workbridge.cli.workspace import execute
from workbridge.cli.workspace.operation_output import exit_on_error

_SHELL_OPTIONS = ("workspace", "cwd", "worktree", "variables", "timeout", "url")


@click.command(
    params=[parameter for parameter in execute.exec.params if parameter.name in _SHELL_OPTIONS],
    epilog="To detach, type ~. at the start of a line. `workbridge attach ID` returns to it.",
)
@click.pass_context
def shell(
    context: click.Context, /, timeout: float | None, url: str | None, **options: object
) -> None:
    """Open an interactive bash in a workspace's sandbox. It holds no lock.

    Without --timeout, it may run for as long as the gateway allows.
    """
    with exit_on_error():
        timeout = timeout or create_client(url).capabilities().max_operation_timeout_ms / 1000
    context.invoke(
        execute.exec, command=("exec bash",), has_terminal=True, timeout=timeout, url=url, **options
    )


@click.command(epilog="To detach, type ~. at the start of a line.")
@url_option
@click.argument("operation_id", metavar="ID")
def attach(url: str | None, operation_id: str) -> None:
    """Connect this terminal to that of a running command, and exit as `exec` would."""
    execute.check_terminal_support()
    with exit_on_error():
        operation = create_client(url).operation(operation_id)
        sys.exit(execute.follow_terminal(operation, url, from_start=False))

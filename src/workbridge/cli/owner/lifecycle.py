"""`reload`, `down` and `dashboard`."""

import html
import sys
lazy import webbrowser

import click

from workbridge import state
from workbridge.cli.messages import describe_running_operations
from workbridge.cli.owner.options import request_change, worker_id_option
from workbridge.client.control import find_running_worker
from workbridge.protocol.control import GetDashboardLink, Reload, RunningOperation, Stop


@click.command()
@worker_id_option
def reload(worker_id: str | None) -> None:
    """Apply the settings file to the running worker. If it is invalid, nothing changes."""
    request_change(worker_id, Reload())


@click.command()
@click.option("--force", is_flag=True, help="Cancel every command, instead of waiting.")
@worker_id_option
def down(force: bool, worker_id: str | None) -> None:
    """Stop the running worker, and the gateway of `up`.

    It cancels detached commands and jobs at once, and waits for other commands.
    """
    worker = find_running_worker(worker_id)
    printed_lines: set[str] = set()
    for operations in worker.stream_results(
        Stop(should_cancel_all=force), list[RunningOperation], timeout=None
    ):
        for line in describe_running_operations(operations):
            if line not in printed_lines:
                printed_lines.add(line)
                click.echo(line)
    click.echo("Stopped.")


@click.command()
@click.option("--print", "print_only", is_flag=True, help="Print the link and open no browser.")
@worker_id_option
def dashboard(print_only: bool, worker_id: str | None) -> None:
    """Open the dashboard of `up`, signed in and able to decide approval requests."""
    link = find_running_worker(worker_id).send_request(GetDashboardLink(), str)
    click.echo(link)
    if not print_only and sys.stdout.isatty():
        # Through a private file, because other users can read the browser's arguments.
        page = state.get_state_directory() / "dashboard.html"
        redirect = f'<meta http-equiv="refresh" content="0; url={html.escape(link)}">\n'
        state.write_private_file(page, redirect)
        webbrowser.open(page.as_uri())

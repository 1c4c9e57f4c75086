"""The options and output that the owner's commands share."""

import click

from workbridge.cli.messages import escape_control_characters
from workbridge.cli.variable_option import WORKER_ID_VARIABLES, VariableOption
from workbridge.client.control import find_running_worker
from workbridge.protocol.control import ChangeReport, ControlRequest

worker_id_option = click.option(
    "--worker-id",
    cls=VariableOption,
    envvar=WORKER_ID_VARIABLES,
    metavar="ID",
    help="The worker; needed only if several are running.",
)
once_option = click.option(
    "--once", is_flag=True, help="Do not save it: it lasts until the worker stops."
)


def request_change(worker_id: str | None, request: ControlRequest) -> None:
    """Send `request` to the running worker, and print what it changed."""
    for message in find_running_worker(worker_id).send_request(request, ChangeReport).messages:
        click.echo(escape_control_characters(message))

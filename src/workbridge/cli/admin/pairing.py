"""`invite` and `pair`."""

import os
import shlex
from typing import Any
from urllib.parse import urlsplit

import click

from workbridge import state
from workbridge.cli.admin.gateway_api import (
    admin_url_option,
    load_admin_address,
    normalize_base_url,
    send_json,
)
from workbridge.cli.options import report_setup_errors, settings_options
from workbridge.cli.variable_option import WORKER_ID_VARIABLES, VariableOption
from workbridge.protocol.link.frames import ENROL_PATH, Enrolment
from workbridge.state import SetupError
from workbridge.upstream import is_loopback
from workbridge.worker.link.identity import Identity, get_worker_directory


@click.command(
    epilog="Example: workbridge invite --worker-id laptop --url https://gw.example.com/v1"
)
@click.option("--worker-id", required=True, metavar="ID", help="The new worker's id.")
@admin_url_option
@click.option("--tenant", metavar="ID", help="Let this LibreChat tenant's users use the worker.")
@settings_options()
def invite(worker_id: str, url: str | None, tenant: str | None, **flags: Any) -> None:
    """Create a pairing code, and print the line to run on the new worker's machine.

    It needs the gateway's admin token, from CODEAPI_BRIDGE_TOKEN or the gateway's settings.
    """
    url, token = load_admin_address(url, flags)
    body: dict[str, object] = {"workerId": worker_id}
    if tenant:
        body["binding"] = {"tenantId": tenant, "principal": {"type": "tenant", "id": tenant}}
    code = send_json("POST", f"{url}/bridge/pairings", body, token)["code"]
    click.echo("Within 10 minutes, run this on the worker's machine:", err=True)
    click.echo(shlex.join(["workbridge", "pair", url, code, "--worker-id", worker_id]))


@click.command(epilog="Example: workbridge pair https://gw.example.com/v1 CODE --worker-id laptop")
@click.argument("url")
@click.argument("code")
@click.option(
    "--worker-id",
    required=True,
    cls=VariableOption,
    envvar=WORKER_ID_VARIABLES,
    metavar="ID",
    help="The id that the code was made for.",
)
@click.option(
    "--allow-insecure-http", is_flag=True, help="Accept plain HTTP to a gateway on another machine."
)
def pair(url: str, code: str, worker_id: str, allow_insecure_http: bool) -> None:
    """Enrol this machine with a gateway."""
    with report_setup_errors():
        worker_directory = state.make_private_directory(get_worker_directory(worker_id))
        url = normalize_base_url(url)
        if urlsplit(url).scheme == "http" and not is_loopback(url) and not allow_insecure_http:
            raise SetupError(
                "Over plain HTTP, anyone on the route could run commands on this machine. Use "
                "https://, or --allow-insecure-http on a network that you trust."
            )
    identity = Identity.generate(worker_id, url)
    send_json("POST", url + ENROL_PATH, Enrolment(worker_id, code, identity.public_key))
    identity.save(worker_directory)
    program = os.path.basename(click.get_current_context().find_root().info_name or "")
    click.echo(f"Paired as {worker_id}. Now serve a directory:")
    click.echo(
        f"  {program} run --worker-id {worker_id} --workspace DIR "
        "--allow-workspace-writes --allow-workspace-commands"
    )

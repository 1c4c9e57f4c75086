"""`workbridge mcp`."""

import gc
import logging
import shlex
import socket
import sys
from functools import partial
from importlib.util import find_spec

import click

from workbridge.cli.client_options import url_option
from workbridge.cli.messages import print_notice
from workbridge.client.address import normalize_url, read_local_url
from workbridge.text_input import read_variable

# These import the gateway and the worker, need a POSIX system, and need the `mcp` extra.
lazy from workbridge.cli.daemon.up_settings import check_up_flags
lazy from workbridge.client.mcp.local import UpRecord, ensure_served
lazy from workbridge.client.mcp.process import serve_mcp
lazy from workbridge.limits.log_buffer import buffer_output
lazy from workbridge.limits.overloads import enable_overload_records


@click.command(
    epilog="""\b
Examples:
  claude mcp add workbridge -- workbridge mcp ~/src/api
  workbridge mcp --up-flags '--allow-registries' ~/src/api
  workbridge mcp --http --port 8751"""
)
@click.option("--http", is_flag=True, help="Serve streamable HTTP at /mcp, to holders of a token.")
@click.option("--host", default="127.0.0.1", show_default=True, help="With --http: the address.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8751,
    metavar="N",
    help="With --http: the port. Default: 8751.",
)
@click.option(
    "--allow-origin",
    "allowed_origins",
    multiple=True,
    metavar="ORIGIN",
    help="With --http: accept this Origin header, besides loopback ones. Repeatable.",
)
@click.option("--up-flags", default="", metavar="FLAGS", help="Flags that `up` must run with.")
@url_option
@click.argument("directories", metavar="[DIR or ID=DIR]...", nargs=-1)
def mcp(
    http: bool,
    host: str,
    port: int,
    allowed_origins: tuple[str, ...],
    up_flags: str,
    url: str | None,
    directories: tuple[str, ...],
) -> None:
    """Serve the workspace tools to an MCP client, over stdio or HTTP.

    With DIR it offers only those directories, and starts `workbridge up` in the background unless
    a local gateway is running. Without, it offers every workspace of the gateway.
    """
    gc.disable()  # `serve_mcp` enables it after the imports, which leave no garbage.
    check_mcp_extra()
    workspace_ids = []
    if directories and sys.platform == "win32":
        raise click.UsageError(
            "DIR needs a worker, which does not run on Windows: omit DIR, and set WORKBRIDGE_URL "
            "and WORKBRIDGE_TOKEN to a gateway in WSL or on another machine"
        )
    if directories:
        requested_url = url or read_variable("WORKBRIDGE_URL")
        if requested_url and normalize_url(requested_url) != read_local_url():
            raise click.UsageError("DIR needs the local gateway: omit --url or WORKBRIDGE_URL")
        flags = split_up_flags(up_flags)
        workspace_ids = ensure_served(directories, flags, partial(_check_gateway, flags))
    elif up_flags:
        raise click.UsageError(f"--up-flags {shlex.quote(up_flags)} has no effect without a DIR")

    buffer_output("stderr")
    enable_overload_records()
    logging.basicConfig(format="workbridge: %(message)s")
    listener = _create_listener(host, port) if http else None
    serve_mcp(url or None, workspace_ids, listener, allowed_origins)


def check_mcp_extra() -> None:
    if not find_spec("mcp"):
        raise click.ClickException("This needs the `mcp` extra: install 'workbridge[mcp]'")


def split_up_flags(up_flags: str) -> list[str]:
    try:
        return shlex.split(up_flags)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--up-flags") from error


def _check_gateway(up_flags: list[str], record: UpRecord) -> None:
    if up_flags or record.started_by_mcp:  # otherwise there is nothing to compare
        check_up_flags(up_flags, record)


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    url_host = f"[{host}]" if ":" in host else host
    print_notice(f"serving MCP at http://{url_host}:{listener.getsockname()[1]}/mcp")
    return listener

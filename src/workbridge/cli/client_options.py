"""The options, the client and the JSON output of the commands that call a gateway."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from workbridge import AsyncClient, Client, WorkbridgeError
from workbridge.cli.messages import print_notice
from workbridge.client.control import locate_directory
from workbridge.protocol.durations import parse_duration


class DurationType(click.ParamType[float]):
    """A number of seconds, parsed from `90`, `1.5s`, `10m` or `1h30m`."""

    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            return parse_duration(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


def url_option[F: Callable[..., Any]](command: F) -> F:
    # There is no --token: other users of a machine can read a process's arguments.
    help_text = (
        "The gateway; WORKBRIDGE_TOKEN is its token. Default: WORKBRIDGE_URL, or the local one."
    )
    return click.option("--url", metavar="URL", help=help_text)(command)


def json_option[F: Callable[..., Any]](command: F) -> F:
    return click.option(
        "--json/--no-json",
        "as_json",
        default=lambda: not sys.stdout.isatty(),
        help="Print JSON, which is the default unless stdout is a terminal.",
    )(command)


def create_client(url: str | None) -> Client:
    """Create a client for `url`, or for the default gateway. It connects on first use."""
    return Client(url or None, on_retry=_report_retry)


def find_default_workdir(
    client: Client | AsyncClient, workspace_id: str | None, worktree: str | None = None
) -> tuple[str | None, str | None]:
    """Return a workspace id and a `cwd` for a call, taking what is missing from the process's.

    The current directory counts only if a worker on this machine serves it to `client`'s gateway,
    and if it is inside `workspace_id` and `worktree`, where those are given.
    """
    try:
        location = locate_directory(Path.cwd(), client.url)
    except FileNotFoundError:  # The current directory was deleted.
        location = None
    if location is None or (workspace_id and workspace_id != location.workspace_id):
        return workspace_id or None, None
    checkout = Path(".worktrees", worktree) if worktree else Path()
    if checkout not in location.relative_path.parents:
        return location.workspace_id, None
    return location.workspace_id, str(location.relative_path.relative_to(checkout))


def create_async_client(url: str | None) -> AsyncClient:
    """As `create_client`, for a command that uses streams."""
    return AsyncClient(url or None, on_retry=_report_retry)


def encode_json(value: object, indent: int = 2) -> bytes:
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
    # JSON escapes only the C0 controls, but a terminal also interprets DEL and the C1 controls.
    return re.sub("[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text).encode()


def print_json(value: object) -> None:
    click.echo(encode_json(value))


def _report_retry(error: WorkbridgeError) -> None:
    # A redirected stderr receives only the command's own stderr.
    if sys.stderr.isatty():
        print_notice(f"{error}; trying again")

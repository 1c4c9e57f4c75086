"""`workbridge audit`. It prints each page as it arrives, so its memory use is constant."""

from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlencode

import click
import msgspec

from workbridge.cli.admin.gateway_api import admin_url_option, load_admin_address, send_json
from workbridge.cli.admin.tokens import worker_id_option
from workbridge.cli.client_options import encode_json, json_option
from workbridge.cli.messages import escape_control_characters
from workbridge.cli.options import SettingsSources, report_setup_errors, settings_options
from workbridge.client.address import resolve_address
from workbridge.gateway.settings import GatewaySettings
from workbridge.protocol.api.accounts import AuditEntry, AuditPage
from workbridge.protocol.durations import parse_duration
from workbridge.text_input import read_variable

PAGE_SIZE = 1000


class TimeType(click.ParamType[str]):
    """An RFC 3339 time, parsed from an ISO date or time, or from a duration before now."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            try:
                timestamp = datetime.fromisoformat(value)
            except ValueError:
                timestamp = datetime.now(UTC) - timedelta(seconds=parse_duration(value))
            return timestamp.astimezone(UTC).isoformat()
        except ValueError, OverflowError:
            self.fail(f"{value!r} is not a time such as 2026-05-12, 2026-05-12T14:30 or 7d")


def _resolve_credential(url: str | None, as_admin: bool, flags: dict[str, Any]) -> tuple[str, str]:
    """Return a URL and WORKBRIDGE_TOKEN, or else the admin token, or else the local owner's."""
    with report_setup_errors():
        if as_admin or (
            not read_variable("WORKBRIDGE_TOKEN")
            and SettingsSources(flags).load("gateway", GatewaySettings).admin_token
        ):
            return load_admin_address(url, flags)
        return resolve_address(url, None)


def _format_entry(entry: AuditEntry) -> str:
    location = "/".join(filter(None, (entry.worker_id, entry.workspace_id, entry.worktree)))
    cells = [
        f"{entry.time.astimezone():%Y-%m-%d %H:%M:%S}",
        f"{entry.user or entry.principal or '-':12}",
        f"{location or '-':16}",
        f"{entry.operation or entry.event:15}",
        entry.ending and f"{entry.ending:7}",
        entry.token_id,
        entry.actor and f"by {entry.actor}",
        entry.remote_address,
        entry.cause,
    ]
    if details := entry.details:
        cells += [details.cwd and f"({details.cwd})", details.command, details.query]
        cells += [details.target_operation_id, *details.paths]
    line = "  ".join(filter(None, cells)).rstrip()
    return escape_control_characters(line.replace("\n", r"\n"))


@click.command(epilog="Example: workbridge audit --since 2026-05-12 --until 2026-05-13 --user dave")
@click.option("--since", type=TimeType(), help="A local date or time, or an age such as 7d.")
@click.option("--until", type=TimeType(), help="The same. Entries from then on are omitted.")
@click.option("--user", metavar="NAME", help="Only this user's, or this principal's, entries.")
@worker_id_option("Only this worker's entries.")
@click.option(
    "--admin", "as_admin", is_flag=True, help="Use the admin token, not WORKBRIDGE_TOKEN."
)
@json_option
@admin_url_option
@settings_options()
def audit(
    since: str | None,
    until: str | None,
    user: str | None,
    worker_id: str | None,
    as_admin: bool,
    as_json: bool,
    url: str | None,
    **flags: Any,
) -> None:
    """Print the audit log, oldest entry first. JSON output has one entry per line."""
    url, token = _resolve_credential(url, as_admin, flags)
    query = {"since": since, "until": until, "user": user, "workerId": worker_id}
    while True:
        parameters = {name: value for name, value in query.items() if value}
        encoded_query = urlencode(parameters | {"limit": PAGE_SIZE}, errors="replace")
        response = send_json("GET", f"{url}/audit?{encoded_query}", None, token)
        page = msgspec.convert(response, AuditPage)
        if page.entries and as_json:
            click.echo(b"\n".join(encode_json(entry, indent=-1) for entry in page.entries))
        elif page.entries:
            click.echo("\n".join(map(_format_entry, page.entries)))
        if page.next_cursor is None:
            return
        query["cursor"] = page.next_cursor

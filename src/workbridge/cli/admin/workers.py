"""`worker list` and `worker revoke`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

import click

from workbridge.cli.admin.gateway_api import admin_url_option, load_admin_address, send_json
from workbridge.cli.admin.tables import print_columns
from workbridge.cli.client_options import json_option, print_json
from workbridge.cli.options import settings_options
lazy from workbridge.cli.workspace.tables import format_duration


@click.group()
def worker() -> None:
    """List and revoke a gateway's workers.

    This needs the admin token, from CODEAPI_BRIDGE_TOKEN or the gateway's settings.
    """


def _fetch_workers(url: str, token: str) -> list[dict[str, Any]]:
    overview = send_json("GET", f"{url}/dashboard/overview", None, token)
    if overview["role"] != "admin":
        raise click.ClickException("CODEAPI_BRIDGE_TOKEN is not the gateway's admin token.")
    workers: list[dict[str, Any]] = overview["workers"]
    return workers


@worker.command("list")
@json_option
@admin_url_option
@settings_options()
def list_workers(as_json: bool, url: str | None, **flags: Any) -> None:
    """List the paired workers, and who waits for each."""
    workers = _fetch_workers(*load_admin_address(url, flags))
    if as_json:
        print_json({"workers": workers})
    else:
        _print_workers(workers)


@worker.command("revoke")
@click.argument("worker_id", metavar="ID")
@admin_url_option
@settings_options()
def revoke_worker(worker_id: str, url: str | None, **flags: Any) -> None:
    """Disconnect a worker. It cannot connect again until it is paired again."""
    url, token = load_admin_address(url, flags)
    if worker_id not in [entry["id"] for entry in _fetch_workers(url, token)]:
        raise click.ClickException(
            f"No worker {worker_id} is paired. See `workbridge worker list`."
        )
    send_json("POST", f"{url}/bridge/workers/{quote(worker_id, safe='')}/revoke", {}, token)
    click.echo(f"Revoked {worker_id}.")


def _print_workers(workers: Sequence[dict[str, Any]]) -> None:
    """Print the `workers` of a dashboard overview, and then their queues."""
    if not workers:
        click.echo("No worker is paired.")
        return
    now = datetime.now(UTC)
    _print_rows([_build_worker_row(worker, now) for worker in workers])
    queue_rows = [
        {
            "QUEUE": f"{worker['id']}/{queue['workspaceId']}",
            "USER": queue["user"],
            "QUEUED": str(queue["queued"]),
            "WAITED": format_duration(now - datetime.fromisoformat(queue["oldestCreatedAt"])),
            "BEHIND": queue.get("blockedByUser", "-"),
        }
        for worker in workers
        for queue in worker.get("queues", ())
    ]
    if queue_rows:
        click.echo()
        _print_rows(queue_rows)


def _build_worker_row(worker: dict[str, Any], now: datetime) -> dict[str, str]:
    status, last_contact = "reconnecting" if worker["online"] else "offline", "never"
    if worker["connected"]:
        status, last_contact = "connected", "now"
    elif away_since := worker.get("awaySince"):
        duration = now - datetime.fromisoformat(away_since)
        last_contact = f"{format_duration(duration, whole_seconds=True)} ago"
    return {
        "WORKER": worker["id"],
        "STATUS": status,
        "CONTACT": last_contact,
        **{
            key.upper(): worker.get(key, "-")
            for key in ("version", "hostname", "system", "sandbox")
        },
        "WORKSPACES": ", ".join(workspace["id"] for workspace in worker["workspaces"]),
    }


def _print_rows(rows: Sequence[dict[str, str]]) -> None:
    print_columns(list(rows[0]), [list(row.values()) for row in rows])

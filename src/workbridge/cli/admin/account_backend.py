"""Selects where `token` and `user` apply a change: through a gateway's API, or in its database."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import click
import msgspec

from workbridge.cli.admin.gateway_api import (
    RESPONSE_TIMEOUT_SECONDS,
    admin_url_option,
    load_admin_address,
    send_json,
)
from workbridge.cli.options import SettingsSources, report_setup_errors, settings_options
from workbridge.client.address import normalize_url, read_local_url
from workbridge.client.transport import HttpRequest, NoResponseError
from workbridge.client.transport.blocking import BlockingTransport
from workbridge.gateway.auth.accounts import AccountService
from workbridge.gateway.settings import GatewaySettings, StoreSettings
from workbridge.gateway.store import Store, open_database
from workbridge.gateway.store.database import StoreError
from workbridge.protocol.output import OutputRetention
from workbridge.state import SetupError, get_state_directory


class AccountCall[T](NamedTuple):
    """One action, as an API request and as the equivalent call of `AccountService`."""

    method: str
    path: str
    body: object
    response_type: type[T]
    run_directly: Callable[[AccountService], Awaitable[T]]


def backend_options[C: Callable[..., Any]](command: C) -> C:
    """Add `--url`, `--database-url` and `--config`, which `command` receives as `**flags`."""
    return admin_url_option(settings_options(StoreSettings)(command))


def run_account_call[T](call: AccountCall[T], flags: dict[str, Any]) -> T:
    url = flags.pop("url")
    with report_setup_errors():
        settings = SettingsSources(flags).load("gateway", GatewaySettings)
        if flags["database_url"] or _has_database(settings, url):
            try:
                return asyncio.run(_run_on_database(call, settings))
            except StoreError as error:
                raise click.ClickException(f"Cannot use the gateway's database: {error}") from None
        if settings.admin_token is None:
            raise SetupError(
                "The gateway's database is not in this state directory. Set CODEAPI_BRIDGE_TOKEN "
                "to its admin token, or pass --database-url, or start the gateway here first."
            )
    url, admin_token = load_admin_address(url, flags)
    response = send_json(call.method, url + call.path, call.body, admin_token)
    return msgspec.convert(response, call.response_type)


def _has_database(settings: GatewaySettings, url: str | None) -> bool:
    """Return whether `settings` or the state directory give the database of the gateway."""
    local_url = read_local_url()
    if url and settings.admin_token:
        return False
    if settings.store.database_url:
        return True
    if url and normalize_url(url) != local_url:
        return False
    if (get_state_directory() / "gateway.db-wal").exists():  # SQLite deletes it on closing.
        return True
    # If the local gateway is running and does not have the file open, it uses another database.
    return (get_state_directory() / "gateway.db").exists() and not _is_running(local_url)


def _is_running(url: str | None) -> bool:
    if url is None:
        return False
    request = HttpRequest(
        "GET", f"{url.removesuffix('/v1')}/healthz", {}, None, RESPONSE_TIMEOUT_SECONDS
    )
    try:
        return BlockingTransport().send_blocking(request).status == 200
    except NoResponseError:
        return False


async def _run_on_database[T](call: AccountCall[T], settings: GatewaySettings) -> T:
    database = await open_database(settings.store.database_url, serving=False)
    try:
        limits = settings.limits
        store = Store(database, OutputRetention(limits.output_head_bytes, limits.output_tail_bytes))
        return await call.run_directly(
            AccountService(store, settings.default_worker_id, "database")
        )
    finally:
        await database.close()

"""Finds the gateway and its admin token, and calls its JSON routes."""

from typing import Any
from urllib.parse import urlsplit

import click
import msgspec

from workbridge.cli.options import SettingsSources, report_setup_errors
from workbridge.cli.variable_option import VariableOption
from workbridge.client.address import get_default_url, normalize_url, validate_header_value
from workbridge.client.errors import NotStarted
from workbridge.client.transport import HttpRequest, NoResponseError
from workbridge.client.transport.blocking import BlockingTransport
from workbridge.gateway.settings import GatewaySettings
from workbridge.state import SetupError

RESPONSE_TIMEOUT_SECONDS = 30


admin_url_option = click.option(
    "--url",
    cls=VariableOption,
    envvar="WORKBRIDGE_URL",
    help="The gateway  [default: the local one]",
)


def send_json(method: str, url: str, body: object, token: str | None = None) -> dict[str, Any]:
    """Return the gateway's JSON response to `body`, which may be None, or raise its error."""
    headers = {"Content-Type": "application/json"}
    if token:
        headers["Authorization"] = f"Bearer {validate_header_value('The admin token', token)}"
    encoded_body = None if body is None else msgspec.json.encode(body)
    request = HttpRequest(method, url, headers, encoded_body, RESPONSE_TIMEOUT_SECONDS)
    try:
        response = BlockingTransport().send_blocking(request)
        document = msgspec.json.decode(response.body, type=dict[str, Any])
    except NoResponseError as error:
        raise click.ClickException(f"Cannot reach {url}: {error}") from None
    except msgspec.DecodeError:
        raise click.ClickException(
            f"{url} responded with HTTP {response.status}, and not with a gateway's JSON."
        ) from None
    if response.status != 200:
        raise click.ClickException(
            str(document.get("error", f"{url} responded with HTTP {response.status}."))
        )
    return document


def normalize_base_url(url: str) -> str:
    """Validate `url`, keeping its path: LibreChat's `baseURL` may be a proxy's name for /v1."""
    try:
        api_url = normalize_url(url)
    except NotStarted as error:
        raise SetupError(str(error)) from None
    trimmed_url = url.strip().rstrip("/")
    return trimmed_url if urlsplit(trimmed_url).path else api_url


def load_admin_address(url: str | None, flags: dict[str, Any]) -> tuple[str, str]:
    """Return the gateway's URL and its admin token."""
    with report_setup_errors():
        token = SettingsSources(flags).load("gateway", GatewaySettings).admin_token
        if token is None:
            raise SetupError("Set CODEAPI_BRIDGE_TOKEN to the gateway's admin token.")
        return normalize_base_url(url or get_default_url()), token

"""Resolves the gateway's URL and the token to send to it."""

from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from workbridge import state
from workbridge.client.errors import GATEWAY_UNREACHABLE, NotStarted
from workbridge.text_input import read_text_file, read_variable, unquote_value


class GatewayAddress(NamedTuple):
    url: str
    token: str

    def __repr__(self) -> str:
        return f"GatewayAddress({self.url!r})"  # without the token


def resolve_address(url: str | None, token: str | None) -> GatewayAddress:
    """Take a missing `url` or `token` from the environment, then from the state directory."""
    url = url or read_variable("WORKBRIDGE_URL")
    token = token or read_variable("WORKBRIDGE_TOKEN")
    if not (url and token):
        local_url = read_local_url()
        url = url or local_url
        if not url:
            raise NotStarted(
                "No gateway has been started here: run `workbridge up`, "
                "or set WORKBRIDGE_URL and WORKBRIDGE_TOKEN",
                GATEWAY_UNREACHABLE,
            )
        # The stored token is the owner's, so it is sent only to the gateway that stored it.
        if not token and normalize_url(url) == local_url:
            token = _read_state_file(state.get_token_file())
    url = normalize_url(url)
    if not token:
        raise NotStarted(f"No token for {url}: set WORKBRIDGE_TOKEN", "UNAUTHENTICATED")
    return GatewayAddress(url, validate_header_value("The token", token.strip()))


def read_local_url() -> str | None:
    """Return the URL of the gateway that was last started from the state directory, if any."""
    stored_url = _read_state_file(state.get_url_file())
    return stored_url and normalize_url(stored_url)


def get_default_url() -> str:
    """Return the local gateway's URL, or else the URL of a gateway with default settings."""
    return read_local_url() or f"http://127.0.0.1:{state.DEFAULT_PORT}/v1"


def normalize_url(url: str) -> str:
    """Return `url` with exactly one trailing `/v1`. Raise `NotStarted` if it is malformed."""
    url = url.strip()
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.port != 0
        is_valid = is_valid and bool((parts.hostname or "").encode("idna"))  # rejects `a..b`
    except ValueError:
        is_valid = False
    if not is_valid or not url.isascii() or not url.isprintable() or set(url) & set("@?# "):
        # The message omits the URL, which may contain a password.
        raise NotStarted(
            "The gateway's URL must look like https://host[:port]/v1, with no user or query",
            "BAD_REQUEST",
        )
    return url.rstrip("/").removesuffix("/v1") + "/v1"


def validate_header_value(description: str, value: str) -> str:
    """Return `value` if it is valid in an HTTP header. `description` names it in the error."""
    if not (value and value.isascii() and value.isprintable()):
        raise NotStarted(f"{description} must be printable ASCII, and not empty", "BAD_REQUEST")
    return value


def _read_state_file(path: Path) -> str | None:
    try:
        return unquote_value(read_text_file(path))
    except FileNotFoundError:
        return None
    except state.SetupError as error:
        raise NotStarted(str(error), "BAD_REQUEST") from None

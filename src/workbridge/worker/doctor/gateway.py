"""Checks that a worker could connect to its gateway, and that their clocks agree."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from email.utils import parsedate_to_datetime

import aiohttp
import msgspec

from workbridge.link.connection import MAX_MESSAGE_BYTES, Link, LinkClosedError
from workbridge.protocol.errors import ErrorBody
from workbridge.protocol.link import frames
from workbridge.state import SetupError, get_state_directory, get_url_file
from workbridge.worker.link.connection import create_http_session
from workbridge.worker.link.identity import load_paired_identity
from workbridge.worker.sandbox.backends.checks import Finding

_MAX_CLOCK_SKEW_SECONDS = 30


async def check_gateway(worker_id: str | None) -> AsyncIterator[Finding]:
    """An unreachable gateway is a failure only if this machine has been paired with one."""
    is_paired = worker_id is not None or any(get_state_directory().glob("workers/*/identity.json"))
    try:
        url = load_paired_identity(worker_id).url
    except SetupError as error:
        if is_paired or not get_url_file().exists():
            yield Finding("failed" if is_paired else "note", "link", str(error))
            return
        url = get_url_file().read_text().strip()
    try:
        async with create_http_session(url) as http:
            async with http.get(f"{url}/workspace-tools/capabilities") as response:
                clock_finding = _compare_clocks(response.headers.get("Date"))
            yield await _check_link(http, url)
            yield clock_finding
            async with http.get(f"{url.removesuffix('/v1')}/readyz") as response:
                with suppress(msgspec.DecodeError):  # It is ready, or a proxy has responded.
                    error_body = msgspec.json.decode(await response.read(), type=ErrorBody)
                    if error_body.code == "STORE_UNAVAILABLE":
                        yield Finding("failed", "store", error_body.error)
    except (aiohttp.ClientError, OSError) as error:
        if is_paired:
            cause = str(error) or "the request timed out"
            fix = "Check that it is running, and this machine's HTTPS_PROXY and SSL_CERT_FILE."
            yield Finding("failed", "link", f"Cannot reach the gateway at {url}: {cause}. {fix}")
        else:
            yield Finding("note", "link", f"No gateway is at {url}; `workbridge up` starts one.")


async def _check_link(http: aiohttp.ClientSession, url: str) -> Finding:
    """Receive the challenge, but send no `Hello`: that would replace a connected worker."""
    try:
        async with http.ws_connect(url + frames.LINK_PATH) as socket:
            link: Link[frames.ToWorker] = Link(socket, frames.ToWorker, MAX_MESSAGE_BYTES)
            challenge: frames.Challenge = await link.receive_handshake(frames.Challenge)
    except (aiohttp.WSServerHandshakeError, LinkClosedError) as error:
        fix = "A proxy in front of the gateway must pass the Upgrade and Connection headers."
        return Finding(
            "failed", "link", f"{url} responds, but the WebSocket handshake failed: {error}. {fix}"
        )
    if challenge.version != frames.LINK_VERSION:
        return Finding("failed", "link", f"{url} uses another link version; upgrade the older.")
    return Finding("ok", "link", f"the gateway at {url} accepts links")


def _compare_clocks(date_header: str | None) -> Finding:
    try:
        skew = time.time() - parsedate_to_datetime(date_header or "").timestamp()
    except ValueError:
        return Finding("note", "clock", "the gateway's response has no valid Date header")
    if abs(skew) <= _MAX_CLOCK_SKEW_SECONDS:
        return Finding("ok", "clock", "agrees with the gateway's")
    return Finding(
        "warning",
        "clock",
        f"It is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} the gateway's, which can "
        "make tokens and certificates look expired. On both: `sudo timedatectl set-ntp true`.",
    )

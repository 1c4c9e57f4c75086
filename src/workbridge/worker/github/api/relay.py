"""Checks the requests that a sandbox's `gh` sends to the relay's Unix socket."""

from collections.abc import Callable

import h11
import msgspec

from workbridge.threads import ThreadUnavailableError, run_in_thread
from workbridge.worker.github.api.nodes import run_node_checks
from workbridge.worker.github.api.rest import check_rest_body, check_rest_route
from workbridge.worker.github.upstream import GitHubUpstream, filter_headers, replace_body_headers
from workbridge.worker.network.destinations import Destination
from workbridge.worker.network.http_peer import HttpPeer, get_header
from workbridge.worker.network.rejections import RejectionLog, RequestRejectedError

# graphql-core is slow to import, and most workers never need it.
lazy from workbridge.worker.github.api.graphql import check_graphql_request

_MAX_JSON_BYTES = 1024 * 1024


class ApiRelay:
    """Serves one sandbox. Calls `get_upstream` for each request, so a reload applies at once."""

    def __init__(
        self, get_upstream: Callable[[], GitHubUpstream], rejections: RejectionLog
    ) -> None:
        self._get_upstream = get_upstream
        self._rejections = rejections

    async def handle_request(self, client: HttpPeer, request: h11.Request) -> None:
        try:
            await _relay_request(client, request, self._get_upstream())
        except RequestRejectedError as error:
            self._rejections.record(error)
            content = msgspec.json.encode({"message": str(error)})
            await client.send_response(error.status, "application/json", content, str(error))


async def _relay_request(client: HttpPeer, request: h11.Request, upstream: GitHubUpstream) -> None:
    target = request.target.decode()
    prefix = upstream.rest_prefix
    try:
        destination = Destination.parse(get_header(request, b"host"), 443)
    except ValueError:
        raise RequestRejectedError("The Host header is not valid", 400) from None
    if destination != (upstream.api_host, 443) or (prefix and not target.startswith("/api/")):
        # gh sends all its requests to the socket, including downloads from other hosts.
        await upstream.forward_without_token(client, request, destination, target)
        return
    content, repository = None, ""
    if (request.method, target) == (b"POST", upstream.graphql_path):
        content = await _check_graphql_body(await client.read_body(_MAX_JSON_BYTES), upstream)
    elif target.startswith(f"{prefix}/"):
        path = target.removeprefix(prefix)
        route = check_rest_route(request.method.decode(), path, upstream.scope)
        repository = route.repository
        if route.needs_body_check:
            content = await client.read_body(_MAX_JSON_BYTES)
            content = check_rest_body(route, content, upstream.scope)
        elif path.startswith("/search/"):
            content = b""  # Parameters in a body could override those that were checked.
    else:
        raise RequestRejectedError(f"{target} is not a path of GitHub's API", 400)
    headers = filter_headers(request)
    if content is not None:
        headers = replace_body_headers(headers, len(content))
    outgoing_request = await upstream.build_request("api", request.method, target, headers)
    await upstream.forward_with_token(client, outgoing_request, content, repository)


async def _check_graphql_body(content: bytes, upstream: GitHubUpstream) -> bytes:
    """Return the body to send in place of `content`."""
    try:
        checked_content, node_checks = await run_in_thread(
            lambda: check_graphql_request(content, upstream.scope), abandon_on_cancel=True
        )
    except ThreadUnavailableError as error:
        raise RequestRejectedError(f"Nothing was sent to GitHub: {error.strerror}", 503) from None
    await run_node_checks(node_checks, upstream)
    return checked_content

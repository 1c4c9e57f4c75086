"""Sends requests to GitHub over TLS, with or without the token. The caller checks them first.

A redirect is never followed here. It is returned to the client, whose next request is checked like
any other, so the token is sent only to the configured host and to paths that were checked.
"""

import asyncio
import re
from base64 import b64encode
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import h11

from workbridge.worker.github.scope import TokenScope
from workbridge.worker.github.token import TokenSource
from workbridge.worker.network import NetworkExtension
from workbridge.worker.network.destinations import Destination
from workbridge.worker.network.http_peer import (
    Headers,
    HttpPeer,
    forward_request,
    get_end_to_end_headers,
    get_header,
)
from workbridge.worker.network.rejections import RequestRejectedError

_FETCH_TIMEOUT_S = 60
_MAX_FETCH_BYTES = 64 * 1024**2

# An allow-list, because some headers override a request's method, path or identity.
_FORWARDED_HEADERS = frozenset(
    b"accept accept-encoding content-encoding content-length content-type transfer-encoding "
    b"connection user-agent git-protocol graphql-features if-match if-modified-since "
    b"if-none-match range time-zone x-github-api-version".split()
)


@dataclass(frozen=True)
class GitHubUpstream:
    """One workspace's access to GitHub, under the settings at the start of one request."""

    host: str
    token_source: TokenSource
    scope: TokenScope
    network: NetworkExtension
    workspace_id: str

    @property
    def api_host(self) -> str:
        is_cloud = self.host == "github.com" or self.host.endswith(".ghe.com")
        return f"api.{self.host}" if is_cloud else self.host

    @property
    def rest_prefix(self) -> str:
        return "/api/v3" if self.api_host == self.host else ""

    @property
    def graphql_path(self) -> str:
        return "/api/graphql" if self.api_host == self.host else "/graphql"

    async def build_request(
        self, service: Literal["git", "api"], method: bytes, target: str, headers: Headers
    ) -> h11.Request:
        """Return a request with `headers`, and the host and credentials of `service`."""
        token = (await self.token_source.get_token()).encode()
        if service == "git":
            host, authorization = self.host, b"Basic " + b64encode(b"x-access-token:" + token)
        else:
            host, authorization = self.api_host, b"Bearer " + token
        headers = [(b"Host", host.encode()), (b"Authorization", authorization), *headers]
        return h11.Request(method=method, target=target, headers=headers)

    async def forward_with_token(
        self,
        client: HttpPeer,
        request: h11.Request,
        body: bytes | AsyncIterator[bytes] | None = None,
        repository: str = "",
    ) -> None:
        """Forward a result of `build_request`. `body` defaults to the client's own.

        `repository` is the `owner/name` to put in the response's pagination links.
        """
        rewrite_headers = partial(self.rewrite_response_headers, repository=repository)
        with await self._open_connection(request) as server:
            await forward_request(client, server, request, body, rewrite_headers)

    async def forward_without_token(
        self, client: HttpPeer, request: h11.Request, destination: Destination, target: str
    ) -> None:
        """Forward the client's `request`, if the network allow-list includes `destination`."""
        # No allow-list applies to commands that share the host network.
        policy = self.network.get_policy(self.workspace_id) if self.network.is_private else None
        if not target.startswith("/"):
            raise RequestRejectedError("The request target must be a path", 400)
        headers = [(b"Host", destination.format_authority(443).encode()), *filter_headers(request)]
        outgoing_request = h11.Request(method=request.method, target=target, headers=headers)
        with await self.network.dialer.open_tunnel(destination, policy, tls=True) as server:
            await forward_request(client, server, outgoing_request)

    async def fetch_response(
        self, request: h11.Request, content: bytes = b""
    ) -> tuple[h11.Response, bytes]:
        """Send a result of `build_request`, and return the response and its whole body."""
        with await self._open_connection(request) as server:
            try:
                async with asyncio.timeout(_FETCH_TIMEOUT_S):
                    await server.send(request)
                    await server.send_body(content)
                    response = await server.receive_response()
                    self._check_token_accepted(response)
                    return response, await server.read_body(_MAX_FETCH_BYTES)
            except OSError, h11.ProtocolError:
                raise RequestRejectedError(f"{self.host} sent no valid response", 502) from None

    async def call_api(self, method: bytes, path: str, content: bytes = b"") -> tuple[int, bytes]:
        """Make an API request of the worker's own, and return the status and the body."""
        headers = replace_body_headers([(b"User-Agent", b"workbridge")], len(content))
        request = await self.build_request("api", method, path, headers)
        response, body = await self.fetch_response(request, content)
        return response.status_code, body

    def rewrite_response_headers(self, response: h11.Response, repository: str = "") -> Headers:
        """Return the headers for the client, with URLs that the relay will accept."""
        self._check_token_accepted(response)
        headers = get_end_to_end_headers(response, [b"set-cookie"])
        for index, (name, value) in enumerate(headers):
            if name.lower() == b"link" and repository:
                # Pagination links use the repository's numeric id, but the scope has only names.
                named_path = f"/repos/{repository}/".encode()
                headers[index] = name, re.sub(rb"/repositories/[0-9]+/", named_path, value)
            elif name.lower() == b"location":
                # git follows a renamed repository only if the new URL also uses the relay.
                host = self.host.encode()
                headers[index] = name, value.replace(b"https://%b/" % host, b"http://%b/" % host, 1)
        return headers

    async def _open_connection(self, request: h11.Request) -> HttpPeer:
        destination = Destination(get_header(request, b"host"), 443)
        # No network policy applies: `build_request` set the host, from the worker's settings.
        return await self.network.dialer.open_tunnel(destination, None, tls=True)

    def _check_token_accepted(self, response: h11.Response) -> None:
        if response.status_code == 401:
            self.token_source.invalidate_cache()
            raise RequestRejectedError(
                f"{self.host} rejected the worker's token. "
                "The next request runs --github-token-command again",
                502,
            )


def filter_headers(request: h11.Request) -> Headers:
    """Return the headers of a client's `request` that may be sent to GitHub."""
    headers = get_end_to_end_headers(request)
    return [item for item in headers if item[0].lower() in _FORWARDED_HEADERS]


def replace_body_headers(
    headers: Headers, content_length: int, content_type: bytes = b"application/json"
) -> Headers:
    """Return `headers` for a different, unencoded body."""
    return [
        *(item for item in headers if not item[0].lower().startswith((b"content-", b"transfer-"))),
        (b"Content-Type", content_type),
        (b"Content-Length", b"%d" % content_length),
    ]

"""Checks the requests that a sandbox's git sends to the relay as its HTTP proxy.

A push is checked before any of it is sent to GitHub, and is forwarded unchanged or not at all.
Only an update of an existing branch needs the pack to be spooled, for the fast-forward check.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import NamedTuple

import h11

from workbridge.worker.github.git.ancestry import is_fast_forward
from workbridge.worker.github.git.push import (
    PushRequest,
    RefUpdate,
    add_no_thin_capability,
    build_rejection_report,
    read_push_request,
)
from workbridge.worker.github.git.spool import PackSpool, open_spool
from workbridge.worker.github.scope import Permission, TokenScope, is_zero_id
from workbridge.worker.github.upstream import GitHubUpstream, filter_headers, replace_body_headers
from workbridge.worker.network.http_peer import HttpPeer, get_header
from workbridge.worker.network.proxy import parse_proxy_target
from workbridge.worker.network.rejections import RejectionLog, RequestRejectedError

_TARGET = re.compile(r"/(?P<repository>[\w-]+/[\w.-]+?)(?:\.git)?/(?P<resource>.+)", re.ASCII)
_PUSH_ADVERTISEMENT = "GET info/refs?service=git-receive-pack"
_PUSH = "POST git-receive-pack"
_FETCH_ENDPOINTS = (
    "GET info/refs?service=git-upload-pack",
    "POST git-upload-pack",
    "POST info/lfs/objects/batch",
    "POST info/lfs/locks/verify",
)

type _RefErrors = dict[str, RequestRejectedError]


class GitRoute(NamedTuple):
    repository: str
    endpoint: str
    """The method, and the part of the target that follows the repository."""


def parse_git_route(method: str, target: str) -> GitRoute:
    if match := _TARGET.fullmatch(target):
        endpoint = f"{method} {match['resource']}"
        if endpoint in (_PUSH_ADVERTISEMENT, _PUSH, *_FETCH_ENDPOINTS):
            return GitRoute(match["repository"], endpoint)
    raise RequestRejectedError(
        "Only git's own requests are relayed to this host; use `gh api` for the API"
    )


class GitRelay:
    """Serves one sandbox. Calls `get_upstream` for each request, so a reload applies at once."""

    def __init__(
        self,
        get_upstream: Callable[[], GitHubUpstream],
        rejections: RejectionLog,
        git_directory: Path,
    ) -> None:
        self._get_upstream = get_upstream
        self._rejections = rejections
        self._git_directory = git_directory
        self._spool_lock = asyncio.Lock()  # Limits the sandbox to one spooled pack on disk.

    async def handle_request(self, client: HttpPeer, request: h11.Request) -> None:
        try:
            await self._relay_request(client, request, self._get_upstream())
        except RequestRejectedError as error:
            self._rejections.record(error)
            await client.send_error(error)

    async def _relay_request(
        self, client: HttpPeer, request: h11.Request, upstream: GitHubUpstream
    ) -> None:
        try:
            _, destination, target = parse_proxy_target(request.target.decode())
        except ValueError:
            destination = None
        if destination is None or destination.host != upstream.host:
            message = f"This port relays only git's requests to {upstream.host}"
            raise RequestRejectedError(message, 400)
        destination = destination._replace(port=443)
        repository, endpoint = parse_git_route(request.method.decode(), target)
        network = upstream.network
        policy = network.get_policy(upstream.workspace_id)
        is_reachable = not network.is_private or policy.is_allowed(destination)
        if repository not in upstream.scope and endpoint in _FETCH_ENDPOINTS and is_reachable:
            await upstream.forward_without_token(client, request, destination, target)
            return
        upstream.scope.check_repository(repository)
        needs_no_thin = (
            endpoint == _PUSH_ADVERTISEMENT
            and Permission.FORCE_PUSH not in upstream.scope.permissions
        )
        headers = filter_headers(request)
        if needs_no_thin:
            headers = [item for item in headers if item[0].lower() != b"accept-encoding"]
        outgoing_request = await upstream.build_request("git", request.method, target, headers)
        if needs_no_thin:
            await _relay_push_advertisement(client, outgoing_request, upstream)
        elif endpoint == _PUSH:
            await self._relay_push(client, outgoing_request, upstream, repository)
        else:
            await upstream.forward_with_token(client, outgoing_request)

    async def _relay_push(
        self, client: HttpPeer, request: h11.Request, upstream: GitHubUpstream, repository: str
    ) -> None:
        # GitHub would decode the body to something that was not checked. git never encodes a push.
        if any(name == b"content-encoding" for name, _ in request.headers):
            raise RequestRejectedError("A push must not have a Content-Encoding", 415)
        push = await read_push_request(client.iter_body())
        updates = [update for update in push.updates if _is_existing_ref_changed(update)]
        errors = _check_updates(updates, upstream.scope, is_forced=False)
        updates = [update for update in updates if not is_zero_id(update.new_id)]
        pack_chunks = push.pack_chunks
        async with AsyncExitStack() as stack:
            if updates and not errors and Permission.FORCE_PUSH not in upstream.scope.permissions:
                await stack.enter_async_context(self._spool_lock)
                try:
                    spool = await stack.enter_async_context(open_spool())
                    await spool.write_pack(pack_chunks)
                    pack_chunks = await stack.enter_async_context(aclosing(spool.iter_pack()))
                    errors = await self._check_ancestry(updates, spool, upstream, repository)
                except (OSError, RequestRejectedError) as cause:
                    error = RequestRejectedError(
                        f"Nothing was pushed, because the fast-forward check failed: {cause}. "
                        "--github-allow force-push disables the check",
                        502,
                    )
                    errors = {update.ref_name: error for update in updates}
            if not errors:
                body = _prepend_chunk(push.header, pack_chunks)
                await upstream.forward_with_token(client, request, body)
                return
        await self._reject_push(client, push, errors)

    async def _check_ancestry(
        self, updates: list[RefUpdate], spool: PackSpool, upstream: GitHubUpstream, repository: str
    ) -> _RefErrors:
        hash_name = "sha1" if len(updates[0].old_id) == 40 else "sha256"
        parents = await spool.read_parents(self._git_directory, hash_name)
        forced_updates = []
        for update in updates:
            await asyncio.sleep(0)  # Each check may traverse all of `parents`.
            if not await is_fast_forward(update, parents, upstream, repository):
                forced_updates.append(update)
        return _check_updates(forced_updates, upstream.scope, is_forced=True)

    async def _reject_push(self, client: HttpPeer, push: PushRequest, errors: _RefErrors) -> None:
        if push.capabilities.isdisjoint((b"report-status", b"report-status-v2")):
            raise next(iter(errors.values()))
        for error in errors.values():
            self._rejections.record(error)
        async for _ in push.pack_chunks:
            pass  # git reads the report only after it has sent the whole pack.
        report = build_rejection_report(push, errors)
        await client.send_response(200, "application/x-git-receive-pack-result", report)


async def _relay_push_advertisement(
    client: HttpPeer, request: h11.Request, upstream: GitHubUpstream
) -> None:
    """Request a self-contained pack from git, because `git index-pack` cannot read a thin one."""
    response, body = await upstream.fetch_response(request)
    if response.status_code == 200:
        try:
            body = add_no_thin_capability(body)
        except ValueError as error:
            message = f"{upstream.host} sent an invalid ref advertisement: {error}"
            raise RequestRejectedError(message, 502) from None
    content_type = get_header(response, b"content-type").encode("latin-1")
    headers = upstream.rewrite_response_headers(response)
    headers = replace_body_headers(headers, len(body), content_type)
    await client.send(h11.Response(status_code=response.status_code, headers=headers))
    await client.send_body(body)


def _is_existing_ref_changed(update: RefUpdate) -> bool:
    # git's server deletes a ref even if the old id is all zeros.
    is_creation = is_zero_id(update.old_id)
    return is_zero_id(update.new_id) or not (is_creation or update.old_id == update.new_id)


def _check_updates(updates: list[RefUpdate], scope: TokenScope, *, is_forced: bool) -> _RefErrors:
    errors = {}
    for update in updates:
        try:
            scope.check_ref_update(update.ref_name, update.new_id, is_forced=is_forced)
        except RequestRejectedError as error:
            errors[update.ref_name] = error
    return errors


async def _prepend_chunk(first_chunk: bytes, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first_chunk
    async for chunk in chunks:
        yield chunk

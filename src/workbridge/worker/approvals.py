"""The requests that wait for a decision of the worker's owner.

A component that refuses something calls `ApprovalRegistry.submit`. The control socket lists the
requests and resolves them: `workbridge allow TARGET` passes an id, a host or an absolute path to
`find_requests`, and each match to `resolve`.

The registry is in memory, and is used from the event loop's thread only. A component whose requests
must survive a restart stores them itself, and submits them again when it starts.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from workbridge import logs

type ApprovalKind = Literal["host", "address", "port", "masked_file", "quarantined_change"]
"""To allow any kind but `quarantined_change` is to add `target` to a setting of the workspace:
`allow-domain`, `allow-address`, `allow-host-port` or `allow-read`. The control socket does that."""
type DecisionCallback = Callable[[], Awaitable[None]]
type _RequestKey = tuple[ApprovalKind, str, str]

REQUEST_ID = re.compile(r"req-[0-9a-f]{6}")
MAX_REQUESTS_PER_KIND = 20
"""For each workspace. A further request evicts the one that was submitted least recently."""
MAX_QUARANTINED_CHANGES = 200
"""The same limit for quarantined changes, which an agent does not submit again by retrying."""
MAX_DIFF_LENGTH = 65_536
_MAX_ANNOUNCEMENTS_PER_MINUTE = 10


@dataclass(frozen=True, kw_only=True)
class ApprovalRequest:
    """Requests with the same `kind`, `workspace` and `target` are one entry of the registry."""

    kind: ApprovalKind
    workspace: str
    """The workspace's id."""
    target: str
    """`HOST[:PORT]`, an IP address, `:PORT`, or an absolute path with no symlink in its directory.

    An agent chose it, as it did `diff`: both are unescaped and untrusted.
    """
    diff: str | None = None
    """What `on_allow` would change. Listings truncate it to `MAX_DIFF_LENGTH`, and say so."""
    revision: str = ""
    """Identifies the content, such as by a digest, if `diff` does not (a binary file)."""
    on_allow: DecisionCallback | None = None
    on_deny: DecisionCallback | None = None
    """If a callback raises `SetupError`, `Failure` or `OSError`, the owner is shown the message,
    and the request stays pending."""


@dataclass(eq=False)
class PendingRequest:
    id: str
    request: ApprovalRequest
    first_submitted_at: float
    last_submitted_at: float
    submission_count: int = 1
    waiter_count: int = 0
    """The number of `wait_for_decision` calls in progress."""
    is_allowed: bool = False
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once it is resolved, withdrawn or evicted."""


class ApprovalRegistry:
    def __init__(self) -> None:
        self.evicted_count = 0
        """The number of requests that were evicted since the registry was last empty."""
        self.on_announce: Callable[[PendingRequest], None] = lambda pending: None
        """Called for a new request, at a limited rate."""
        self._pending: dict[_RequestKey, PendingRequest] = {}
        """In order of the last submission."""
        self._watcher_count = 0
        self._watched_until = 0.0
        self._announcement_times: list[float] = []

    def submit(self, request: ApprovalRequest) -> PendingRequest:
        """Add `request`, or count it if it is pending already, and return its entry.

        A different `diff` or `revision` replaces the entry under a new id, so that an id allows
        only the content that the owner was shown with it.
        """
        key = _get_key(request)
        now = time.time()
        if pending := self._pending.pop(key, None):
            if (pending.request.diff, pending.request.revision) == (request.diff, request.revision):
                pending.request, pending.last_submitted_at = request, now
                pending.submission_count += 1
                self._pending[key] = pending
                return pending
            pending.closed.set()
        self._evict_if_full(request)
        pending = self._pending[key] = PendingRequest(self._generate_id(), request, now, now)
        self._announce(pending)
        return pending

    def withdraw(self, kind: ApprovalKind, workspace: str, target: str) -> None:
        """Remove a request that needs no decision any more, if it is pending. No callback runs."""
        if pending := self._pending.get((kind, workspace, target)):
            self.close_request(pending)

    def list_requests(self, workspace: str | None = None) -> list[PendingRequest]:
        """Return the pending requests, oldest first, of `workspace` or of every workspace."""
        return sorted(
            (
                pending
                for pending in self._pending.values()
                if workspace in (None, pending.request.workspace)
            ),
            key=lambda pending: pending.first_submitted_at,
        )

    def find_requests(self, target: str, workspace: str | None = None) -> list[PendingRequest]:
        """Return the pending requests whose id or target is `target`."""
        return [
            pending
            for pending in self.list_requests(workspace)
            if target in (pending.id, pending.request.target)
        ]

    async def resolve(self, pending: PendingRequest, *, is_allowed: bool) -> None:
        """Await the callback of `pending` for this decision, and then remove it."""
        if callback := pending.request.on_allow if is_allowed else pending.request.on_deny:
            await callback()
        self.close_request(pending, is_allowed=is_allowed)

    def close_request(self, pending: PendingRequest, *, is_allowed: bool = False) -> None:
        """Remove `pending` and wake its waiters, without a callback."""
        key = _get_key(pending.request)
        if self._pending.get(key) is pending:  # Otherwise a newer content has replaced it.
            del self._pending[key]
        if not self._pending:
            self.evicted_count = 0
        pending.is_allowed |= is_allowed
        pending.closed.set()

    async def wait_for_decision(self, pending: PendingRequest, timeout_seconds: float) -> bool:
        """Return whether the owner allows `pending` in time. Return at once unless `is_watched`."""
        if self.is_watched:
            pending.waiter_count += 1
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout_seconds):
                        await pending.closed.wait()
            finally:
                pending.waiter_count -= 1
        return pending.is_allowed

    @property
    def is_watched(self) -> bool:
        """Whether the owner would see a new request at once."""
        return self._watcher_count > 0 or time.monotonic() < self._watched_until

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Make `is_watched` true inside the block."""
        self._watcher_count += 1
        try:
            yield
        finally:
            self._watcher_count -= 1

    def watch_for(self, duration_seconds: float) -> None:
        """Make `is_watched` true for `duration_seconds`, on behalf of a client that polls."""
        self._watched_until = time.monotonic() + duration_seconds

    def _evict_if_full(self, request: ApprovalRequest) -> None:
        is_change = request.kind == "quarantined_change"
        limit = MAX_QUARANTINED_CHANGES if is_change else MAX_REQUESTS_PER_KIND
        keys = [key for key in self._pending if key[:2] == (request.kind, request.workspace)]
        if len(keys) >= limit:
            self._pending.pop(keys[0]).closed.set()
            self.evicted_count += 1

    def _generate_id(self) -> str:
        used_ids = {pending.id for pending in self._pending.values()}
        while (request_id := f"req-{secrets.token_hex(3)}") in used_ids:
            pass
        return request_id

    def _announce(self, pending: PendingRequest) -> None:
        now = time.monotonic()
        self._announcement_times = [
            timestamp for timestamp in self._announcement_times if now - timestamp < 60
        ]
        if len(self._announcement_times) < _MAX_ANNOUNCEMENTS_PER_MINUTE:
            self._announcement_times.append(now)
            request = pending.request
            logs.log_event(
                "approval_requested",
                request=pending.id,
                kind=request.kind,
                workspace=request.workspace,
                target=request.target,
            )
            self.on_announce(pending)


def _get_key(request: ApprovalRequest) -> _RequestKey:
    return request.kind, request.workspace, request.target

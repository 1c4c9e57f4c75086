"""Bounds the connections of a listener, so that they cannot exhaust the process's descriptors.

A connection is *claimed* while it serves an authenticated request. At the limit, each new
connection evicts the one that has been unclaimed the longest. Long requests get only a share of
the limit, so there always is one to evict, and short requests are always served.
"""

import asyncio
import sys
from collections import OrderedDict
from typing import cast
lazy import resource

from workbridge.limits.overloads import report_overload

FIRST_REQUEST_TIMEOUT_SECONDS = 30.0
_MAX_DESCRIPTOR_LIMIT = 65_536
_WINDOWS_DESCRIPTOR_LIMIT = 8192
# A principal gets another unit of a resource only while it holds fewer than this many per free one.
SHARE_RATIO = 3


def get_descriptor_limit() -> int:
    """Return the number of descriptors that this process may use."""
    if sys.platform == "win32":
        return _WINDOWS_DESCRIPTOR_LIMIT
    soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft_limit if 0 < soft_limit < _MAX_DESCRIPTOR_LIMIT else _MAX_DESCRIPTOR_LIMIT


class ConnectionLimiter:
    def __init__(self, name: str, max_connections: int) -> None:
        """`name` identifies the listener in reports, such as `gateway`."""
        self.name = name
        self.max_connections = max_connections
        self.unclaimed: OrderedDict[LimitedConnection, None] = OrderedDict()
        self.claimed: dict[LimitedConnection, str] = {}
        """The principal of each."""
        self.new_connections: dict[LimitedConnection, asyncio.TimerHandle] = {}
        """Those that have not delivered a request, each with the timer that closes it."""
        self.claim_counts: dict[str, int] = {}
        self._max_claims = max_connections * 7 // 8

    def has_share(self, principal: str) -> bool:
        free_count = self._max_claims - len(self.claimed)
        return self.claim_counts.get(principal, 0) < SHARE_RATIO * free_count

    def report_exceeded_share(self, principal: str) -> str:
        """Report that `has_share` was false for `principal`, and return the cause."""
        cause = (
            f"The caller has {self.claim_counts.get(principal, 0)} of {len(self.claimed)} open "
            f"requests, and the descriptor limit (`ulimit -n`) allows the {self.name} "
            f"{self.max_connections} connections"
        )
        report_overload(f"{self.name}-requests", f"{cause}.")
        return cause

    def evict_if_full(self) -> None:
        if len(self.unclaimed) + len(self.claimed) > self.max_connections:
            next(iter(self.unclaimed)).abort()
            report_overload(
                f"{self.name}-connections",
                f"The {self.name} has reached its limit of {self.max_connections} connections, "
                "and closes the idle ones. Look for a client that leaks them.",
            )


class LimitedConnection(asyncio.Protocol):
    """Counts a connection in `limiter`, and passes its events to the protocol of `wrap`."""

    _protocol: asyncio.Protocol
    _transport: asyncio.Transport

    def __init__(self, limiter: ConnectionLimiter) -> None:
        self.limiter = limiter

    def wrap(self, protocol: asyncio.Protocol) -> LimitedConnection:
        self._protocol = protocol
        # The transport calls these bound methods directly, so the wrapper costs nothing per read.
        for name in "data_received", "eof_received", "pause_writing", "resume_writing":
            setattr(self, name, getattr(protocol, name))
        return self

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, limiter = cast(asyncio.Transport, transport), self.limiter
        self._protocol.connection_made(transport)
        limiter.unclaimed[self] = None
        limiter.new_connections[self] = asyncio.get_running_loop().call_later(
            FIRST_REQUEST_TIMEOUT_SECONDS, self.abort
        )
        limiter.evict_if_full()

    def connection_lost(self, exc: Exception | None) -> None:
        self._untrack()
        self._protocol.connection_lost(exc)

    def record_request(self) -> None:
        """Record that the connection has delivered the head of a request."""
        limiter = self.limiter
        if timer := limiter.new_connections.pop(self, None):
            timer.cancel()
        if self in limiter.unclaimed:
            limiter.unclaimed.move_to_end(self)

    def try_claim(self, principal: str) -> bool:
        """Call `claim` and return True, unless `principal` has exhausted its share."""
        if has_share := self.limiter.has_share(principal):
            self.claim(principal)
        return has_share or self in self.limiter.claimed

    @property
    def principal(self) -> str:
        """Empty unless the connection is claimed."""
        return self.limiter.claimed.get(self, "")

    def claim(self, principal: str) -> None:
        """Exempt the connection from eviction until `release`, and count it for `principal`."""
        limiter = self.limiter
        if self in limiter.unclaimed:
            del limiter.unclaimed[self]
            limiter.claimed[self] = principal
            limiter.claim_counts[principal] = limiter.claim_counts.get(principal, 0) + 1

    def release(self) -> None:
        limiter = self.limiter
        if (principal := limiter.claimed.pop(self, None)) is not None:
            limiter.unclaimed[self] = None
            if remaining_count := limiter.claim_counts.pop(principal) - 1:
                limiter.claim_counts[principal] = remaining_count

    def abort(self) -> None:
        self._untrack()
        self._transport.abort()

    def _untrack(self) -> None:
        self.record_request()
        self.release()
        self.limiter.unclaimed.pop(self, None)

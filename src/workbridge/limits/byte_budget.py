"""Bounds the memory of the request bodies that a server is reading."""

import asyncio
import ctypes
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from workbridge.limits.overloads import report_overload

MAX_BYTES = 64 << 20
SHARE_BYTES = 16 << 20
_BASE_TIMEOUT_SECONDS = 30
_MIN_BYTES_PER_SECOND = 16 << 10
_TRIM_DELAY_SECONDS = 1.0


def get_body_timeout(byte_count: int) -> float:
    """Return the seconds for which a body of `byte_count` may hold its reservation."""
    return _BASE_TIMEOUT_SECONDS + byte_count / _MIN_BYTES_PER_SECOND


class ByteBudget:
    """A principal waits while it holds `SHARE_BYTES`, or all principals hold `MAX_BYTES`.

    One reservation may exceed either, so that a body of any allowed size can be read.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._reserved_bytes: Counter[str] = Counter()
        self._released = asyncio.Event()
        self._trim_timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def reserve(self, principal: str, byte_count: int) -> AsyncIterator[None]:
        """Wait until `principal` may reserve `byte_count`, and hold that inside the block."""
        while (
            self._reserved_bytes[principal] >= SHARE_BYTES
            or self._reserved_bytes.total() >= MAX_BYTES
        ):
            report_overload(
                f"{self._name}-bodies",
                f"The {self._name} is reading {self._reserved_bytes.total() >> 20} MiB of request "
                "bodies, so further large ones wait.",
            )
            await self._released.wait()
        self._reserved_bytes[principal] += byte_count
        try:
            yield
        finally:
            self._reserved_bytes -= Counter({principal: byte_count})
            if self._trim_timer:
                self._trim_timer.cancel()
            self._trim_timer = asyncio.get_running_loop().call_later(
                _TRIM_DELAY_SECONDS, _trim_heap
            )
            self._released.set()  # Waiters resume in their order of arrival.
            self._released = asyncio.Event()


def _trim_heap() -> None:
    """Return freed memory to the system. glibc keeps all that lies below a live allocation."""
    with suppress(AttributeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)

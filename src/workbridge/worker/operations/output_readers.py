"""Tracks who follows an operation's output, so that the command is paused before any is dropped.

A reader holds a lease, which each sign of progress renews. While the command runs, the spool keeps
everything that a reader with a lease still needs. The operation ends only once that fits in the
tail that the gateway retains.
"""

import time
from typing import NamedTuple

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import MIB
from workbridge.protocol.output import OutputRetention

# A reader renews its lease at least every 10 s while it makes progress, so it may stall for 60 s.
LEASE_SECONDS = 70.0
# How long after its start a command waits for a caller that has its id to begin reading.
FIRST_READER_SECONDS = 3.0
# More than two pages, so that the next one is ready while a reader handles the last.
MAX_LAG_BYTES = 9 * MIB
MAX_READERS = 1024

_FIRST_READER = ""


class _Lease(NamedTuple):
    position: int
    expires_at: float


class OutputReaders:
    def __init__(self) -> None:
        self.is_reader_expected = False
        self._leases: dict[str, _Lease] = {}

    def start_waiting(self) -> None:
        """Called when the command starts."""
        if self.is_reader_expected:
            self._leases[_FIRST_READER] = _Lease(0, time.monotonic() + FIRST_READER_SECONDS)

    def renew_lease(self, reader: str, position: int) -> None:
        """Record that `reader` needs the output from `position` on."""
        if reader not in self._leases and len(self._leases) >= MAX_READERS:
            self.get_lag(0)  # Removes the expired leases.
            if len(self._leases) >= MAX_READERS:
                raise Failure("WORKER_QUEUE_FULL", f"The operation has {MAX_READERS} readers.")
        self._leases.pop(_FIRST_READER, None)
        self._leases[reader] = _Lease(position, time.monotonic() + LEASE_SECONDS)

    def release_lease(self, reader: str) -> None:
        self._leases.pop(reader, None)

    def get_lag(self, output_end: int) -> int:
        """Return how many bytes the slowest reader is behind `output_end`."""
        if not self._leases:
            return 0
        now = time.monotonic()
        self._leases = {key: lease for key, lease in self._leases.items() if lease.expires_at > now}
        return max((output_end - lease.position for lease in self._leases.values()), default=0)

    def should_pause(self, output_end: int, retention: OutputRetention, has_exited: bool) -> bool:
        """Whether the command must wait for a reader before it prints more, or before it ends."""
        # The other half of the tail is for the worker's own messages.
        safe_bytes = retention.tail // 2
        if output_end <= retention.head + safe_bytes:
            return False
        return self.get_lag(output_end) > (safe_bytes if has_exited else MAX_LAG_BYTES)

"""A command's timeout. A program's is stopped while it waits for tool results, then restarted."""

import asyncio
import time
from collections.abc import Callable
from math import inf


class CommandTimeout:
    def __init__(self, timeout_ms: int, on_expiry: Callable[[], object]) -> None:
        self.timeout_ms = timeout_ms
        self.has_expired = False
        self.on_change: Callable[[float], None] = lambda remaining_seconds: None
        """Called by `restart`, and with infinity by `stop`."""
        self._on_expiry = on_expiry
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0

    def restart(self) -> None:
        """Set the deadline to `timeout_ms` from now, and schedule the timer."""
        self.stop()
        self.start()
        self.schedule_timer()
        self.on_change(self.timeout_ms / 1000)

    def start(self) -> None:
        """Set the deadline only. `on_expiry` needs `schedule_timer`, which short commands skip."""
        self._deadline = time.monotonic() + self.timeout_ms / 1000

    def schedule_timer(self) -> None:
        if self._deadline and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(
                self.get_remaining_seconds(), self._handle_expiry
            )

    def stop(self) -> None:
        self._deadline = 0.0
        self.on_change(inf)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def get_remaining_seconds(self) -> float:
        """Return the seconds until the deadline, or the whole timeout if it is stopped."""
        return self._deadline - time.monotonic() if self._deadline else self.timeout_ms / 1000

    def _handle_expiry(self) -> None:
        self.has_expired = True
        self._on_expiry()

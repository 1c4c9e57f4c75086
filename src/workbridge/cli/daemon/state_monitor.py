"""Maintains the state directory of a running gateway or worker."""

import asyncio
import logging
from collections.abc import Callable

from workbridge import clock, logs, state
from workbridge.limits.disk_reserve import StateReserve

POLL_SECONDS = 1.0
# What a process reads only at its start, and cannot generate again.
_CREDENTIAL_PATTERNS = ("token", "librechat.toml", "workers/*/identity.json")


class StateMonitor:
    """Saves the clock, refills the reserve and detects the loss of the state directory."""

    def __init__(self) -> None:
        self._directory = state.get_state_directory()
        self._clock_file = self._directory / "clock.json"
        clock.load_state(self._clock_file)
        self._credentials = {
            path: path.read_text(errors="replace")
            for pattern in _CREDENTIAL_PATTERNS
            for path in self._directory.glob(pattern)
        }
        state.watch_state_directory()

    async def run_forever(self, on_loss: Callable[[], None]) -> None:
        """Call `on_loss` once, a poll after the loss was first seen, when `rm -r` has finished."""
        reserve, lost_poll_count = StateReserve(self._directory), 0
        while lost_poll_count < 2:
            if not lost_poll_count:
                clock.save_state_if_changed(self._clock_file)
                reserve.refill()
            await asyncio.sleep(POLL_SECONDS)
            lost_poll_count = lost_poll_count + 1 if state.is_state_directory_lost() else 0
        logs.log_event("state_directory_lost", logging.ERROR, directory=self._directory)
        on_loss()
        await asyncio.Future()

    def restore_credentials(self) -> None:
        for path, text in self._credentials.items():
            if not path.exists():
                state.write_private_file(path, text)

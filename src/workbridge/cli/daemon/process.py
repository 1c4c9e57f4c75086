"""Sets up the process of a gateway or a worker: its event loop, limits and signals."""

import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from workbridge import logs
from workbridge.cli.daemon.state_monitor import StateMonitor
from workbridge.event_loop import run_event_loop
from workbridge.limits.log_buffer import buffer_output
from workbridge.limits.overloads import enable_overload_records
from workbridge.state import SetupError
from workbridge.tasks import wait_for_first
from workbridge.worker.sandbox.descriptor_limit import raise_descriptor_limit

# Every open long-poll holds a descriptor, and the usual limit is 1,024.
_DESCRIPTOR_LIMIT = 65_536


class Signals:
    """The first SIGTERM or SIGINT requests a graceful stop, and the second an immediate one."""

    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.force_stop = asyncio.Event()
        self.end_detached = asyncio.Event()
        """Set with `stop` if a person requested it, who should not have to wait for a server."""
        self.should_restart = False
        self.on_hangup: Callable[[], None] = lambda: None
        loop = asyncio.get_running_loop()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signal_number, self._request_stop, signal_number)
        loop.add_signal_handler(signal.SIGHUP, self._handle_sighup)
        self._had_terminal = sys.stderr.isatty()

    def request_restart(self) -> None:
        """Stop gracefully and set `should_restart`, unless a stop was requested before."""
        self.should_restart = not self.stop.is_set()
        self.stop.set()
        self.end_detached.set()

    def _handle_sighup(self) -> None:
        """Stop if the terminal was closed. Any other SIGHUP requests a reload."""
        if self._had_terminal and not sys.stderr.isatty():
            self.stop.set()
            self.end_detached.set()
        else:
            self.on_hangup()

    def _request_stop(self, signal_number: int) -> None:
        if signal_number == signal.SIGINT:
            self.end_detached.set()
        (self.force_stop if self.stop.is_set() else self.stop).set()


def configure_output(log_level: str) -> None:
    """Start logging at `log_level`. From then on, no write to stdout or stderr blocks."""
    buffer_output("stdout", "stderr")
    logs.configure_logging(log_level)
    enable_overload_records()


def run_process(main: Callable[[Signals], Coroutine[Any, Any, None]]) -> None:
    """Run `main` to completion. If the state directory is lost, stop it and run it again."""

    async def run_main() -> None:
        while True:
            signals = Signals()
            try:
                monitor = StateMonitor()
            except OSError as error:
                raise SetupError(f"Cannot use the state directory: {error}") from None
            await wait_for_first(main(signals), monitor.run_forever(signals.request_restart))
            if not signals.should_restart or signals.force_stop.is_set():
                return
            monitor.restore_credentials()

    raise_descriptor_limit(_DESCRIPTOR_LIMIT)
    run_event_loop(run_main())

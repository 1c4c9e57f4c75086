"""Connects the local terminal to a command's, and restores it afterwards."""

import asyncio
import os
import re
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from workbridge import AsyncClient
from workbridge.cli.workspace.operation_output import write_bytes
from workbridge.cli.workspace.stdin_forwarding import read_stdin
from workbridge.cli.workspace.terminal_size import get_terminal_size
from workbridge.link.stream import Stream
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.command_io import TerminalSize
from workbridge.tasks import wait_for_first, wait_readable

_ALTERNATE_SCREEN = re.compile(rb"\x1b\[\?(?:1049|1047|47)([hl])")
_LEAVE_ALTERNATE_SCREEN = b"\x1b[?1049l"
# Resets colours, cursor and keypad keys, mouse and focus reports, bracketed paste, key reporting
# and the scrolling region, and shows the cursor.
_RESET_MODES = (
    b"\x1b[m\x1b[?1l\x1b>\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l\x1b[?2004l"
    b"\x1b[>4;0m\x1b7\x1b[r\x1b8\x1b[?25h"
)


class EscapeFilter:
    """Finds `~.` at the start of a line, as ssh does. `~~` there sends one `~`."""

    def __init__(self) -> None:
        self.should_detach = False
        self._is_at_line_start = True
        self._has_pending_tilde = False

    def filter_keys(self, keys: bytes) -> bytes:
        """Return the part of `keys` that is for the command."""
        forwarded = bytearray()
        for key in keys:
            if self._has_pending_tilde:
                self._has_pending_tilde = False
                if key == ord("."):
                    self.should_detach = True
                    break
                if key != ord("~"):
                    forwarded += b"~"
            elif self._is_at_line_start and key == ord("~"):
                self._has_pending_tilde = True
                continue
            forwarded.append(key)
            self._is_at_line_start = key in b"\r\n"
        return bytes(forwarded)


async def _read_keys() -> bytes:
    with suppress(OSError):  # A file or the null device cannot be polled, and never blocks.
        await wait_readable(0)
    return read_stdin()


class _TerminalSession:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._detached: asyncio.Future[int] = self._loop.create_future()
        self._is_on_alternate_screen = False

    async def run(self) -> int | None:
        for signal_number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM:
            self._loop.add_signal_handler(signal_number, self._detach, signal_number)
        self._loop.add_signal_handler(signal.SIGWINCH, self._send_size)
        self._send_size()

        async def wait_for_detach() -> int | None:
            return await self._detached

        with self._use_raw_mode():
            return await wait_for_first(
                self._print_output(), wait_for_detach(), self._forward_keys()
            )

    def _detach(self, signal_number: int) -> None:
        if not self._detached.done():
            self._detached.set_result(signal_number)

    def _send_size(self) -> None:
        self._stream.send_control(msgspec.json.encode(TerminalSize(*get_terminal_size())))

    async def _print_output(self) -> int | None:
        while data := await self._stream.read():
            if switches := _ALTERNATE_SCREEN.findall(data):
                self._is_on_alternate_screen = switches[-1] == b"h"
            write_bytes("stdout", data)
        return None

    async def _forward_keys(self) -> int | None:
        """Return only to detach. `_print_output` reports the end of the session."""
        escape_filter = EscapeFilter() if os.isatty(0) else None
        with suppress(OSError, Failure):
            while keys := await _read_keys():
                await self._stream.write(escape_filter.filter_keys(keys) if escape_filter else keys)
                if escape_filter and escape_filter.should_detach:
                    return 0
            if not escape_filter:
                self._stream.write_eof()
        return await self._detached

    @contextmanager
    def _use_raw_mode(self) -> Iterator[None]:
        attributes = tty.setraw(0, termios.TCSADRAIN) if os.isatty(0) else None
        try:
            yield
        finally:
            with suppress(termios.error, OSError):  # The terminal has hung up.
                if attributes:
                    termios.tcsetattr(0, termios.TCSADRAIN, attributes)
                if sys.stdout.isatty():
                    os.write(1, _LEAVE_ALTERNATE_SCREEN * self._is_on_alternate_screen)
                    os.write(1, _RESET_MODES)


def run_terminal(url: str | None, operation_id: str, *, from_start: bool) -> int | None:
    """Return None when the command ends, 0 after `~.`, or the number of a signal that detached."""

    async def attach() -> int | None:
        async with (
            AsyncClient(url or None) as client,
            client.operation(operation_id)._attach(from_start=from_start) as stream,
        ):
            return await _TerminalSession(stream).run()

    return asyncio.run(attach())

"""Writes a command's input to its pipe or terminal, once and in order."""

import asyncio
import fcntl
import os
import struct
import termios
from collections import deque

from workbridge.protocol.errors import Failure
from workbridge.protocol.link.command_io import CLOSED_CODE, MAX_INPUT_BYTES, TerminalSize

MAX_BUFFERED_CHUNKS = 4096
END_OF_FILE_KEY = b"\x04"


class CommandInput:
    def __init__(self, terminal_size: TerminalSize | None) -> None:
        self.terminal_size = terminal_size
        self._descriptor: int | None = None
        self._chunks: deque[memoryview] = deque()
        self._buffered_bytes = 0
        self._has_ended = False
        self._is_closed = False
        self._is_waiting_until_writable = False
        self._drained = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def connect(self, descriptor: int) -> None:
        """Start writing to `descriptor`, which `close` closes."""
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        if self.terminal_size:
            self.resize(self.terminal_size)
        self._flush()

    async def wait_for_capacity(self) -> None:
        while self._buffered_bytes >= MAX_INPUT_BYTES or len(self._chunks) >= MAX_BUFFERED_CHUNKS:
            self._drained.clear()
            await self._drained.wait()

    def append(self, data: bytes) -> None:
        if not data:
            return
        if self._has_ended or self._is_closed:
            raise Failure(CLOSED_CODE, "The command's stdin is closed.")
        self._chunks.append(memoryview(data))
        self._buffered_bytes += len(data)
        self._flush()

    def end(self) -> None:
        """Close a pipe after the buffered data. A terminal stays open, and receives Ctrl-D."""
        if not self.terminal_size:
            self._has_ended = True
            self._flush()
        elif not self._is_closed:
            self.append(END_OF_FILE_KEY)

    def resize(self, size: TerminalSize) -> None:
        self.terminal_size = size
        if self._descriptor is not None:
            window_size = struct.pack("4H", size.rows, size.columns, 0, 0)
            fcntl.ioctl(self._descriptor, termios.TIOCSWINSZ, window_size)

    def close(self) -> None:
        self._is_closed, self._buffered_bytes = True, 0
        self._chunks.clear()
        self._drained.set()
        if self._descriptor is not None:
            self._set_waiting(False)
            os.close(self._descriptor)
            self._descriptor = None

    def _flush(self) -> None:
        if self._descriptor is None:
            return
        try:
            while self._chunks:
                written_count = os.write(self._descriptor, self._chunks[0])
                self._buffered_bytes -= written_count
                if remainder := self._chunks.popleft()[written_count:]:
                    self._chunks.appendleft(remainder)
                self._drained.set()
        except BlockingIOError:
            pass
        except OSError:  # No process reads it any more.
            if not self.terminal_size:  # A terminal's output is still read from the descriptor.
                self.close()
                return
            self._chunks.clear()
            self._buffered_bytes = 0
            self._drained.set()
        self._set_waiting(bool(self._chunks))
        if self._has_ended and not self._chunks:
            self.close()

    def _set_waiting(self, is_waiting: bool) -> None:
        assert self._descriptor is not None
        if is_waiting and not self._is_waiting_until_writable:
            self._loop.add_writer(self._descriptor, self._flush)
        elif self._is_waiting_until_writable and not is_waiting:
            self._loop.remove_writer(self._descriptor)
        self._is_waiting_until_writable = is_waiting

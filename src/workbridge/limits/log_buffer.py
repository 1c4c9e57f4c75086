"""Keeps a daemon's stdout and stderr from blocking it when their reader stops reading.

A pipe or a terminal cannot be made non-blocking, because other processes share that flag. So a
thread writes to it, from a bounded buffer. A regular file is written directly.
"""

import atexit
import io
import logging
import os
import select
import stat
import sys
import threading
import time
from collections.abc import Buffer
from contextlib import suppress

from workbridge import logs
from workbridge.limits.overloads import report_overload

MAX_BUFFERED_BYTES = 1 << 20
FLUSH_TIMEOUT_SECONDS = 1.0
# Lines accumulate for this long after each write, so a busy daemon seldom switches threads.
_BATCH_SECONDS = 0.01

_buffers: list[LogBuffer] = []


class LogBuffer(io.RawIOBase):
    """Writes to `descriptor` on a thread. Lines that exceed the buffer are dropped and counted."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._condition = threading.Condition()
        self._chunks: list[bytes] = []
        self._unwritten_bytes = 0
        """Those of `_chunks`, and of the write in progress."""
        self._dropped_line_count = 0
        threading.Thread(target=self._write_forever, name="log", daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer, /) -> int:
        chunk = bytes(data)
        with self._condition:
            if self._unwritten_bytes < MAX_BUFFERED_BYTES:
                self._chunks.append(chunk)
                self._unwritten_bytes += len(chunk)
                self._condition.notify_all()
            else:
                self._dropped_line_count += chunk.count(b"\n")
        if self._dropped_line_count:
            report_overload(
                "log",
                f"Nothing reads the output of process {os.getpid()}, so it drops log lines. "
                "Resume the pipe's reader or the terminal, or redirect the output to a file.",
            )
        return len(chunk)

    def wait_until_written(self, timeout: float) -> None:
        """`timeout` applies only if the reader is the cause, not if the thread is starved."""
        with self._condition, suppress(OSError):  # Windows cannot poll a pipe.
            while not self._condition.wait_for(lambda: not self._unwritten_bytes, timeout):
                if not select.select((), (self._descriptor,), (), 0)[1]:
                    return

    def _write_forever(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._chunks)
                data, self._chunks = b"".join(self._chunks), []
            with suppress(OSError):  # The reader has exited.
                self._write_all(memoryview(data))
            with self._condition:
                self._unwritten_bytes -= len(data)
                dropped_line_count, self._dropped_line_count = self._dropped_line_count, 0
                self._condition.notify_all()
            if dropped_line_count:
                logs.log_event("log_lines_dropped", logging.WARNING, count=dropped_line_count)
            time.sleep(_BATCH_SECONDS)

    def _write_all(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # Another process has made the pipe non-blocking.
                select.select((), (self._descriptor,), ())


def buffer_output(*stream_names: str) -> None:
    """Replace the streams of `sys` that have `stream_names`, before a log handler refers to one."""
    for name in stream_names:
        try:
            descriptor = (stream := getattr(sys, name)).fileno()
        except AttributeError, OSError:  # It is closed, or is not a file.
            continue
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            continue
        # After `2>&1`, one buffer keeps the order of both streams.
        shared = (other for other in _buffers if os.path.sameopenfile(other.fileno(), descriptor))
        if not (buffer := next(shared, None)):
            _buffers.append(buffer := LogBuffer(descriptor))
        stream.flush()
        replacement = io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)  # type: ignore[type-var]
        setattr(sys, name, replacement)


@atexit.register
def flush_output(timeout: float = FLUSH_TIMEOUT_SECONDS) -> None:
    """Wait up to `timeout` seconds for each stream's buffered lines to be written."""
    for buffer in _buffers:
        buffer.wait_until_written(timeout)

"""Passes the stdin of `exec` on to its command."""

import os
import queue
import select
import stat
import sys
from contextlib import suppress
from threading import Thread
lazy import fcntl
lazy import termios

from workbridge import Operation, WorkbridgeError
from workbridge.client.blocking import run_coroutine
from workbridge.protocol.link.command_io import CLOSED_CODE, MAX_INPUT_BYTES

READ_BYTES = 65_536


def is_stdin_redirected() -> bool:
    """Whether stdin is open, and is neither a terminal nor the null device."""
    if sys.stdin is None or sys.stdin.isatty():
        return False
    return not os.path.samestat(os.fstat(sys.stdin.fileno()), os.stat(os.devnull))


def has_pending_input() -> bool:
    """Whether a redirected stdin is meant for this command, as opposed to merely inherited."""
    # The order matters: a writer that exits between the two checks leaves its data.
    return _has_pipeline_writer() or _has_unread_data()


def read_stdin() -> bytes:
    """Return the next bytes of stdin, or none at its end."""
    while True:
        try:
            return os.read(0, READ_BYTES)
        except BlockingIOError:  # Node.js, for example, gives its children non-blocking pipes
            select.select([0], [], [])


class StdinForwarder:
    """Copies stdin to `operation` in the background. A failure cancels the operation."""

    def __init__(self, operation: Operation) -> None:
        self.error: WorkbridgeError | OSError | None = None
        """Set if the command did not receive all of its input."""
        self._operation = operation
        # Reading continues during a request, so that the next request is large.
        self._chunks: queue.Queue[bytes | OSError] = queue.Queue(MAX_INPUT_BYTES // READ_BYTES)
        Thread(target=self._read_chunks, daemon=True).start()
        Thread(target=self._send_or_cancel, daemon=True).start()

    def _read_chunks(self) -> None:
        try:
            while chunk := read_stdin():
                self._chunks.put(chunk)
        except OSError as error:
            self._chunks.put(error)
        else:
            self._chunks.put(b"")

    def _send_or_cancel(self) -> None:
        try:
            self._send_chunks()
        except (WorkbridgeError, OSError) as error:
            if not (isinstance(error, WorkbridgeError) and error.code == CLOSED_CODE):
                self.error = error
                with suppress(WorkbridgeError):
                    self._operation.cancel()

    def _send_chunks(self) -> None:
        # A fixed key, so that a repeated `exec` with the idempotency key adds no input.
        writer, is_last = self._operation._inner._create_writer(""), False
        while not is_last:
            chunks = []
            for _ in range(self._chunks.qsize() or 1):
                if isinstance(chunk := self._chunks.get(), OSError):
                    raise chunk
                chunks.append(chunk)
            is_last = not chunks[-1]
            run_coroutine(writer.write(b"".join(chunks), end=is_last))


def _has_unread_data() -> bool:
    try:
        return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except OSError, ImportError:  # a device, or Windows
        return True


def _has_pipeline_writer() -> bool:
    """Whether the previous command of a shell pipeline can still write to stdin.

    A shell closes its own ends of a pipeline's pipe. If stdin is only inherited, the parent process
    still has it open.
    """
    if not stat.S_ISFIFO((status := os.fstat(sys.stdin.fileno())).st_mode):
        return False
    if sys.platform != "linux" or select.select([sys.stdin], [], [], 0)[0]:  # data, or no writer
        return False
    try:
        with os.scandir(f"/proc/{os.getppid()}/fd") as entries:
            return not any(os.path.samestat(entry.stat(), status) for entry in entries)
    except OSError:
        return False

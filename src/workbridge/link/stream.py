"""One endpoint of a stream: ordered bytes in both directions, over a sequence of connections.

The endpoint does no I/O. Its owner calls `attach` for each connection, and `handle_message` for
each message. Written data is kept until the peer has consumed it, which gives both flow control and
retransmission from the offset in the peer's `SYNC`.
"""

import asyncio
import struct
from collections import deque
from collections.abc import Callable

import msgspec

from workbridge.protocol.errors import ERRORS, Failure
from workbridge.protocol.link.frames import ErrorInfo
from workbridge.protocol.link.streams import (
    MAX_DATA_BYTES,
    OFFSET_MESSAGE,
    WINDOW_BYTES,
    WINDOW_MESSAGES,
    MessageType,
    encode_reset,
)

_DATA_PREFIX = bytes([MessageType.DATA])
_END_MESSAGE = bytes([MessageType.END])

type SendMessage = Callable[[bytes], None]


def build_stream_error(cause: str) -> Failure:
    """Return the error of a stream that is incomplete. `cause` has no final period."""
    return Failure("OUTCOME_UNKNOWN", f"The stream is incomplete: {cause}.")


def _get_offset_span(message: bytes) -> int:
    return len(message) - 1 or 1


class Stream:
    """One task may read while another writes. Every method raises `Failure` if the stream fails."""

    def __init__(self) -> None:
        self.failure: Failure | None = None
        self.is_open = False
        """Whether the peer has accepted the stream, on any connection."""
        self.on_control: Callable[[bytes], None] | None = None
        """Called with the body of each `CONTROL`. It may raise `ValueError`."""
        self.last_control: bytes | None = None
        """The body of the last `CONTROL` received."""
        self._send: SendMessage | None = None
        self._is_synchronized = False
        self._changed = asyncio.Event()
        self._control_message: bytes | None = None

        self._unacknowledged: deque[bytes] = deque()
        self._acknowledged_offset = 0
        self._written_offset = 0
        self._has_written_end = False

        self._unread: deque[bytes] = deque()
        self._received_offset = 0
        self._consumed_offset = 0
        self._reported_offset = 0
        self._unreported_message_count = 0
        self._has_received_end = False
        self._has_read_end = False

    @property
    def is_complete(self) -> bool:
        """Whether each endpoint has read the other's data to its end."""
        return self._has_read_end and self._has_written_end and not self._unacknowledged

    async def wait_until_open(self) -> None:
        await self._wait_until(lambda: self.is_open)

    async def read(self) -> bytes:
        """Return the next bytes, or `b""` only after the peer's `write_eof`.

        Data that arrived before a failure is returned before that is raised.
        """
        await self._wait_until(lambda: bool(self._unread) or self._has_received_end)
        if self._unread:
            data = self._unread.popleft()
            self._consumed_offset += len(data)
            self._unreported_message_count += 1
            if (
                self._consumed_offset - self._reported_offset >= WINDOW_BYTES // 4
                or self._unreported_message_count >= WINDOW_MESSAGES // 4
            ):
                self._send_ack()
            return data
        if not self._has_read_end:
            self._has_read_end = True
            self._consumed_offset += 1
            self._send_ack()
        return b""

    async def write(self, data: bytes | bytearray | memoryview) -> None:
        """Send `data`. Waits while the peer is a whole window behind."""
        assert not self._has_written_end
        view = memoryview(data)
        for start in range(0, len(view), MAX_DATA_BYTES):
            part = view[start : start + MAX_DATA_BYTES]
            while not self.failure and not self._has_capacity(len(part)):
                await self._wait_for_change()
            self._append_message(_DATA_PREFIX + part)

    def write_eof(self) -> None:
        """Close this direction. The other stays open."""
        if not self._has_written_end:
            self._append_message(_END_MESSAGE)
            self._has_written_end = True

    async def finish(self) -> None:
        """Call `write_eof`, and wait until the peer has read everything, including the end."""
        self.write_eof()
        await self._wait_until(lambda: not self._unacknowledged)

    async def wait_for_failure(self) -> None:
        """Raise the stream's `Failure` once it has one. For a task that is blocked elsewhere."""
        await self._wait_until(lambda: False)

    def send_control(self, body: bytes) -> None:
        self._control_message = bytes([MessageType.CONTROL]) + body
        self._send_if_synchronized(self._control_message)

    def abort(self, failure: Failure) -> None:
        """Fail both endpoints with `failure`, unless the stream is complete or has failed."""
        if not self.failure and not self.is_complete:
            self._set_failure(failure)
            if self._send:
                self._send(encode_reset(failure))

    # The interface for the owner of the connection.

    def attach(self, send: SendMessage) -> None:
        """Use a new connection. `send` queues one message without blocking."""
        self._send, self._is_synchronized = send, False
        if self.failure:
            send(encode_reset(self.failure))
        else:
            send(OFFSET_MESSAGE.pack(MessageType.SYNC, self._received_offset))

    def detach(self) -> None:
        self._send, self._is_synchronized = None, False

    def release_references(self) -> None:
        """Keep only what `attach` needs. The stream is complete or has failed, and is not read."""
        self.on_control = None
        self._unread.clear()
        self._unacknowledged.clear()
        if self.failure:  # Its traceback refers to the reader's and the writer's variables.
            self.failure = Failure(self.failure.code, self.failure.message)

    def handle_message(self, message: bytes) -> None:
        """Apply a message from the current connection. An invalid one aborts the stream."""
        if self.failure:
            return
        try:
            self._apply_message(message)
        except (ValueError, RecursionError, struct.error) as error:
            self.abort(Failure("BAD_REQUEST", f"Invalid stream message: {error}"))
        self._changed.set()

    def _apply_message(self, message: bytes) -> None:
        match message[0] if message else None:
            case MessageType.RESET:
                error = msgspec.json.decode(message[1:], type=ErrorInfo)
                code = error.code if error.code in ERRORS else "OUTCOME_UNKNOWN"
                self._set_failure(Failure(code, error.message))
            case MessageType.SYNC if not self._is_synchronized:
                self._resend_from(OFFSET_MESSAGE.unpack(message)[1])
            case _ if not self._is_synchronized:
                raise ValueError("the first message of a connection must be SYNC")
            case MessageType.DATA if len(message) > 1 and not self._has_received_end:
                self._received_offset += len(message) - 1
                unread_bytes = self._received_offset - self._consumed_offset
                if unread_bytes > WINDOW_BYTES or len(self._unread) >= WINDOW_MESSAGES:
                    raise ValueError("DATA exceeds the window")
                self._unread.append(message[1:])
            case MessageType.END if not self._has_received_end:
                self._has_received_end = True
                self._received_offset += 1
            case MessageType.ACK:
                self._discard_acknowledged(OFFSET_MESSAGE.unpack(message)[1])
            case MessageType.CONTROL:
                self.last_control = message[1:]
                if self.on_control:
                    self.on_control(self.last_control)
            case message_type:
                raise ValueError(f"type {message_type} is unknown, empty or out of order")

    def _resend_from(self, peer_offset: int) -> None:
        if not self._acknowledged_offset <= peer_offset <= self._written_offset:
            raise ValueError(f"cannot resume from offset {peer_offset}")
        self.is_open = self._is_synchronized = True
        if self._consumed_offset:
            self._send_ack()
        if self._control_message:
            self._send_if_synchronized(self._control_message)
        offset = self._acknowledged_offset
        for message in self._unacknowledged:
            if offset >= peer_offset:
                self._send_if_synchronized(message)
            elif offset + _get_offset_span(message) > peer_offset:
                raise ValueError(f"offset {peer_offset} is inside a message")
            offset += _get_offset_span(message)

    def _discard_acknowledged(self, peer_offset: int) -> None:
        if peer_offset > self._written_offset:
            raise ValueError(f"offset {peer_offset} was not sent")
        messages = self._unacknowledged
        while messages and self._acknowledged_offset + _get_offset_span(messages[0]) <= peer_offset:
            self._acknowledged_offset += _get_offset_span(messages.popleft())

    def _has_capacity(self, byte_count: int) -> bool:
        return (
            self._written_offset + byte_count - self._acknowledged_offset <= WINDOW_BYTES
            and len(self._unacknowledged) < WINDOW_MESSAGES
        )

    def _append_message(self, message: bytes) -> None:
        if self.failure:
            raise self.failure
        self._unacknowledged.append(message)
        self._written_offset += _get_offset_span(message)
        self._send_if_synchronized(message)

    def _send_ack(self) -> None:
        self._reported_offset, self._unreported_message_count = self._consumed_offset, 0
        self._send_if_synchronized(OFFSET_MESSAGE.pack(MessageType.ACK, self._consumed_offset))

    def _send_if_synchronized(self, message: bytes) -> None:
        if self._send and self._is_synchronized and not self.failure:
            self._send(message)

    def _set_failure(self, failure: Failure) -> None:
        self.failure = failure
        self._changed.set()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.failure:
                raise self.failure
            await self._wait_for_change()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

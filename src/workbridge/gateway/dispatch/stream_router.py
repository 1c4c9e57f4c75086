"""Routes the messages of streams over one worker's link. It keeps no state that a stream needs."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from workbridge.link.connection import Link
from workbridge.protocol.link import frames


@dataclass(slots=True)
class StreamConnection:
    """One connection of a stream, which ends when the link closes."""

    link: Link[frames.ToGateway]
    open_frame: frames.StreamOpen
    on_message: Callable[[bytes], None]
    on_close: Callable[[], None]

    def send(self, message: bytes) -> None:
        self.link.send(frames.StreamMessage(self.open_frame.id, message))

    async def wait_until_sent(self) -> None:
        await self.link.wait_until_sent(self.open_frame.id)

    def report_operation_end(self) -> None:
        """Make the worker reject the stream if that still waits for its operation."""
        self.link.send(msgspec.structs.replace(self.open_frame, operation_ended=True))


class StreamRouter:
    def __init__(self) -> None:
        self.link: Link[frames.ToGateway] | None = None
        """Set once the handshake is complete."""
        self._connections: dict[str, StreamConnection] = {}
        self._connection_numbers = itertools.count()

    @contextmanager
    def connect(
        self,
        open_frame: frames.StreamOpen,
        on_message: Callable[[bytes], None],
        on_close: Callable[[], None],
    ) -> Iterator[StreamConnection]:
        """Give `open_frame` an id and send it. `link` must be set."""
        assert self.link
        link, open_frame.id = self.link, f"s{next(self._connection_numbers)}"
        connection = StreamConnection(link, open_frame, on_message, on_close)
        self._connections[open_frame.id] = connection
        link.send(open_frame)
        try:
            yield connection
        finally:
            if self._connections.pop(open_frame.id, None):
                link.send(frames.StreamClose(open_frame.id))

    def handle_frame(self, frame: frames.StreamFrame) -> None:
        if connection := self._connections.get(frame.id):
            if isinstance(frame, frames.StreamMessage):
                connection.on_message(frame.message)
            else:
                self._connections.pop(frame.id).on_close()

    def close(self) -> None:
        """Close every connection, because the link has closed."""
        self.link = None
        while self._connections:
            self._connections.popitem()[1].on_close()

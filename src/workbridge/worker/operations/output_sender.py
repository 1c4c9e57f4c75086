"""Sends an operation's spooled output over the current link, and then its report.

A command never waits for this. Its output goes to the spool, and one task per link follows the
spool from the position that the gateway last stored. So a slow or closed link neither blocks the
command nor fills memory, and a reconnection needs no separate path. The report is sent last, so
that the gateway has the output when the operation ends.

The task has one frame in flight, and slows down in two cases:

- The link is behind by more than the retained tail. Later output will then evict whatever is sent
  now, so it sends only enough for a reader to see progress.
- The command has printed much while other operations are starting. The gateway does nothing else
  while it stores a frame, so frames are made small and infrequent.

Neither delay applies once the operation has finished.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import closing

from workbridge.protocol.fields import KIB, MIB
from workbridge.protocol.link import frames
from workbridge.protocol.output import (
    MAX_CHUNK_BYTES,
    OutputChunk,
    OutputRetention,
    Stream,
    trim_incomplete_suffix,
)
from workbridge.tasks import wait_for_event
from workbridge.worker.link.session import LinkSession
from workbridge.worker.operations.spool import Spool

# The delay after catching up, which batches many small writes into one frame.
BATCH_DELAY_SECONDS = 0.002
# The delay before sending while a terminal is attached, so that no echo waits for the store.
ATTACHED_BATCH_DELAY_SECONDS = 0.1
MAX_CHUNKS_PER_FRAME = 256
LAGGING_BYTES_PER_SECOND = 1.25 * MIB
# Throttling applies beyond this much output, and for this long after another operation's start.
THROTTLE_THRESHOLD_BYTES = 2 * MIB
THROTTLE_WINDOW_SECONDS = 0.05
THROTTLED_FRAME_BYTES = 32 * KIB
THROTTLED_BYTES_PER_SECOND = 6 * MIB
READ_RETRY_SECONDS = 0.1


class OutputSender:
    def __init__(self, operation_id: str, spool: Spool, retention: OutputRetention) -> None:
        self.spool = spool
        self.is_read_directly = False
        """A reader takes heavy output from the spool, so the gateway's copy may lag."""
        self.attached_terminal_count = 0
        self._output_added = asyncio.Event()
        self._operation_id = operation_id
        self._retention = retention
        self._session: LinkSession | None = None
        self._sent_position = 0
        self._report: frames.Frame | None = None
        self._spool_changed = asyncio.Event()
        self._finished = asyncio.Event()

    def set_session(self, session: LinkSession | None) -> None:
        """Start sending on `session`, from the position at which the gateway's copy ends."""
        self._session = session
        if session:
            self._retention = session.hello_ack.retention
            self._sent_position = session.hello_ack.resume.get(self._operation_id, self.spool.end)
            session.tasks.spawn(self._send_output_and_report(session))

    def append_output(self, stream: Stream, data: bytes, reader_lag: int = 0) -> None:
        """Spool `data`, and keep at least the `reader_lag` bytes before it."""
        head, tail = self._retention.head, max(self._retention.tail, reader_lag)
        self.spool.append(stream, data, OutputRetention(head, tail))
        self._spool_changed.set()
        self._output_added.set()

    async def wait_for_output(self, position: int) -> bool:
        """Return True once there is output past `position`, or False if there will be none."""
        while self.spool.end <= position and not self._report:
            self._output_added.clear()
            await self._output_added.wait()
        return self.spool.end > position

    def finish(self, report: frames.Frame) -> None:
        """End the output. `report` is sent after the last of it."""
        self._report = report
        self.spool.close()
        self._spool_changed.set()
        self._finished.set()
        self._output_added.set()

    def should_throttle(self) -> bool:
        """Whether the output is large, and another operation has just started."""
        if self._session is None or self.spool.end <= THROTTLE_THRESHOLD_BYTES:
            return False
        last_started_id, started_at = self._session.last_start
        is_recent = time.monotonic() - started_at < THROTTLE_WINDOW_SECONDS
        return is_recent and last_started_id != self._operation_id

    async def _send_output_and_report(self, session: LinkSession) -> None:
        while True:
            try:
                await self._send_output(session)
            except OSError:  # Out of descriptors, which is transient.
                await asyncio.sleep(READ_RETRY_SECONDS)
            else:
                assert self._report
                return session.link.send(self._report)

    async def _send_output(self, session: LinkSession) -> None:
        """Follow the spool until the operation has finished and all of its output is sent."""
        with closing(self.spool.read_chunks(self._sent_position)) as spooled_chunks:
            unsent_chunks = self._split_while_throttled(spooled_chunks)
            while True:
                self._spool_changed.clear()
                is_throttled = self.should_throttle()
                frame_bytes = THROTTLED_FRAME_BYTES if is_throttled else MAX_CHUNK_BYTES
                chunks, is_caught_up = _take_frame_chunks(unsent_chunks, frame_bytes)
                lag_bytes = self.spool.end - chunks[0].position if chunks else 0
                if chunks:
                    session.link.send(frames.OutputFrame(self._operation_id, chunks))
                    self._sent_position = chunks[-1].end
                if is_caught_up and self._report:
                    return
                self.is_read_directly &= not is_caught_up
                is_lagging = lag_bytes > self._retention.tail or self.is_read_directly
                if is_lagging and self._sent_position > self._retention.head:
                    await wait_for_event(self._finished, frame_bytes / LAGGING_BYTES_PER_SECOND)
                elif is_throttled:
                    await wait_for_event(self._finished, frame_bytes / THROTTLED_BYTES_PER_SECOND)
                await session.link.wait_until_sent(self._operation_id)
                if is_caught_up:
                    await wait_for_event(self._finished, BATCH_DELAY_SECONDS)
                    await self._spool_changed.wait()
                    if self.attached_terminal_count:
                        await wait_for_event(self._finished, ATTACHED_BATCH_DELAY_SECONDS)

    def _split_while_throttled(
        self, chunks: Iterator[OutputChunk | None]
    ) -> Iterator[OutputChunk | None]:
        """Yield `chunks`, cut at character boundaries to `THROTTLED_FRAME_BYTES` if throttled."""
        for chunk in chunks:
            remainder = chunk
            while (
                remainder and len(remainder.data) > THROTTLED_FRAME_BYTES and self.should_throttle()
            ):
                data = trim_incomplete_suffix(remainder.data[:THROTTLED_FRAME_BYTES])
                yield OutputChunk(remainder.position, remainder.stream, data)
                remainder = remainder.slice_from(remainder.position + len(data))
            yield remainder


def _take_frame_chunks(
    unsent_chunks: Iterator[OutputChunk | None], frame_bytes: int
) -> tuple[list[OutputChunk], bool]:
    """Take about `frame_bytes` of `unsent_chunks`, and merge the adjacent ones of each stream.

    The second result is whether the iterator yielded None, which means that it has caught up.
    """
    chunks: list[OutputChunk] = []
    byte_count = 0
    for _ in range(MAX_CHUNKS_PER_FRAME):
        if (chunk := next(unsent_chunks)) is None:
            return chunks, True
        previous = chunks[-1] if chunks else None
        byte_count += len(chunk.data)
        if (
            previous
            and (previous.end, previous.stream) == (chunk.position, chunk.stream)
            and byte_count <= MAX_CHUNK_BYTES
        ):
            previous.data += chunk.data
        else:
            chunks.append(chunk)
        if byte_count >= frame_bytes - 3:  # A cut at a character boundary is up to 3 bytes short.
            break
    return chunks, False

"""An operation's output: one log of both streams, of which the start and the end are kept.

A position is the number of bytes printed before it, on both streams. No chunk ends inside a UTF-8
character, so every chunk can be decoded by itself.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from workbridge.protocol.fields import KIB

Stream = Literal[1, 2]
STDOUT: Stream = 1
STDERR: Stream = 2
MAX_CHUNK_BYTES = 128 * KIB

Position = Annotated[int, Meta(ge=0, le=2**53)]


class OutputChunk(Struct, array_like=True):
    position: Position
    stream: Stream
    data: Annotated[bytes, Meta(min_length=1, max_length=MAX_CHUNK_BYTES)]

    @property
    def end(self) -> int:
        return self.position + len(self.data)

    def slice_from(self, position: int) -> OutputChunk:
        """Return the part of this chunk at or after `position`."""
        skip_count = max(0, position - self.position)
        return OutputChunk(self.position + skip_count, self.stream, self.data[skip_count:])


class OutputRetention(Struct, frozen=True, array_like=True):
    """How many bytes are retained from the start (`head`) and the end (`tail`) of the output."""

    head: int
    tail: int

    def get_retained_chunks(self, chunk: OutputChunk, total: int) -> list[OutputChunk]:
        """Return the parts of `chunk` that are retained once the output has `total` bytes."""
        gap_start, gap_end = self.head - chunk.position, total - self.tail - chunk.position
        if max(gap_start, 0) >= min(gap_end, len(chunk.data)):
            return [chunk]
        before = OutputChunk(
            chunk.position, chunk.stream, trim_incomplete_suffix(chunk.data[: max(gap_start, 0)])
        )
        after = chunk.slice_from(chunk.end - len(trim_incomplete_prefix(chunk.data[gap_end:])))
        return [part for part in (before, after) if part.data]


def _is_continuation_byte(byte: int) -> bool:
    return byte & 0xC0 == 0x80


def trim_incomplete_suffix(data: bytes) -> bytes:
    """Return `data` without an incomplete UTF-8 sequence at its end."""
    for distance_from_end, byte in enumerate(reversed(data[-3:]), start=1):
        if not _is_continuation_byte(byte):
            length = 4 if byte >= 0xF0 else 3 if byte >= 0xE0 else 2 if byte >= 0xC0 else 1
            return data[:-distance_from_end] if length > distance_from_end else data
    return data


def trim_incomplete_prefix(data: bytes) -> bytes:
    """Return `data` without UTF-8 continuation bytes at its start."""
    skip_count = 0
    while skip_count < min(3, len(data)) and _is_continuation_byte(data[skip_count]):
        skip_count += 1
    return data[skip_count:]

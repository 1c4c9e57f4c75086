"""Stores an operation's output on the worker's disk until the gateway has acknowledged it.

A position is a byte offset into the output, counting both streams. The spool is a sequence of
segment files named `OPERATION_ID.START_POSITION`, each a sequence of records: a stream byte, a
length and the data. Segments between the retained head and the retained tail are deleted as the
output grows. A segment that cannot be written is kept in memory, so a full disk loses no output
unless the worker also dies.
"""

import os
import struct
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from workbridge.protocol.fields import MIB
from workbridge.protocol.output import (
    MAX_CHUNK_BYTES,
    STDERR,
    STDOUT,
    OutputChunk,
    OutputRetention,
    Stream,
)

SEGMENT_BYTES = 2 * MIB
_RECORD_HEADER = struct.Struct("<BI")


class _MemoryReader:
    """Reads an in-memory segment. Unlike `BytesIO`, it sees what is appended later."""

    def __init__(self, segment: bytearray) -> None:
        self._segment = segment
        self._offset = 0

    def read(self, size: int) -> bytes:
        data = bytes(self._segment[self._offset : self._offset + size])
        self._offset += len(data)
        return data

    def close(self) -> None:
        pass


class Spool:
    def __init__(self, directory: Path, operation_id: str) -> None:
        self.end = 0
        """The position after the last byte."""
        self._directory = directory
        self._operation_id = operation_id
        self._segment_starts: list[int] = []
        self._write_fd: int | None = None
        self._memory_segments: dict[int, bytearray] = {}

    def recover(self) -> None:
        """Load the segments that a previous worker process wrote, up to the last intact record."""
        paths = self._directory.glob(f"{self._operation_id}.*")
        self._segment_starts = sorted(int(path.suffix[1:]) for path in paths)
        self.end = max(self._segment_starts, default=0)
        for chunk in self.read_chunks(self.end):
            if chunk is None:
                break
            self.end = chunk.end

    def append(self, stream: Stream, data: bytes, retention: OutputRetention) -> None:
        """Append `data`, and delete the segments that lie outside `retention`."""
        starts = self._segment_starts
        if not starts or self.end - starts[-1] >= SEGMENT_BYTES:
            self._start_segment(retention)
        record = _RECORD_HEADER.pack(stream, len(data)) + data
        if starts[-1] not in self._memory_segments and not self._try_write(record):
            self.close()
            if starts[-1] != self.end:
                starts.append(self.end)
            self._memory_segments[self.end] = bytearray()
        if starts[-1] in self._memory_segments:
            self._memory_segments[starts[-1]] += record
        self.end += len(data)

    def read_chunks(self, position: int) -> Generator[OutputChunk | None]:
        """Yield the stored chunks from `position` on, and None whenever there is no further one.

        The generator never ends, and sees later appends. It skips deleted segments, and the rest
        of a segment that has a damaged record.
        """
        start = max((start for start in self._segment_starts if start <= position), default=-1)
        while True:
            if start in self._segment_starts:
                yield from self._read_segment(start, position)
            while not (later_starts := [other for other in self._segment_starts if other > start]):
                yield None
            start = later_starts[0]

    def close(self) -> None:
        """Close the segment file that is being written. The spool stays usable."""
        if self._write_fd is not None:
            os.close(self._write_fd)
            self._write_fd = None

    def delete(self) -> None:
        self.close()
        for start in list(self._segment_starts):
            self._delete_segment(start)

    def _read_segment(self, start: int, position: int) -> Generator[OutputChunk | None]:
        with closing(self._open_segment(start)) as file:
            record_position = start
            while True:
                header = file.read(_RECORD_HEADER.size)
                stream, size = _RECORD_HEADER.unpack(header.ljust(_RECORD_HEADER.size, b"\0"))
                is_valid = stream in (STDOUT, STDERR) and 0 < size <= MAX_CHUNK_BYTES
                if is_valid and len(data := file.read(size)) == size:
                    if record_position + size > position:
                        yield OutputChunk(record_position, stream, data).slice_from(position)
                    record_position += size
                elif header or [start] != self._segment_starts[-1:]:
                    return
                else:
                    yield None  # This is the last segment, so it may still grow.

    def _get_segment_path(self, start: int) -> str:
        return f"{self._directory}/{self._operation_id}.{start}"

    def _start_segment(self, retention: OutputRetention) -> None:
        self.close()
        for start, next_start in list(pairwise(self._segment_starts)):
            if start >= retention.head and next_start <= self.end - retention.tail:
                self._delete_segment(start)
        self._segment_starts.append(self.end)

    def _try_write(self, record: bytes) -> bool:
        """Append `record` to the last segment's file, and return whether all of it was written."""
        try:
            if self._write_fd is None:
                path = self._get_segment_path(self._segment_starts[-1])
                self._write_fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            return os.write(self._write_fd, record) == len(record)
        except OSError:
            return False

    def _delete_segment(self, start: int) -> None:
        self._segment_starts.remove(start)
        self._memory_segments.pop(start, None)
        with suppress(OSError):  # The next worker process deletes leftover files.
            os.unlink(self._get_segment_path(start))

    def _open_segment(self, start: int) -> BinaryIO | _MemoryReader:
        if start in self._memory_segments:
            return _MemoryReader(self._memory_segments[start])
        return open(self._get_segment_path(start), "rb")

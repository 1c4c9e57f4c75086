"""Reads a file as a stream of UTF-8, and measures text as LibreChat does."""

import codecs
import os
from collections.abc import Iterable, Iterator
from io import FileIO
from itertools import chain

import msgspec

from workbridge.protocol.fields import KIB
from workbridge.protocol.results import MAX_RESULT_BYTES
from workbridge.worker.files.encoding import BOM, detect_bom_codec
from workbridge.worker.files.time_budget import TimeBudget

CHUNK_BYTES = 256 * KIB
# The other keys of a result are small, apart from one path of at most 24 KiB as JSON.
MAX_PAYLOAD_BYTES = MAX_RESULT_BYTES - 32 * KIB


def get_json_size(value: object) -> int:
    return len(msgspec.json.encode(value))


def truncate_utf16(text: str, max_units: int) -> str:
    """Return the longest prefix of `text` that has at most `max_units` UTF-16 code units."""
    return text[:max_units].encode("utf-16-le")[: 2 * max_units].decode("utf-16-le", "ignore")


def read_chunks(file: FileIO, budget: TimeBudget) -> Iterator[bytes]:
    """Yield the content of `file` up to its initial size, even if a command appends to it."""
    remaining_bytes = os.fstat(file.fileno()).st_size
    while remaining_bytes and (chunk := file.read(min(remaining_bytes, CHUNK_BYTES))):
        budget.check_deadline()
        remaining_bytes -= len(chunk)
        yield chunk


def convert_to_utf8(chunks: Iterator[bytes]) -> Iterable[bytes]:
    """Drop the byte order mark, and transcode if it selects UTF-16 or UTF-32.

    Invalid UTF-8 passes through; the caller replaces it when it decodes.
    """
    first_chunk = next(chunks, b"")
    codec = detect_bom_codec(first_chunk) or "UTF-8"
    chunks = chain([first_chunk.removeprefix(BOM.encode(codec))], chunks)
    if codec == "UTF-8":
        return chunks
    return map(str.encode, codecs.iterdecode(chunks, codec, "replace"))

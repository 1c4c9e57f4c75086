"""The input, the live output and the terminal of a running command."""

import struct
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from workbridge.protocol.fields import KIB, MIB
from workbridge.protocol.link.streams import OperationTarget
from workbridge.protocol.output import STDERR, STDOUT, OutputChunk, Position

COMMAND_IO_FEATURE = "command_io"
# The error of a request for a command that has ended, or that takes no more input.
CLOSED_CODE = "REQUEST_CONFLICT"
MAX_INPUT_BYTES = 4 * MIB
MAX_PAGE_BYTES = 4 * MIB
# Linux limits one variable to 128 KiB, and all variables and arguments together to 2 MiB.
MAX_ENV_BYTES = 127 * KIB
# The longest that a request for input or live output waits.
MAX_WAIT_SECONDS = 10.0

ClientKey = Annotated[str, Meta(pattern=r"^[0-9A-Za-z_-]*$", max_length=64)]

_RECORD_HEADER = struct.Struct(">QBI")


class TerminalSize(Struct, frozen=True, forbid_unknown_fields=True):
    columns: Annotated[int, Meta(ge=1, le=10_000)]
    rows: Annotated[int, Meta(ge=1, le=10_000)]


def check_env(env: dict[str, str]) -> None:
    """Raise `ValueError` for variables that cannot be passed. The message contains no value."""
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError("`env` must have no empty name, no `=` in a name and no NUL")
    if sum(len(f"{name}={value} ".encode()) for name, value in env.items()) > MAX_ENV_BYTES:
        raise ValueError(f"`env` is over {MAX_ENV_BYTES} bytes")


class InputOptions(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    offset: Annotated[Position, Meta(description="How many bytes `writer` sent before these")] = 0
    end: Annotated[bool, Meta(description="Close stdin after these bytes")] = False
    writer: Annotated[ClientKey, Meta(description="Each writer has its own offsets")] = ""


class InputRequest(InputOptions, kw_only=True):
    data: Annotated[bytes, Meta(max_length=MAX_INPUT_BYTES)] = b""
    terminal: Annotated[TerminalSize | None, Meta(description="The terminal's new size")] = None


class InputStatus(Struct):
    offset: Annotated[Position, Meta(description="Resend the bytes from here on, if any")]
    complete: Annotated[bool, Meta(description="The whole request has taken effect")]


class InputTarget(OperationTarget, frozen=True, tag="input"):
    """Takes the bytes of one `InputRequest`, and returns an `InputStatus` as JSON."""

    feature = COMMAND_IO_FEATURE
    request: InputRequest
    """Without its `data`."""


class OutputTarget(OperationTarget, frozen=True, tag="output"):
    """Returns one page of output records from `cursor`, and renews the lease of `reader`."""

    feature = COMMAND_IO_FEATURE
    reader: str
    cursor: int
    wait_seconds: float


class TerminalTarget(OperationTarget, frozen=True, tag="terminal"):
    """Carries keystrokes one way and output the other. A `CONTROL` is a `TerminalSize` as JSON."""

    feature = COMMAND_IO_FEATURE
    cursor: int | None
    """Where the output starts. None replays recent output, and makes the program redraw."""


def encode_record_header(chunk: OutputChunk) -> bytes:
    return _RECORD_HEADER.pack(chunk.position, chunk.stream, len(chunk.data))


def decode_records(page: bytes) -> Iterator[OutputChunk]:
    """Raises `ValueError` at a record that is truncated or names no stream."""
    start = 0
    while start < len(page):
        if len(page) - start < _RECORD_HEADER.size:
            raise ValueError(f"the output record at offset {start} is truncated")
        position, stream, size = _RECORD_HEADER.unpack_from(page, start)
        start += _RECORD_HEADER.size + size
        if start > len(page) or stream not in (STDOUT, STDERR):
            raise ValueError(f"the output record for position {position} is malformed")
        yield OutputChunk(position, stream, page[start - size : start])

"""A stream's messages, which pass unchanged between its two endpoints, and its possible targets.

A message is one `MessageType` byte and a body. An offset counts the bytes of one direction, and
`END` counts as one more, so that it is acknowledged and resent as data is.
"""

import struct
from enum import IntEnum
from typing import ClassVar

import msgspec

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import KIB, MIB, OperationId

STREAMS_FEATURE = "streams"
# A sender may have this many bytes, and this many messages, unacknowledged.
WINDOW_BYTES = 2 * MIB
WINDOW_MESSAGES = 1024
# With its headers, a message of this size fills one of the link's fragments.
MAX_DATA_BYTES = 256 * KIB - 128
MAX_STREAM_MESSAGE_BYTES = 256 * KIB
# How long a worker keeps a stream that has no connection.
RESUME_TIMEOUT_SECONDS = 90.0
# Shorter than the 60 s after which proxies commonly close an idle connection.
HEARTBEAT_SECONDS = 20.0

OFFSET_MESSAGE = struct.Struct(">BQ")


class MessageType(IntEnum):
    DATA = 0
    END = 1
    """The sender has written its last byte."""
    ACK = 2
    """The offset up to which the sender has consumed the other direction."""
    SYNC = 3
    """The offset up to which the sender has received. The first message of each connection."""
    RESET = 4
    """The stream has failed. The body is JSON, with `code` and `message`."""
    CONTROL = 5
    """A value outside flow control, such as a terminal's size. Only the latest is resent."""


def encode_reset(failure: Failure) -> bytes:
    body = {"code": failure.code, "message": failure.safe_message}
    return bytes([MessageType.RESET]) + msgspec.json.encode(body)


class StreamTarget(msgspec.Struct, frozen=True, tag=True):
    """What a stream is connected to on the worker. The tag of a subclass is its wire name."""

    feature: ClassVar[str] = STREAMS_FEATURE
    """The entry of `Offer.features` that the target requires."""

    @classmethod
    def get_name(cls) -> str:
        return str(cls.__struct_config__.tag)


class OperationTarget(StreamTarget, frozen=True):
    """A target that one operation provides while it runs."""

    operation_id: OperationId

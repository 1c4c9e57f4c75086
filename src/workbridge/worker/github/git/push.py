"""The messages of `git-receive-pack` (gitprotocol-pack) that the relay reads or writes.

A push request is a list of ref updates, optional push options, and a pack of objects.
"""

import re
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from workbridge.worker.github.git.pktline import (
    FLUSH_PACKET,
    LENGTH_PREFIX_BYTES,
    MAX_SIDEBAND_BYTES,
    PacketReader,
    encode_packet,
    parse_packet_length,
)
from workbridge.worker.network.rejections import RequestRejectedError

_MAX_HEADER_BYTES = 2 * 1024**2  # About 15,000 ref updates.
_OBJECT_ID = rb"([0-9a-f]{40}|[0-9a-f]{64})"
_SHALLOW_LINE = re.compile(rb"shallow %b\n?" % _OBJECT_ID)
_UPDATE_LINE = re.compile(
    rb"%b %b (refs/[^\0- ]{1,4096})(?:\0([^\n]*))?\n?" % (_OBJECT_ID, _OBJECT_ID)
)


class RefUpdate(NamedTuple):
    old_id: str
    """Needs no verification: GitHub applies the update only if this is the ref's current value."""
    new_id: str
    ref_name: str


@dataclass(frozen=True)
class PushRequest:
    updates: list[RefUpdate]
    capabilities: set[bytes]
    header: bytes
    """The part of the body that precedes the pack, exactly as received."""
    pack_chunks: AsyncIterator[bytes]
    """The rest of the body, not yet read."""


async def read_push_request(body: AsyncIterator[bytes]) -> PushRequest:
    """Read `body` up to the start of the pack."""
    reader = PacketReader(body, _MAX_HEADER_BYTES)
    updates = []
    capabilities: set[bytes] = set()
    try:
        for line in await reader.read_section():
            if match := _UPDATE_LINE.fullmatch(line):
                ref_name = match[3].decode(errors="surrogateescape")
                updates.append(RefUpdate(match[1].decode(), match[2].decode(), ref_name))
                capabilities.update((match[4] or b"").split())
            elif not _SHALLOW_LINE.fullmatch(line):
                raise ValueError(f"expected a ref update, got {line[:100]!r}")
        if b"push-options" in capabilities:
            await reader.read_section()
    except ValueError as error:
        raise RequestRejectedError(f"Invalid push request: {error}", 400) from None
    return PushRequest(updates, capabilities, reader.consumed_bytes, reader.iter_remainder())


def add_no_thin_capability(advertisement: bytes) -> bytes:
    """Make git send a pack without deltas against objects that only GitHub has.

    The capabilities follow a NUL byte in the first ref of `advertisement`. Raises ValueError.
    """
    start = 0
    while True:
        payload_start = start + LENGTH_PREFIX_BYTES
        end = max(payload_start, start + parse_packet_length(advertisement[start:payload_start]))
        if b"\0" in (payload := advertisement[payload_start:end]):
            packet = encode_packet(payload.replace(b"\0", b"\0no-thin ", 1))
            return advertisement[:start] + packet + advertisement[end:]
        start = end


def build_rejection_report(push: PushRequest, errors: Mapping[str, RequestRejectedError]) -> bytes:
    """Return a response body that rejects every update. `errors` is keyed by ref name.

    git prints this report, whereas it discards the body of an HTTP error.
    """
    lines = ["unpack ok\n"]
    for update in push.updates:
        reason = errors.get(update.ref_name, "not pushed, because another ref was rejected")
        lines.append(f"ng {update.ref_name} {reason}\n")
    report = b"".join(encode_packet(line.encode(errors="surrogateescape")) for line in lines)
    report += FLUSH_PACKET
    if b"side-band-64k" not in push.capabilities:
        return report
    packets = (
        encode_packet(b"\1" + report[offset : offset + MAX_SIDEBAND_BYTES])
        for offset in range(0, len(report), MAX_SIDEBAND_BYTES)
    )
    return b"".join(packets) + FLUSH_PACKET

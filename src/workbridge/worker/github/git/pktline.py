"""The pkt-line framing of git's wire protocol (gitprotocol-common)."""

import re
from collections.abc import AsyncIterator

FLUSH_PACKET = b"0000"
LENGTH_PREFIX_BYTES = 4
MAX_SIDEBAND_BYTES = 65515


def encode_packet(payload: bytes) -> bytes:
    return b"%04x%b" % (len(payload) + LENGTH_PREFIX_BYTES, payload)


def parse_packet_length(prefix: bytes) -> int:
    """Return the length including `prefix`, or 0 for a flush packet. Raises ValueError."""
    if not re.fullmatch(rb"(?!000[123])[0-9a-fA-F]{4}", prefix):
        raise ValueError(f"invalid pkt-line length {prefix!r}")
    return int(prefix, 16)


class PacketReader:
    """Reads at most `max_bytes` of packets from the start of `chunks`, and retains those bytes."""

    def __init__(self, chunks: AsyncIterator[bytes], max_bytes: int) -> None:
        self._chunks = chunks
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._offset = 0

    @property
    def consumed_bytes(self) -> bytes:
        return bytes(self._buffer[: self._offset])

    async def read_section(self) -> list[bytes]:
        """Return the payloads up to the next flush packet. Raises ValueError."""
        payloads = []
        while length := parse_packet_length(await self._read_exactly(LENGTH_PREFIX_BYTES)):
            payloads.append(await self._read_exactly(length - LENGTH_PREFIX_BYTES))
        return payloads

    async def iter_remainder(self) -> AsyncIterator[bytes]:
        """Yield everything after `consumed_bytes`."""
        yield bytes(self._buffer[self._offset :])
        async for chunk in self._chunks:
            yield chunk

    async def _read_exactly(self, size: int) -> bytes:
        start, end = self._offset, self._offset + size
        if end > self._max_bytes:
            raise ValueError(f"the pkt-lines exceed {self._max_bytes} bytes")
        while len(self._buffer) < end:
            if (chunk := await anext(self._chunks, None)) is None:
                raise ValueError("a pkt-line is truncated")
            self._buffer += chunk
        self._offset = end
        return bytes(self._buffer[start:end])

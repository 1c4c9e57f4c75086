"""Detects a file's encoding, and rejects the changes that would corrupt a file in it."""

import codecs
from collections.abc import Iterable
from itertools import chain

from workbridge.protocol.errors import Failure

BOM = "\ufeff"
MAX_BOM_BYTES = 4
# The mark of UTF-32LE starts with that of UTF-16LE.
_CODECS_WITH_BOM = ("UTF-8", "UTF-32LE", "UTF-32BE", "UTF-16LE", "UTF-16BE")
_CONVERSION_ADVICE = "Use a command, or first convert the file to UTF-8 with `iconv`"


def detect_bom_codec(prefix: bytes) -> str | None:
    """Return the codec whose byte order mark `prefix` starts with."""
    return next((codec for codec in _CODECS_WITH_BOM if prefix.startswith(BOM.encode(codec))), None)


def check_decodable(chunks: Iterable[bytes], codec: str, consequence: str) -> None:
    """Raise `INVALID_REQUEST`, with `consequence` in its message, at the first invalid byte."""
    decoder = codecs.getincrementaldecoder(codec)()
    line_number = 1
    try:
        for chunk in chain(filter(None, chunks), [b""]):
            line_number += decoder.decode(chunk, final=not chunk).count("\n")
    except UnicodeDecodeError as error:
        line_number += error.object[: error.start].decode(codec).count("\n")
        raise Failure(
            "INVALID_REQUEST",
            f"Line {line_number} is not {codec} (byte 0x{error.object[error.start]:02X}), so "
            f"{consequence}. The file's encoding may be cp1252, Shift-JIS or another. "
            f"{_CONVERSION_ADVICE}",
        ) from None


def decode_editable(source: bytes) -> str:
    """Return the text of a UTF-8 file without its byte order mark. Reject any other file."""
    codec = detect_bom_codec(source) or ("UTF-16" if _resembles_utf16(source) else "UTF-8")
    if codec != "UTF-8":
        message = f"The file is {codec}, not UTF-8, so an edit would damage it"
        raise Failure("INVALID_REQUEST", f"{message}. {_CONVERSION_ADVICE}")
    check_decodable([source], codec, "an edit would damage the file")
    return source.decode("utf-8-sig")


def _resembles_utf16(source: bytes) -> bool:
    """ASCII text in UTF-16 is also valid UTF-8, with a NUL in every second byte."""
    fewer_nuls, more_nuls = sorted(source[parity::2].count(0) for parity in (0, 1))
    return len(source) % 2 == 0 and not fewer_nuls and more_nuls > len(source) // 4

"""Builds the `stdout` and `stderr` of a command's result: their head and tail, within a limit."""

from collections import deque
from collections.abc import Callable

import msgspec

from workbridge.protocol.output import trim_incomplete_prefix, trim_incomplete_suffix
from workbridge.protocol.results import MAX_RESULT_BYTES

# The rest of a result is reserved for its other fields.
_MAX_OUTPUT_JSON_BYTES = MAX_RESULT_BYTES - 4096
# In JSON, a control character takes six bytes.
_MAX_JSON_EXPANSION = 6


class StreamCapture:
    """Retains the first and the last `max_bytes` of one output stream."""

    def __init__(self, max_bytes: int) -> None:
        self.total_bytes = 0
        self._max_bytes = max_bytes
        self._head = bytearray()
        self._tail: deque[bytes] = deque()
        self._tail_bytes = 0

    def append(self, data: bytes) -> None:
        self.total_bytes += len(data)
        head_capacity = self._max_bytes - len(self._head)
        self._head += data[:head_capacity]
        if overflow := data[head_capacity:]:
            self._tail.append(overflow)
            self._tail_bytes += len(overflow)
            while self._tail_bytes - len(self._tail[0]) >= self._max_bytes:
                self._tail_bytes -= len(self._tail.popleft())

    @property
    def is_at_line_start(self) -> bool:
        return (self._tail[-1] if self._tail else self._head)[-1:] in (b"", b"\n")

    def get_text(self) -> str:
        """Return the whole stream, which must not exceed `max_bytes`."""
        return self._head.decode(errors="replace")

    def get_text_size(self) -> int:
        """Return the UTF-8 size of the decoded stream, or a lower bound if over `max_bytes`."""
        return self.total_bytes if self._tail else _get_decoded_size(bytes(self._head))

    def get_truncated_text(self, max_bytes: int) -> str:
        """Return at most `max_bytes` of text, with a marker in place of the omitted middle."""
        retained = b"".join([self._head, *self._tail])
        if self.get_text_size() <= max_bytes:
            return _decode_output(retained)
        marker_size = len(_format_marker(self.total_bytes))
        has_marker = max_bytes >= marker_size
        available_bytes = max_bytes - marker_size if has_marker else max_bytes
        tail_limit = available_bytes // 2
        head = _slice_within_limit(
            lambda count: trim_incomplete_suffix(retained[:count]), available_bytes - tail_limit
        )
        remainder = retained[len(head) :]
        tail = _slice_within_limit(
            lambda count: trim_incomplete_prefix(remainder[max(0, len(remainder) - count) :]),
            tail_limit,
        )
        marker = _format_marker(self.total_bytes - len(head) - len(tail)) if has_marker else ""
        return _decode_output(head) + marker + _decode_output(tail)


def truncate_streams(
    stdout: StreamCapture, stderr: StreamCapture, max_bytes: int
) -> tuple[str, str, bool]:
    """Return the text of both streams, at most `max_bytes` in all, and whether any is omitted.

    A stream gets half of `max_bytes`, plus what the other does not use. The limit is reduced
    further if the JSON encoding would not fit in a result.
    """
    max_json_bytes = (stdout.total_bytes + stderr.total_bytes) * _MAX_JSON_EXPANSION
    if max_json_bytes <= min(max_bytes, _MAX_OUTPUT_JSON_BYTES):
        return stdout.get_text(), stderr.get_text(), False
    stdout_size, stderr_size = stdout.get_text_size(), stderr.get_text_size()
    while True:
        stdout_limit = min(stdout_size, max_bytes - min(stderr_size, max_bytes // 2))
        stderr_limit = max_bytes - stdout_limit
        texts = stdout.get_truncated_text(stdout_limit), stderr.get_truncated_text(stderr_limit)
        if (json_size := len(msgspec.json.encode(texts))) <= _MAX_OUTPUT_JSON_BYTES:
            return *texts, stdout_size + stderr_size > max_bytes
        max_bytes = min(max_bytes, stdout_size + stderr_size) * _MAX_OUTPUT_JSON_BYTES // json_size


def _decode_output(data: bytes) -> str:
    return data.decode(errors="replace")


def _get_decoded_size(data: bytes) -> int:
    """Return the UTF-8 size of `data` after decoding, where an invalid byte becomes three."""
    return len(data) if data.isascii() else len(_decode_output(data).encode())


def _slice_within_limit(get_slice: Callable[[int], bytes], max_bytes: int) -> bytes:
    """Call `get_slice` with decreasing lengths until its decoded size is within `max_bytes`."""
    length = max_bytes
    while (decoded_size := _get_decoded_size(data := get_slice(length))) > max_bytes:
        length = len(data) * max_bytes // decoded_size
    return data


def _format_marker(omitted_bytes: int) -> str:
    return f"\n[... {omitted_bytes} bytes omitted ...]\n"

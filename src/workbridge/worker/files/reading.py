"""`read_file`: returns a window of lines from a file of any size, in constant memory."""

from collections.abc import Iterable, Iterator

import stringzilla

from workbridge.protocol.errors import Failure
from workbridge.protocol.results import ReadResult
from workbridge.protocol.tools import MAX_FILE_BYTES, ReadFile
from workbridge.worker.files.safe_open import open_for_reading
from workbridge.worker.files.text import (
    MAX_PAYLOAD_BYTES,
    convert_to_utf8,
    get_json_size,
    read_chunks,
)
from workbridge.worker.files.time_budget import TimeBudget
from workbridge.worker.workdir import Workdir

# A window of this size fits in a result even if every byte becomes U+FFFD or a JSON escape.
_MAX_UNMEASURED_BYTES = min(MAX_FILE_BYTES // 3, MAX_PAYLOAD_BYTES // 6)
# Translates a newline to 1 and every other byte to 0.
_NEWLINE_TABLE = bytes(byte == ord("\n") for byte in range(256))


def read_file(workdir: Workdir, request: ReadFile, budget: TimeBudget) -> ReadResult:
    with open_for_reading(workdir, request.path) as file:
        return read_window(request, read_chunks(file, budget))


def read_window(request: ReadFile, chunks: Iterator[bytes]) -> ReadResult:
    """Return the lines that `request` selects from `chunks`, which are the file's content."""
    window = b""
    for chunk in _skip_lines(convert_to_utf8(chunks), request.start_line - 1):
        window += chunk
        # One byte past the last line shows whether the file continues.
        if len(window) > MAX_FILE_BYTES + 1 or window.count(b"\n", 0, -1) >= request.max_lines:
            break
    lines = window.split(b"\n", request.max_lines)
    if not lines[-1] and (window or request.start_line > 1):  # an empty file has one line
        lines.pop()
    result_lines = lines[: request.max_lines]
    if len(window) > _MAX_UNMEASURED_BYTES:
        result_lines = _truncate_to_size_limit(result_lines, request.start_line)
    truncated = len(result_lines) < len(lines)
    return ReadResult(
        workspace_id=request.workspace_id,
        path=request.path,
        content=b"\n".join(result_lines).decode(errors="replace"),
        start_line=request.start_line,
        end_line=request.start_line + len(result_lines) - 1,
        truncated=truncated,
        next_start_line=request.start_line + len(result_lines) if truncated else None,
    )


def _skip_lines(chunks: Iterable[bytes], line_count: int) -> Iterator[bytes]:
    for chunk in chunks:
        if not line_count:
            yield chunk
            continue
        # `bytes.count` is many times slower, and other methods slow down on short lines.
        newline_count = stringzilla.bytesum(stringzilla.translate(chunk, _NEWLINE_TABLE))
        if newline_count < line_count:
            line_count -= newline_count
        else:
            yield chunk.split(b"\n", line_count)[-1]
            line_count = 0


def _truncate_to_size_limit(lines: list[bytes], start_line: int) -> list[bytes]:
    """Return the leading `lines` that fit in a result. Raise if the first one does not."""
    utf8_size, json_size = -1, 0
    for index, line in enumerate(lines):
        text = line.decode(errors="replace")
        utf8_size += len(text.encode()) + 1
        json_size += get_json_size(text)
        if utf8_size > MAX_FILE_BYTES or json_size > MAX_PAYLOAD_BYTES:
            if index:
                return lines[:index]
            raise Failure(
                "READ_LIMIT_EXCEEDED",
                f"Line {start_line} is over the limit of 1 MiB (4 MiB as JSON); start at the next "
                "line, or see part of this one with `search_text` or a command",
            )
    return lines

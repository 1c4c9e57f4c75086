"""Searches open files for a regular expression or a case-insensitive literal.

ripgrep's engine takes linear time, and runs in a process that the deadline can kill. It receives
the files as descriptors, so no symlink can redirect it, and reports only positions.
"""

import re
from collections.abc import Sequence
from io import FileIO
from pathlib import Path

from workbridge.protocol.tools import SearchText
from workbridge.worker.files.search.ripgrep import run_ripgrep
from workbridge.worker.files.time_budget import TimeBudget

_POSITION_PATTERN = re.compile(rb"/dev/fd/(\d+)\0(\d+):(\d+):")
_POSITION_OPTIONS = ("--text", "--with-filename", "--line-number", "--column", "--max-columns=1")


def build_pattern_arguments(request: SearchText) -> list[str | bytes]:
    """Return the arguments with which ripgrep matches `request.query`."""
    return [
        "--crlf" if request.regex else "--fixed-strings",  # with the first, `$` matches before CR
        "--ignore-case" if request.ignore_case else "--case-sensitive",
        b"--regexp=" + request.query.encode(),
    ]


def locate_matches(
    files: Sequence[FileIO], request: SearchText, budget: TimeBudget
) -> list[dict[int, int]]:
    """For each of `files`, map each matching line's number to the byte offset of its match."""
    offsets: dict[int, dict[int, int]] = {file.fileno(): {} for file in files}
    arguments = [
        *_POSITION_OPTIONS,
        "--threads=1",
        f"--max-count={request.max_results + 1}",
        *build_pattern_arguments(request),
        *(f"/dev/fd/{descriptor}" for descriptor in offsets),
    ]
    for records in run_ripgrep(
        Path("/"), arguments, b"", budget, separator=b"\n", descriptors=list(offsets)
    ):
        for position in filter(None, map(_POSITION_PATTERN.match, records)):
            descriptor, line_number, column = map(int, position.groups())
            offsets[descriptor][line_number] = column - 1
    return list(offsets.values())

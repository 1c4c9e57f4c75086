"""`search_text`: ripgrep selects the files, and those on the result page are searched again here.

ripgrep's own matches are not used, because a symlink race could make it read outside the workspace.
"""

import codecs
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from io import FileIO
from itertools import batched, chain, islice, takewhile

from workbridge.protocol.fields import count_utf16_units
from workbridge.protocol.results import SearchMatch, SearchResult
from workbridge.protocol.tools import SearchText
from workbridge.worker.files.safe_open import INACCESSIBLE_FILE_ERRORS, Directory
from workbridge.worker.files.search.excerpts import (
    MAX_EXCERPT_UNITS,
    add_context,
    build_excerpt,
    select_lines,
)
from workbridge.worker.files.search.patterns import build_pattern_arguments, locate_matches
from workbridge.worker.files.search.ripgrep import RipgrepError
from workbridge.worker.files.search.scope import SearchScope, take_page
from workbridge.worker.files.text import convert_to_utf8, read_chunks
from workbridge.worker.files.time_budget import TimeBudget
from workbridge.worker.workdir import Workdir

_FILES_PER_PROCESS = 64


def search_text(workdir: Workdir, request: SearchText, budget: TimeBudget) -> SearchResult:
    with Directory.open_root(workdir.root) as root:
        scope = SearchScope(workdir, root, request, budget)

        def search_page(pattern_arguments: list[str | bytes]) -> tuple[list[SearchMatch], bool]:
            candidates = scope.find_candidates(pattern_arguments=pattern_arguments)
            all_matches = _FileSearch(root, request, budget).search_files(candidates)
            return take_page(all_matches, request.max_results)

        if request.regex or request.ignore_case:
            matches, truncated = search_page(build_pattern_arguments(request))
        else:
            # U+FFFD in the query also matches invalid bytes, which ripgrep does not replace.
            literal = max(request.query.split("\ufffd"), key=len).encode()
            try:
                matches, truncated = search_page(["-F", b"--regexp=" + literal] if literal else [])
            except RipgrepError:
                # A line may have exceeded its memory limit. With no query it only lists the files.
                matches, truncated = search_page([])
    return SearchResult(workspace_id=request.workspace_id, matches=matches, truncated=truncated)


class _FileSearch:
    """Finds the matches of `request` in files, which it opens through `root`."""

    def __init__(self, root: Directory, request: SearchText, budget: TimeBudget) -> None:
        self._root = root
        self._request = request
        self._budget = budget

    def search_files(self, candidates: Iterator[tuple[str, str]]) -> Iterator[SearchMatch]:
        is_literal = not (self._request.regex or self._request.ignore_case)
        for batch in batched(candidates, 1 if is_literal else _FILES_PER_PROCESS, strict=False):
            with ExitStack() as stack:
                files: dict[str, FileIO] = {}
                for result_path, real_path in batch:
                    with suppress(*INACCESSIBLE_FILE_ERRORS):
                        files[result_path] = stack.enter_context(self._root.open_path(real_path))
                if not files:
                    continue
                if is_literal:
                    match_streams = map(self._find_literal, files, files.values(), strict=True)
                else:
                    offsets = locate_matches(list(files.values()), self._request, self._budget)
                    match_streams = map(
                        self._read_matches, files, files.values(), offsets, strict=True
                    )
                for file, matches in zip(files.values(), match_streams, strict=True):
                    yield from self._complete_matches(file, matches)

    def _find_literal(self, path: str, file: FileIO) -> Iterator[SearchMatch]:
        text_chunks = codecs.iterdecode(self._read_utf8(file), "utf-8", "replace")
        return _search_stream(path, text_chunks, self._request.query)

    def _read_matches(
        self, path: str, file: FileIO, offsets: dict[int, int]
    ) -> Iterator[SearchMatch]:
        """Yield a match for each line number and byte offset in `offsets`."""
        for line_number, line in select_lines(self._read_utf8(file), offsets):
            before = line[: offsets[line_number]].decode(errors="replace")
            after = line[offsets[line_number] :].decode(errors="replace")
            column = count_utf16_units(before) + 1
            yield SearchMatch(path, line_number, column, build_excerpt(before, "", after))

    def _complete_matches(self, file: FileIO, matches: Iterator[SearchMatch]) -> list[SearchMatch]:
        """Return the `matches` of `file` that a page can need, with their context."""
        selected_matches = []
        for match in islice(matches, self._request.max_results + 1):
            selected_matches.append(match)
            if "\0" in match.text:
                break  # one match represents a binary file
        if selected_matches and self._request.context_lines:
            add_context(selected_matches, self._read_utf8(file), self._request.context_lines)
        return selected_matches

    def _read_utf8(self, file: FileIO) -> Iterable[bytes]:
        """Read `file` from its start. Without `binary`, stop at a chunk that has a NUL."""
        file.seek(0)
        chunks = convert_to_utf8(read_chunks(file, self._budget))
        return chunks if self._request.binary else takewhile(lambda data: 0 not in data, chunks)


def _search_stream(path: str, chunks: Iterable[str], query: str) -> Iterator[SearchMatch]:
    """Yield the first match of `query` on each line.

    The buffer has one chunk and a margin on either side of it, however long the lines are.
    """
    buffer = ""
    offset, line_number = 0, 1  # the position of the search in `buffer`, and its line
    dropped_units = 0  # UTF-16 units of the buffer's first line that precede the buffer
    reported_line_number = 0
    for chunk in chain(chunks, [None]):
        buffer += chunk or ""
        # A match after `search_end` is deferred until the text for its excerpt has been read.
        search_end = len(buffer) - (0 if chunk is None else 2 * MAX_EXCERPT_UNITS)
        while 0 <= (match_start := buffer.find(query, offset)) < search_end:
            line_number += buffer.count("\n", offset, match_start)
            line_start = buffer.rfind("\n", 0, match_start) + 1
            offset = line_end if (line_end := buffer.find("\n", match_start)) >= 0 else len(buffer)
            if line_number != reported_line_number:
                reported_line_number = line_number
                before = buffer[line_start:match_start]
                after = buffer[match_start + len(query) : offset].removesuffix("\r")
                column = (0 if line_start else dropped_units) + count_utf16_units(before) + 1
                yield SearchMatch(path, line_number, column, build_excerpt(before, query, after))
        if offset < search_end:
            line_number += buffer.count("\n", offset, search_end)
            offset = search_end
        if (drop_count := search_end - MAX_EXCERPT_UNITS) > 0:
            line_start = buffer.rfind("\n", 0, drop_count) + 1
            dropped_units = 0 if line_start else dropped_units
            dropped_units += count_utf16_units(buffer[line_start:drop_count])
            buffer, offset = buffer[drop_count:], offset - drop_count

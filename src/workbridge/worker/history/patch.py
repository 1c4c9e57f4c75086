"""Presents changes: as line counts and warnings, or as a patch in git's format."""

import base64
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import Literal

lazy from rapidfuzz.distance import Indel, LCSseq

from workbridge.protocol.results import FileDiff, SkipReason
from workbridge.worker.history.checkout.git_files import parse_git_path
from workbridge.worker.history.checkout.states import (
    ABSENT,
    CONTENT_KINDS,
    NO_COPY_REASONS,
    Change,
    Kind,
    State,
    format_path,
)
from workbridge.worker.history.models import ChangeSummary, Diff, ReadPredicate
from workbridge.worker.history.store.contents import ContentStore

_MAX_SUMMARY_PATHS = 200
_MAX_WARNING_PATHS = 5
_MAX_TEXT_BYTES = 8 * 2**20
# Aligning m lines with n lines needs m * n bits. A larger region is shown as replaced.
_MAX_ALIGNMENT_BITS = 2**29
_CONTEXT_LINES = 3
_WARNINGS: dict[SkipReason, str] = {
    "too_large": "over the size limit for history",
    "unreadable": "unreadable or nested too deeply",
    "disk_full": "disk full",
    "ignored_directory": "ignored directory deleted or replaced",
}
_UNSAFE_PATH_BYTES = re.compile(rb'[^!-~]|["\\]')


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:8000]  # Git's test.


def quote_path(path: bytes) -> bytes:
    escaped = _UNSAFE_PATH_BYTES.sub(lambda match: b"\\%03o" % match[0][0], path)
    return path if escaped == path else b'"%b"' % escaped.replace(b"\\040", b" ")


def format_warning(reason: SkipReason, paths: list[bytes]) -> str:
    names = ", ".join(repr(format_path(path)) for path in paths[:_MAX_WARNING_PATHS])
    remaining_count = len(paths) - _MAX_WARNING_PATHS
    remainder = f" and {remaining_count} more" if remaining_count > 0 else ""
    return f"not restorable ({_WARNINGS[reason]}): {names}{remainder}"


def _read_content(store: ContentStore, state: State) -> bytes:
    return store.read_bytes(state.digest) if state.kind in CONTENT_KINDS else b""


def _split_lines(data: bytes) -> list[bytes]:
    return io.BytesIO(data).readlines()  # `splitlines` would also split at a carriage return.


def _trim_common_lines(old: list[bytes], new: list[bytes]) -> tuple[int, list[int], list[int]]:
    """Return the length of the common prefix, and the differing lines as numbers."""
    limit = min(len(old), len(new))
    start = next((index for index in range(limit) if old[index] != new[index]), limit)
    limit -= start
    end = next((index for index in range(limit) if old[~index] != new[~index]), limit)
    numbers: dict[bytes, int] = {}
    old_numbers, new_numbers = (
        [numbers.setdefault(line, len(numbers)) for line in lines[start : len(lines) - end]]
        for lines in (old, new)
    )
    return start, old_numbers, new_numbers


def _should_align(old: list[int], new: list[int]) -> bool:
    return len(old) * len(new) <= _MAX_ALIGNMENT_BITS and not set(old).isdisjoint(new)


def _count_lines(store: ContentStore, change: Change) -> tuple[int, int] | None:
    """Return the number of added and removed lines, or None for a binary file."""
    if max(change.before.size, change.after.size) > _MAX_TEXT_BYTES:
        return None
    old, new = _read_content(store, change.before), _read_content(store, change.after)
    if is_binary(old) or is_binary(new):
        return None
    _, old_lines, new_lines = _trim_common_lines(_split_lines(old), _split_lines(new))
    common = LCSseq.similarity(old_lines, new_lines) if _should_align(old_lines, new_lines) else 0
    return len(new_lines) - common, len(old_lines) - common


def _get_omission_reason(change: Change) -> SkipReason | None:
    for state in (change.before, change.after):
        if state.is_file and state.kind not in CONTENT_KINDS:
            return NO_COPY_REASONS.get(state.kind, "special_file")
    return None


def summarize_changes(
    store: ContentStore, changes: list[Change], *, overlapped: bool, warnings: list[str]
) -> ChangeSummary:
    """Count `changes`, which have been combined, and add a warning for those without a copy."""
    paths: list[bytes] = []
    added = removed = 0
    has_changes = git_changed = False
    unrestorable: dict[SkipReason, list[bytes]] = {}
    for change in changes:
        path, before, after = change
        reason = NO_COPY_REASONS.get(before.kind)
        if after.kind != Kind.IGNORED_DIRECTORY:
            reason = reason or NO_COPY_REASONS.get(after.kind)
        is_same_directory = before.is_directory and before._replace(mode=after.mode) == after
        if reason and reason in _WARNINGS and not is_same_directory:
            unrestorable.setdefault(reason, []).append(path)
        if git_path := parse_git_path(path):
            # New objects and longer logs alone are nothing that an undo would be meant for.
            is_new_object = git_path.is_object and before == ABSENT
            git_changed |= not is_new_object and not (
                git_path.is_auxiliary and after.size >= before.size
            )
            continue
        has_changes |= before != ABSENT or after.kind != Kind.IGNORED_DIRECTORY
        if before.is_file or after.is_file:
            paths.append(path)
            if not _get_omission_reason(change) and (counts := _count_lines(store, change)):
                added += counts[0]
                removed += counts[1]
    return ChangeSummary(
        files=len(paths),
        added=added,
        removed=removed,
        paths=tuple(map(format_path, paths[:_MAX_SUMMARY_PATHS])),
        has_changes=has_changes or git_changed,
        git_changed=git_changed,
        overlapped=overlapped,
        warnings=(*warnings, *(format_warning(*item) for item in unrestorable.items())),
    )


def _find_edits(old: list[bytes], new: list[bytes]) -> list[tuple[int, int, int, int]]:
    """Return the ranges `old[a:b]` that are replaced by `new[c:d]`, as `(a, b, c, d)`."""
    start, old_lines, new_lines = _trim_common_lines(old, new)
    if not _should_align(old_lines, new_lines):
        return [(start, start + len(old_lines), start, start + len(new_lines))]
    edits = []
    old_end = new_end = 0
    for block in Indel.opcodes(old_lines, new_lines).as_matching_blocks():
        if (block.a, block.b) != (old_end, new_end):
            edits.append((start + old_end, start + block.a, start + new_end, start + block.b))
        old_end, new_end = block.a + block.size, block.b + block.size
    return edits


def _format_lines(prefix: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield prefix + line + (b"" if line[-1:] == b"\n" else b"\n\\ No newline at end of file\n")


def _format_hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    hunks: list[list[tuple[int, int, int, int]]] = []
    for edit in _find_edits(old, new):
        if hunks and edit[0] - hunks[-1][-1][1] <= 2 * _CONTEXT_LINES:
            hunks[-1].append(edit)
        else:
            hunks.append([edit])
    for edits in hunks:
        leading = min(_CONTEXT_LINES, edits[0][0])
        trailing = min(_CONTEXT_LINES, len(old) - edits[-1][1])
        position, new_start = edits[0][0] - leading, edits[0][2] - leading
        old_count = edits[-1][1] + trailing - position
        new_count = edits[-1][3] + trailing - new_start
        ranges = (position + bool(old_count), old_count, new_start + bool(new_count), new_count)
        yield b"@@ -%d,%d +%d,%d @@\n" % ranges
        for old_first, old_end, new_first, new_end in edits:
            yield from _format_lines(b" ", old[position:old_first])
            yield from _format_lines(b"-", old[old_first:old_end])
            yield from _format_lines(b"+", new[new_first:new_end])
            position = old_end
        yield from _format_lines(b" ", old[position : position + trailing])


def _format_binary_literal(data: bytes) -> Iterator[bytes]:
    yield b"literal %d\n" % len(data)
    compressed = zlib.compress(data)
    for offset in range(0, len(compressed), 52):
        chunk = compressed[offset : offset + 52]
        length_code = len(chunk) + (ord("A") - 1 if len(chunk) <= 26 else ord("a") - 27)
        yield b"%c%b\n" % (length_code, base64.b85encode(chunk, pad=True))
    yield b"\n"


def _get_git_mode(state: State) -> bytes | None:
    if state.kind == Kind.FILE:
        return b"100755" if state.mode & 0o100 else b"100644"
    return b"120000" if state.kind == Kind.SYMLINK else None


def _is_text(data: bytes) -> bool:
    """Whether `data` can be shown in a patch that must be valid UTF-8."""
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return len(data) <= _MAX_TEXT_BYTES and not is_binary(data)


def _format_file(store: ContentStore, change: Change, hash_name: str) -> Iterator[bytes]:
    path, before, after = change
    old_mode, new_mode = _get_git_mode(before), _get_git_mode(after)
    if old_mode and new_mode and before.kind != after.kind:
        yield from _format_file(store, Change(path, before, ABSENT), hash_name)
        yield from _format_file(store, Change(path, ABSENT, after), hash_name)
        return
    old, new = _read_content(store, before), _read_content(store, after)
    if (old_mode, old) == (new_mode, new):
        return  # Only permission bits that git does not track have changed.
    old_name, new_name = quote_path(b"a/" + path), quote_path(b"b/" + path)
    yield b"diff --git %b %b\n" % (old_name, new_name)
    if old_mode and new_mode and old_mode != new_mode:
        yield b"old mode %b\nnew mode %b\n" % (old_mode, new_mode)
    elif new_mode and not old_mode:
        yield b"new file mode %b\n" % new_mode
    elif old_mode and not new_mode:
        yield b"deleted file mode %b\n" % old_mode
    if old == new:
        return
    is_text = _is_text(old) and _is_text(new)
    object_ids = []
    for mode, data in ((old_mode, old), (new_mode, new)):
        object_id = hashlib.new(hash_name, b"blob %d\0%b" % (len(data), data)).hexdigest().encode()
        object_ids.append((object_id if mode else b"0" * len(object_id))[: 7 if is_text else None])
    common_mode = b" " + old_mode if old_mode and old_mode == new_mode else b""
    yield b"index %b%b\n" % (b"..".join(object_ids), common_mode)
    if is_text:
        yield b"--- %b\n" % (old_name if old_mode else b"/dev/null")
        yield b"+++ %b\n" % (new_name if new_mode else b"/dev/null")
        yield from _format_hunks(_split_lines(old), _split_lines(new))
    else:
        yield b"GIT binary patch\n"
        yield from _format_binary_literal(new)
        yield from _format_binary_literal(old)


def build_diff(
    store: ContentStore,
    operation_id: str,
    changes: list[Change],
    *,
    can_read: ReadPredicate | None,
    stat_only: bool,
    cursor: int,
    max_files: int,
    max_bytes: int,
    overlapped: bool,
    hash_name: str,
) -> Diff:
    """Build the page that starts at `changes[cursor]`. `changes` have been combined."""
    patch = bytearray()
    files: list[FileDiff] = []
    git_paths = []
    next_cursor = None
    for index, change in enumerate(changes[cursor:], cursor):
        path, before, after = change
        if not before.is_file and not after.is_file:
            continue
        if git_path := parse_git_path(path):
            if not git_path.is_object:
                git_paths.append(format_path(path))
            continue
        if len(files) == max_files:
            next_cursor = index
            break
        omitted: SkipReason | Literal["withheld", "size_limit"] | None = _get_omission_reason(
            change
        )
        if can_read and not can_read(os.fsdecode(path)):
            omitted = "withheld"
        counts = (0, 0) if omitted else _count_lines(store, change)
        if not omitted and not stat_only:
            is_too_large = max(before.size, after.size) > max(_MAX_TEXT_BYTES, max_bytes)
            text = b"" if is_too_large else b"".join(_format_file(store, change, hash_name))
            if is_too_large or len(text) > max_bytes:
                omitted = "size_limit"
            elif len(patch) + len(text) > max_bytes:
                next_cursor = index
                break
            else:
                patch += text
        added, removed = counts or (0, 0)
        files.append(
            FileDiff(
                path=format_path(path),
                status="deleted"
                if not after.is_file
                else "modified"
                if before.is_file
                else "added",
                added=added,
                removed=removed,
                binary=counts is None,
                omitted=omitted,
            )
        )
    return Diff(
        operation_id=operation_id,
        patch=patch.decode(),
        files=tuple(files),
        git_paths=tuple(git_paths),
        next_cursor=next_cursor,
        overlapped=overlapped,
    )

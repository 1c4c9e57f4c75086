"""Describes history's results in plain text, for the CLI, the MCP server and the sandbox.

Agents choose paths and commands, so a caller that writes to a terminal must escape these lines.
"""

from workbridge.protocol.results import ChangeEntry, DiffResult, FileDiff, UndoResult

OVERLAP_NOTE = "Other work ran at the same time, so some of these changes may be from that work."

_MAX_LISTED_PATHS = 20
_MAX_SUMMARY_LENGTH = 80
_REASONS = {
    "ignored_directory": "an ignored directory, which history does not record",
    "too_large": "over --history-max-file-mb",
    "unreadable": "unreadable",
    "disk_full": "the disk was full",
    "special_file": "a socket or a device",
    "protected": "protected from agents",
    "other_worktree": "belongs to another worktree",
    "parent_not_restored": "its directory was not restored",
    "directory_not_empty": "contains other files",
    "withheld": "hidden from agents",
    "size_limit": "too large for a patch",
}


def format_file_count(file_count: int) -> str:
    return f"{file_count} file{'' if file_count == 1 else 's'}"


def describe_entry_changes(entry: ChangeEntry) -> str:
    """Return text such as `2 files +3 -1, git, undone`."""
    counts = f"{format_file_count(entry.files)} +{entry.added} -{entry.removed}"
    parts = [counts] * bool(entry.files or not entry.git_changed) + ["git"] * entry.git_changed
    parts += [entry.status] * (entry.status != "finished")
    parts += ["overlapped"] * entry.overlapped + ["undone"] * entry.undone
    return ", ".join(parts)


def summarize_entry(entry: ChangeEntry) -> str:
    """Return the command, or the tool and its path, on one line."""
    has_own_verb = entry.operation in ("execute_command", "undo")
    return " ".join([*[entry.operation] * (not has_own_verb), *entry.summary.split()])


def format_entry(entry: ChangeEntry) -> str:
    summary = summarize_entry(entry)[:_MAX_SUMMARY_LENGTH]
    return f"{entry.operation_id}  {describe_entry_changes(entry)}  {summary}"


def format_file_stat(file: FileDiff) -> str:
    """Return text such as `M src/app.py +3 -1`."""
    if file.omitted and file.omitted != "size_limit":
        detail = f"({_REASONS[file.omitted]})"
    else:
        detail = "(binary)" if file.binary else f"+{file.added} -{file.removed}"
    return f"{file.status[0].upper()} {file.path} {detail}"


def list_diff_notes(diff: DiffResult, *, has_patch: bool) -> list[str]:
    """Return a line for each thing that the patch or the file list of `diff` does not show."""
    notes = [
        f"Not in the patch: {file.path} ({_REASONS[file.omitted]})"
        for file in diff.files
        if file.omitted and has_patch
    ]
    if diff.git_paths:
        notes.append(f"Git's own state changed: {_join_paths(diff.git_paths)}")
    return notes + [OVERLAP_NOTE] * diff.overlapped


def list_undo_lines(result: UndoResult) -> list[str]:
    """Return the report of an undo. It names every path that the result lists as not restored."""
    counts = [f"{format_file_count(result.restored_count)} restored"]
    counts += [f"{result.merged_count} merged with later changes"] * bool(result.merged_count)
    verb = "Would undo" if result.dry_run else "Undid"
    lines = [f"{verb} {result.operation_id}: {', '.join(counts)}"]
    for label, paths, total_count in (
        ("restored", result.restored, result.restored_count),
        ("merged", result.merged, result.merged_count),
    ):
        listed_paths = paths[:_MAX_LISTED_PATHS]
        lines += [f"  {label} {path}" for path in listed_paths]
        if total_count > len(listed_paths):
            lines.append(f"  {label} {total_count - len(listed_paths)} more")
    if result.git_paths:
        lines.append(f"Git's own state: {_join_paths(result.git_paths)}")
    lines += [
        f"Not restored: {item.path} ({_REASONS[item.reason]})" for item in result.not_restored
    ]
    if unlisted_count := result.not_restored_count - len(result.not_restored):
        lines.append(f"Not restored: {unlisted_count} more paths")
    return lines + [OVERLAP_NOTE] * result.overlapped + result.warnings


def _join_paths(paths: list[str], limit: int = 5) -> str:
    return ", ".join(paths[:limit]) + (" and more" if len(paths) > limit else "")

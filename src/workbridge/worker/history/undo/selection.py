"""Selects from the log the changes that an undo reverts."""

from collections.abc import Iterable

from workbridge.protocol.results import SkipReason
from workbridge.worker.history.checkout.git_files import parse_git_path
from workbridge.worker.history.checkout.other_worktrees import OtherWorktrees
from workbridge.worker.history.checkout.states import (
    ABSENT,
    Change,
    combine_changes,
    get_lane,
    is_within,
)
from workbridge.worker.history.store.entries import EXTERNAL_ENTRY_ID, ChangeLog, Entry


def _find_new_lanes(changes: Iterable[Change]) -> set[bytes]:
    """Return the lanes whose `.git` file the net effect of `changes` creates."""
    return {
        lane
        for path, before, _ in combine_changes(changes)
        if before == ABSENT and (lane := get_lane(path)) and path == lane + b"/.git"
    }


class ChangeSelector:
    """Its attributes are complete once the changes have been iterated."""

    def __init__(self, worktrees: OtherWorktrees, log: ChangeLog, entry: Entry) -> None:
        self.skipped: dict[bytes, SkipReason] = {}
        self.shared_paths: set[bytes] = set()
        """The paths that other worktrees can write."""
        self._worktrees = worktrees
        self._log = log
        self._entry = entry

    def read_changes(self) -> Iterable[Change]:
        """Yield the changes of the entry, except what may be another worktree's work."""
        for change in self._log.iterate_changes(self._entry):
            if self._is_ambiguous(self._entry.id, change.path):
                self.skipped[change.path] = "other_worktree"
            else:
                yield change

    def _is_ambiguous(self, entry_id: int, path: bytes) -> bool:
        """Whether `path` holds all worktrees' refs, and another one may have written it."""
        if not self._worktrees.is_ref_table(path):
            return False
        summary = self._log.get_entry(entry_id).change_summary
        return summary is None or summary.overlapped

    def read_changes_since(self) -> Iterable[Change]:
        """Return all changes since the entry, except what may be another worktree's work."""
        log = list(self._log.iterate_log_since(self._entry))
        parent = self._worktrees.parent_directory
        if not self._worktrees.count and not any(is_within(item.path, parent) for _, item in log):
            return (change for _, change in log)
        changes: dict[bytes, list[Change]] = {}
        new_lanes = _find_new_lanes(change for _, change in log)
        self.skipped |= dict.fromkeys(new_lanes, "other_worktree")
        for entry_id, change in log:
            git_path, lane = parse_git_path(change.path), get_lane(change.path)
            if lane in new_lanes:
                continue
            is_git_state = git_path and not git_path.is_object
            if lane or (is_git_state and self._worktrees.is_writer_of(change.path)):
                self.shared_paths.add(change.path)
            is_external = entry_id == EXTERNAL_ENTRY_ID
            if change.path not in self.shared_paths or not (
                is_external or self._is_ambiguous(entry_id, change.path)
            ):
                changes.setdefault(change.path, []).append(change)
            elif changes.pop(change.path, None) or not is_external:
                self.skipped[change.path] = "other_worktree"
        for path, path_changes in list(changes.items()):
            if path_changes[0].before == ABSENT and self._worktrees.is_owner_of(path):
                self.skipped[path] = "other_worktree"
                del changes[path]
        return (change for path_changes in changes.values() for change in path_changes)

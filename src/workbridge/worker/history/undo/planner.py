"""Decides what an undo writes, from the log and from the files on disk. It stores a copy of
everything that it plans to replace, and leaves the checkout as it is.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from workbridge.protocol.results import SkipReason
from workbridge.worker.history.checkout.git_files import (
    format_packed_refs,
    parse_git_path,
    parse_packed_refs,
)
from workbridge.worker.history.checkout.other_worktrees import OtherWorktrees
from workbridge.worker.history.checkout.states import (
    ABSENT,
    NO_COPY_REASONS,
    ROOT_PARENT,
    Change,
    Kind,
    State,
    format_path,
    is_within,
    iterate_ancestors,
    join_path,
    split_path,
)
from workbridge.worker.history.checkout.tree import Tree, get_stamp
from workbridge.worker.history.models import UndoConflictError, UndoPolicy
from workbridge.worker.history.store.contents import ContentWriter
from workbridge.worker.history.store.entries import ChangeLog, Entry, is_selected
from workbridge.worker.history.undo.merge import MergeConflictError, merge_contents, merge_values
from workbridge.worker.history.undo.permissions import is_permitted
from workbridge.worker.history.undo.selection import ChangeSelector

_DEFAULT_DIRECTORY = State(Kind.DIRECTORY, 0o755)
_OBJECT_CACHE = re.compile(rb"objects/(info/|pack/multi-pack-index)")


@dataclass(frozen=True)
class UndoPlan:
    steps: list[Change]
    """From the state on disk to the target state, sorted by path."""
    stamps: dict[bytes, bytes]
    """The `get_stamp` of each path when it was read."""
    merged: set[bytes]
    skipped: dict[bytes, SkipReason]


class UndoPlanner:
    def __init__(
        self,
        tree: Tree,
        worktrees: OtherWorktrees,
        writer: ContentWriter,
        log: ChangeLog,
        entry: Entry,
        *,
        since: bool,
        policy: UndoPolicy | None,
    ) -> None:
        self._tree = tree
        self._worktrees = worktrees
        self._writer = writer
        self._log = log
        self._entry = entry
        self._since = since
        self._policy = policy
        self._changes: dict[bytes, list[Change]] = {}
        self._stamps: dict[bytes, bytes] = {}
        self._current: dict[bytes, State] = {}
        self._targets: dict[bytes, State] = {}
        self._shared_paths: set[bytes] = set()
        self._merged: set[bytes] = set()
        self._skipped: dict[bytes, SkipReason] = {}
        self._conflicts: set[bytes] = set()

    def build_plan(self, paths: list[bytes] | None) -> UndoPlan:
        """Plan the undo of `paths`, or of everything. Raises `UndoConflictError`."""
        selector = ChangeSelector(self._worktrees, self._log, self._entry)
        for change in selector.read_changes_since() if self._since else selector.read_changes():
            if is_selected(change.path, paths):
                self._add_change(change)
        self._skipped, self._shared_paths = selector.skipped, selector.shared_paths
        for path in self._changes:
            self._plan_path(path)
        self._plan_packed_refs()
        self._plan_object_restoration()
        self._plan_object_removal()
        self._keep_renamed_directories()
        self._plan_directory_removals()
        self._plan_parent_directories()
        if self._conflicts:
            raise UndoConflictError(tuple(map(format_path, sorted(self._conflicts))))
        # If the undo is interrupted, these steps restore the modes that the tree has widened.
        for path in list(self._tree.original_modes):
            self._targets.setdefault(path, self._get_current(path))
        self._writer.flush()
        steps = [Change(path, self._current[path], state) for path, state in self._targets.items()]
        merged = self._merged & self._targets.keys()
        return UndoPlan(sorted(steps), self._stamps, merged, self._skipped)

    def _add_change(self, change: Change) -> None:
        """Join `change` to the previous one, unless another operation's change lies between."""
        changes = self._changes.setdefault(change.path, [])
        if changes and (self._since or changes[-1].after == change.before):
            change = change._replace(before=changes.pop().before)
        changes.append(change)

    def _get_current(self, path: bytes) -> State:
        if path not in self._current:
            status = self._tree.get_status(path)
            self._stamps[path] = get_stamp(status)
            self._current[path] = self._tree.capture_state(path, status, self._writer)
        return self._current[path]

    def _get_final(self, path: bytes) -> State:
        return self._targets.get(path) or self._get_current(path)

    def _read_content(self, state: State) -> bytes:
        self._writer.flush()
        return self._writer.store.read_bytes(state.digest) if state.kind == Kind.FILE else b""

    def _set_target(self, path: bytes, target: State) -> None:
        current = self._get_current(path)
        self._targets.pop(path, None)
        if target == current:
            return
        if reason := NO_COPY_REASONS.get(current.kind):
            self._skipped[path] = reason
        elif self._policy and not is_permitted(
            self._policy,
            self._log,
            Change(path, current, target),
            read_content=self._read_content,
            is_removing_repository=self._is_in_removed_repository(path),
        ):
            self._skipped[path] = "protected"
        else:
            self._targets[path] = target

    def _plan_path(self, path: bytes) -> None:
        git_path = parse_git_path(path)
        changes = self._changes[path]
        # Later commits may need the objects that the operation added.
        is_new_object = git_path and git_path.is_object and changes[0].before == ABSENT
        if git_path and is_new_object and not self._is_new_repository(git_path.directory):
            return
        try:
            state = self._get_current(path)
            for change in reversed(changes):
                if change.before != change.after:
                    state = self._revert_change(change, state)
            self._set_target(path, state)
        except PermissionError:
            self._skipped[path] = "unreadable"
        except MergeConflictError:
            if not git_path or not (git_path.is_auxiliary or git_path.is_object):
                self._conflicts.add(path)

    def _is_new_repository(self, git_directory: bytes) -> bool:
        """Whether the plan is to delete `git_directory` as a whole."""
        changes = self._changes.get(git_directory)
        return (
            changes is not None
            and not changes[0].before.is_directory
            and not self._worktrees.has_repository(git_directory)
        )

    def _revert_change(self, change: Change, current: State) -> State:
        path, before, after = change
        if reason := NO_COPY_REASONS.get(before.kind):
            if not (before.is_directory and current.is_directory and before.digest == after.digest):
                self._skipped[path] = reason
                return current
            before = State(Kind.DIRECTORY, before.mode)
        if current == before:
            return current
        if before.is_directory and current.is_directory and not self._since:
            # A directory that was recreated or changed later keeps its mode.
            return before if after.is_directory and current.mode == after.mode else current
        is_unchanged = (
            current == after
            or (current.is_directory and after.is_directory)
            or (after.kind == Kind.UNREADABLE_FILE and after.digest == self._stamps[path])
        )
        if self._since or is_unchanged or current.kind in NO_COPY_REASONS:
            return before
        if not before.kind == after.kind == current.kind == Kind.FILE:
            raise MergeConflictError
        mode = merge_values(before.mode, after.mode, current.mode)
        self._merged.add(path)
        try:
            states = (state._replace(mode=mode) for state in (before, after, current))
            return merge_values(*states)
        except MergeConflictError:
            data = merge_contents(
                path,
                self._read_content(before),
                self._read_content(after),
                self._read_content(current),
                self._writer.store.directory,
            )
        return self._tree.store_content(path, data, mode, self._writer)

    @cached_property
    def _later_git_changes(self) -> list[tuple[int, Change]]:
        log = self._log.iterate_log_since(self._entry)
        return [item for item in log if parse_git_path(item[1].path)]

    def _plan_packed_refs(self) -> None:
        """Revert loose refs by value where a later `git pack-refs` has moved them."""
        refs: dict[bytes, list[bytes]] = {}
        for path, changes in self._changes.items():
            git_path = parse_git_path(path)
            states = (changes[0].before, changes[-1].after, self._current.get(path, ABSENT))
            if (
                git_path
                and git_path.name.startswith(b"refs/")
                and not any(state.is_directory for state in states)
                and path not in self._skipped
                and path not in self._shared_paths
            ):
                refs.setdefault(git_path.directory, []).append(git_path.name)
        for directory, names in refs.items():
            packed_path = directory + b"/packed-refs"
            log = [item for item in self._later_git_changes if item[1].path == packed_path]
            own = [change for entry_id, change in log if entry_id == self._entry.id]
            if len(own) < len(log):
                before = log[0][1].before
                self._revert_refs(directory, names, before, own[-1].after if own else before)

    def _revert_refs(
        self, directory: bytes, names: list[bytes], packed_before: State, packed_after: State
    ) -> None:
        packed_path = directory + b"/packed-refs"
        packed_final = self._get_final(packed_path)
        *versions, final_refs = (
            parse_packed_refs(self._read_content(state))
            for state in (packed_before, packed_after, self._get_current(packed_path), packed_final)
        )
        ref_count = len(final_refs)
        for name in names:
            path = join_path(directory, name)
            changes = self._changes[path]
            states = (changes[0].before, changes[-1].after, self._get_current(path))
            values = [
                self._read_content(state).strip() or packed.get(name)
                for state, packed in zip(states, versions, strict=True)
            ]
            self._conflicts.discard(path)
            try:
                value = values[0] if self._since else merge_values(*values)
            except MergeConflictError:
                self._conflicts.add(path)
                continue
            if value is None:
                final_refs.pop(name, None)
            if value is None or (value == final_refs.get(name) and not states[0].is_file):
                self._set_target(path, ABSENT)
            else:
                mode = states[0].mode or packed_final.mode or 0o644
                state = self._tree.store_content(path, value + b"\n", mode, self._writer)
                self._set_target(path, state)
        if len(final_refs) < ref_count:
            data = format_packed_refs(final_refs)
            state = self._tree.store_content(packed_path, data, packed_final.mode, self._writer)
            self._set_target(packed_path, state)

    def _plan_object_restoration(self) -> None:
        """Restore the objects pruned since the entry, which restored refs and indexes may need."""
        directories = {
            git_path.directory
            for path, target in self._targets.items()
            if target.is_file and (git_path := parse_git_path(path)) and not git_path.is_object
        }
        for _, (path, before, after) in self._later_git_changes if directories else ():
            git_path = parse_git_path(path)
            if (
                git_path
                and git_path.directory in directories
                and git_path.is_object
                and not _OBJECT_CACHE.match(git_path.name)
                and (before.is_file and after == ABSENT)
                and self._get_final(path) == ABSENT
            ):
                if reason := NO_COPY_REASONS.get(before.kind):
                    self._skipped[path] = reason
                else:
                    self._set_target(path, before)

    def _plan_object_removal(self) -> None:
        """Delete with a repository the objects that undoing later operations has left in it."""
        if any(self._is_in_removed_repository(path) for path in self._targets):
            for _, (path, *_) in self._later_git_changes:
                git_path = parse_git_path(path)
                if git_path and git_path.is_object and self._is_in_removed_repository(path):
                    self._set_target(path, ABSENT)

    def _keep_renamed_directories(self) -> None:
        """Keep an ignored directory that was renamed, because it cannot be restored elsewhere."""
        identities = {
            changes[0].before.digest
            for changes in self._changes.values()
            if changes[0].before.kind == Kind.IGNORED_DIRECTORY
        }
        for directory, target in sorted(self._targets.items()) if identities else ():
            is_removed = self._current[directory].is_directory and not target.is_directory
            if is_removed and self._tree.get_identity(directory) in identities:
                self._skipped[directory] = "ignored_directory"
                for path in [path for path in self._targets if is_within(path, directory)]:
                    del self._targets[path]

    def _plan_directory_removals(self) -> None:
        """Keep each directory that has an entry which the plan does not delete."""
        for path, target in sorted(self._targets.items(), reverse=True):
            if target.is_directory or not self._current[path].is_directory:
                continue
            changes = self._changes.get(path)
            reason = NO_COPY_REASONS.get(changes[-1].after.kind) if changes else None
            children = (join_path(path, name) for name in self._tree.list_directory(path))
            remaining = [child for child in children if self._targets.get(child) != ABSENT]
            if not remaining:
                continue
            del self._targets[path]
            has_later_work = not reason and any(child not in self._skipped for child in remaining)
            if has_later_work and (target != ABSENT or self._is_in_removed_repository(path)):
                self._conflicts.add(path)
            else:
                self._skipped[path] = reason or "directory_not_empty"

    def _is_in_removed_repository(self, path: bytes) -> bool:
        git_path = parse_git_path(path)
        return git_path is not None and self._is_new_repository(git_path.directory)

    def _plan_parent_directories(self) -> None:
        """Create the missing parent directories of each path that the plan creates."""
        blockers: dict[bytes, bytes | None] = {ROOT_PARENT: None}
        for path, target in sorted(self._targets.items()):
            if target == ABSENT or self._current[path] != ABSENT:
                continue
            ancestors = iterate_ancestors(path)
            for directory in reversed([*takewhile(lambda item: item not in blockers, ancestors)]):
                blocker = blockers[split_path(directory)[0]]
                blockers[directory] = blocker or self._plan_directory(directory)
            if blocker := blockers[split_path(path)[0]]:
                del self._targets[path]
                if blocker in self._skipped:
                    self._skipped[path] = "parent_not_restored"
                else:
                    self._conflicts.add(blocker)

    def _plan_directory(self, path: bytes) -> bytes | None:
        """Make sure that `path` will be a directory. Return `path` if that is impossible."""
        git_path = parse_git_path(path)
        is_git_directory = git_path and not git_path.name  # It would be no valid repository.
        if self._get_final(path) == ABSENT and path not in self._skipped and not is_git_directory:
            current = self._get_current(path)
            self._set_target(path, current if current.is_directory else _DEFAULT_DIRECTORY)
        return None if self._get_final(path).is_directory else path

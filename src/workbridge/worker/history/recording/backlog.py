"""Keeps the attribution of changes in memory while scans cannot write to the store."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from workbridge.worker.history.checkout.states import CONTENT_KINDS, Change, Kind, State


class Interval[T](NamedTuple):
    """The time between two scans."""

    sequence: int
    writer: T | None
    """The operation that its changes belong to. None if they are external."""


@dataclass(slots=True)
class _PathBacklog[T]:
    manifest_state: State
    states: list[tuple[Interval[T], State]] = field(default_factory=list)
    """The state at the end of each interval that changed the path, oldest first."""


class Backlog[T]:
    """The changes that read-only scans have seen and that the log lacks."""

    def __init__(self) -> None:
        self.has_missed_scan = False
        """Even a read-only scan failed, so the changes of the current interval are external."""
        self.paths: dict[bytes, _PathBacklog[T]] = {}

    @property
    def is_empty(self) -> bool:
        return not self.paths and not self.has_missed_scan

    def add_interval(self, interval: Interval[T], changes: Iterable[Change]) -> bool:
        """Add `changes`, each from the manifest's state. Return whether `interval` made any."""
        has_changes = False
        for path, before, after in changes:
            backlog = self._get_path_backlog(path, before)
            if after != (backlog.states[-1][1] if backlog.states else before):
                backlog.states.append((interval, after))
                self.paths[path], has_changes = backlog, True
        self.has_missed_scan = False
        return has_changes

    def split_changes(
        self, current: Interval[T], changes: list[Change]
    ) -> list[tuple[Interval[T], list[Change]]]:
        """Divide `changes` among the intervals that made them, oldest first.

        A content that existed only between two of them has no copy, so no undo passes through it.
        """
        if not self.paths:
            return [(current, changes)]
        steps: dict[Interval[T], list[Change]] = {}
        for path, before, after in changes:
            previous, stored_digests = before, (before.digest, after.digest)
            for interval, seen in (*self._get_path_backlog(path, before).states, (current, after)):
                is_unstored = seen.kind in CONTENT_KINDS and seen.digest not in stored_digests
                state = seen._replace(kind=Kind.UNSTORED_FILE) if is_unstored else seen
                if state != previous:
                    steps.setdefault(interval, []).append(Change(path, previous, state))
                    previous = state
        return sorted(steps.items(), key=lambda item: item[0].sequence)

    def _get_path_backlog(self, path: bytes, manifest_state: State) -> _PathBacklog[T]:
        """A scan may have logged `path`, and so changed `manifest_state`, before it failed."""
        backlog = self.paths.get(path)
        is_current = backlog and backlog.manifest_state == manifest_state
        return backlog if backlog and is_current else _PathBacklog(manifest_state)

"""The layout of a conversation worktree on disk, and its crash-safe creation and deletion.

    DIRECTORY/checkout/     the clone, which is all that its sandbox sees
    DIRECTORY/scrap         the deletion marker: exists while the clone is created or deleted
    DIRECTORY/record.json   exists once the clone is ready; its mtime is the last use (steady time)

Only a directory with the deletion marker is ever deleted, and one synced rename turns the marker
into the record. So a crash leaves either a complete worktree or one that no operation has used.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from workbridge import clock
from workbridge.protocol.claims import IsolationKey
from workbridge.worker.sandbox.storage import remove_tree
from workbridge.worker.workdir import Workdir


class _WorktreeRecord(msgspec.Struct):
    """Enough to inspect the worktree in a sandbox, even if its workspace is no longer served."""

    key: IsolationKey
    home: str
    hidden: list[bytes]


@dataclass(frozen=True)
class WorktreeDirectory:
    path: Path

    @property
    def checkout(self) -> Path:
        return self.path / "checkout"

    @property
    def record_file(self) -> Path:
        return self.path / "record.json"

    @property
    def deletion_marker(self) -> Path:
        return self.path / "scrap"

    def is_ready(self) -> bool:
        return self.record_file.exists() and self.checkout.exists()

    def get_idle_seconds(self) -> float:
        """Return the time since the last use, or 0 if the worktree is not ready."""
        try:
            return clock.get_time() - self.record_file.stat().st_mtime
        except FileNotFoundError:
            return 0

    def mark_used(self) -> None:
        with suppress(OSError):  # This must not fail the operation.
            os.utime(self.record_file, (clock.get_time(),) * 2)

    def load_workdir(self) -> Workdir:
        record = msgspec.json.decode(self.record_file.read_bytes(), type=_WorktreeRecord)
        hidden = tuple(Path(os.fsdecode(path)) for path in record.hidden)
        return Workdir(record.key, self.checkout, record.home, hidden=hidden)

    def create_empty_checkout(self, workdir: Workdir) -> None:
        """Delete any incomplete clone, then create the deletion marker and an empty checkout."""
        self.delete_if_marked()
        self.path.mkdir(mode=0o700, exist_ok=True)
        if self.checkout.exists():
            raise FileExistsError(f"{self.checkout} exists without its record; move it elsewhere")
        self.record_file.unlink(missing_ok=True)
        record = _WorktreeRecord(workdir.key, workdir.home, list(map(os.fsencode, workdir.hidden)))
        with self.deletion_marker.open("wb") as file:
            file.write(msgspec.json.encode(record))
            file.flush()
            os.fsync(file.fileno())
        self.checkout.mkdir()

    def mark_ready(self) -> None:
        self._rename_durably(self.deletion_marker, self.record_file)
        self.mark_used()

    def mark_for_deletion(self) -> None:
        self._rename_durably(self.record_file, self.deletion_marker)

    def delete_if_marked(self) -> None:
        if not self.deletion_marker.exists():
            return
        remove_tree(self.checkout)
        if self.checkout.exists():  # The marker stays, so that the deletion is retried.
            raise OSError(f"some files in {self.checkout} cannot be deleted")
        self.deletion_marker.unlink()
        self.path.rmdir()

    def _rename_durably(self, source: Path, target: Path) -> None:
        source.rename(target)
        directory_fd = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(directory_fd)
        finally:
            os.close(directory_fd)

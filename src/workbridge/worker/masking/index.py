"""Remembers which files of a checkout are the owner's secrets, and which an operation created.

A file stays a secret for as long as it exists. So a command gains nothing by editing `.gitignore`
or by adding the file to git's index, even if the worker restarts afterwards.
"""

import logging
import os
import time
from math import inf
from pathlib import Path
from typing import Literal

import msgspec

from workbridge import logs
from workbridge.worker.masking.rules import build_mask, has_secret_name, select_secrets
from workbridge.worker.masking.scanner import CandidateScanner
from workbridge.worker.path_policy import PathPolicy

_MAX_SAVE_NANOSECONDS = 500_000_000

type Author = Literal["owner", "operation"]
type _Stamp = tuple[int, int]
"""A file's inode number and modification time."""


class _IndexRecord(msgspec.Struct):
    """Paths are absolute."""

    secrets: dict[bytes, int] = {}
    """The inode number of each secret."""
    created: dict[bytes, _Stamp] = {}
    """The files with secret names that operations wrote, as they left them."""
    deleted_secrets: set[bytes] = set()


class SecretIndex:
    """Not thread-safe. `update` blocks."""

    def __init__(self, root: Path, policy: PathPolicy, record_file: Path) -> None:
        self.masks: dict[Path, bytes] = {}
        """The text that replaces each secret and each `--deny-read` match."""
        self.deleted_secrets: set[Path] = set()
        self.scanner = CandidateScanner(root, policy)
        self._root = root
        self._policy = policy
        self._record_file = record_file
        self._record: _IndexRecord | None = None
        self._examined: dict[Path, _Stamp] = {}
        self._deletion_times: dict[bytes, int] = {}
        self._hard_links: set[Path] = set()
        self._linked_inodes: set[tuple[int, int]] = set()

    def update(self, author: Author) -> None:
        """Scan, and attribute every change since the last call to `author`. Raises `OSError`."""
        old_record = self._record or self._load_record()
        self.scanner.scan()
        candidates = self.scanner.candidates
        stamps = {path: (status.st_ino, status.st_mtime_ns) for path, status in candidates.items()}
        # A command can hide a secret from scans: with `chmod 0` on its directory, for example.
        for key, inode in old_record.secrets.items():
            if (path := Path(os.fsdecode(key))) not in stamps and _may_exist(path):
                stamps[path] = inode, 0
        if stamps == self._examined and self._record and not self._has_new_links(old_record):
            return
        record = self._classify(old_record, stamps, author)
        secrets = {Path(os.fsdecode(path)) for path in record.secrets}
        denied_paths = {path for path in candidates if self._policy.is_denied(str(path))}
        aliases = self._find_aliases(secrets)
        self.masks = {path: build_mask(path) for path in secrets | denied_paths | aliases}
        self.deleted_secrets = {Path(os.fsdecode(path)) for path in record.deleted_secrets}
        self._record, self._examined = record, stamps
        if record != old_record:
            self._save_record(record)

    def _classify(
        self, old_record: _IndexRecord, stamps: dict[Path, _Stamp], author: Author
    ) -> _IndexRecord:
        record = _IndexRecord()
        secret_inodes = set(old_record.secrets.values())
        owner_paths = []
        for path, stamp in stamps.items():
            key = os.fsencode(path)
            is_changed = stamp != self._examined.get(path)
            if not has_secret_name(path.name):
                continue
            # An editor may save a file by deleting it and creating another.
            is_saved_again = stamp[1] < self._deletion_times.get(key, -inf) + _MAX_SAVE_NANOSECONDS
            if (
                key in old_record.secrets
                or is_saved_again
                or (is_changed and stamp[0] in secret_inodes)
            ):
                record.secrets[key] = stamp[0]
            elif old_record.created.get(key) == stamp or (is_changed and author == "operation"):
                record.created[key] = stamp
            else:
                owner_paths.append(path)
        # Asking git takes a process, so an operation's changes alone never do.
        if author == "owner":
            created_paths = {path for path in owner_paths if bytes(path) in old_record.created}
            for path in select_secrets(owner_paths, created_paths):
                record.secrets[bytes(path)] = stamps[path][0]
        for key in old_record.secrets.keys() - record.secrets.keys():
            self._deletion_times[key] = time.time_ns()
        record.deleted_secrets = {*old_record.deleted_secrets, *old_record.secrets}
        record.deleted_secrets -= record.secrets.keys()
        return record

    def _get_linked_inodes(self, secrets: set[Path]) -> set[tuple[int, int]]:
        statuses = filter(None, map(self.scanner.candidates.get, secrets))
        return {(status.st_ino, status.st_nlink) for status in statuses if status.st_nlink > 1}

    def _has_new_links(self, record: _IndexRecord) -> bool:
        secrets = {Path(os.fsdecode(path)) for path in record.secrets}
        return self._get_linked_inodes(secrets) != self._linked_inodes

    def _find_aliases(self, secrets: set[Path]) -> set[Path]:
        """Return the hard links of `secrets`, and the targets of those that are symlinks."""
        linked_inodes = self._get_linked_inodes(secrets)
        if linked_inodes != self._linked_inodes:
            inodes = {inode for inode, _ in linked_inodes}
            self._hard_links = set(self.scanner.find_hard_links(inodes) if inodes else ())
            self._linked_inodes = linked_inodes
        links = filter(os.path.islink, secrets)
        targets = (Path(os.path.realpath(link)) for link in links)
        return self._hard_links | {
            path for path in targets if self._root in path.parents and os.path.isfile(path)
        }

    def _load_record(self) -> _IndexRecord:
        try:
            return msgspec.msgpack.decode(self._record_file.read_bytes(), type=_IndexRecord)
        except FileNotFoundError, msgspec.DecodeError:
            return _IndexRecord()

    def _save_record(self, record: _IndexRecord) -> None:
        temporary_file = self._record_file.with_suffix(".new")
        try:
            temporary_file.write_bytes(msgspec.msgpack.encode(record))
            temporary_file.replace(self._record_file)
        except OSError as error:  # A full disk must not stop the command that frees it.
            logs.log_event("masks_not_saved", logging.WARNING, cause=error)


def _may_exist(path: Path) -> bool:
    try:
        path.lstat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    return True

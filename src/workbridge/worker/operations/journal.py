"""The append-only journal of the operations that have started and are not yet acknowledged.

The file is JSON lines: a header, then a start record, a `Finished` report and a `ResultsAck` for
each operation. It lets a restarted worker report which operations may have had effects. On a
full disk the file is compacted in place, and then ends with spaces that later records overwrite.

Writes are not synced, so a power cut may lose some. The header therefore holds a random
incarnation, which changes on any sign that a line may be missing: a reboot, a damaged line, or a
file that is a copy. The gateway concludes that an operation never started only if it is absent
from the same incarnation to which the gateway sent its `Start`.
"""

import errno
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct, field

from workbridge import disk
from workbridge.limits.disk_reserve import try_allocate
from workbridge.protocol.claims import Claim
from workbridge.protocol.fields import MIB
from workbridge.protocol.link.frames import Finished, ResultsAck
from workbridge.state import SetupError, release_reserve_if_full

FORMAT = 1
# The file is compacted once it has grown by this much, or has doubled if that is more.
COMPACTION_THRESHOLD_BYTES = 2 * MIB
# At least this much is allocated past the end of the file, so a command cannot take it.
HEADROOM_BYTES = MIB // 2


class JournalHeader(Struct):
    format: int
    incarnation: str = ""
    file_identity: str = field(default="", name="file")
    """The boot id and the inode for which `incarnation` is valid."""


class StartRecord(Struct, tag="Begun"):
    id: str
    claim: Claim


@dataclass(slots=True)
class JournalEntry:
    claim: Claim
    report: Finished | None = None


_encode_lines = msgspec.json.Encoder().encode_lines
_record_decoder = msgspec.json.Decoder(StartRecord | Finished | ResultsAck)


def read_journal(path: Path) -> tuple[JournalHeader | None, dict[str, JournalEntry]]:
    """Return the header, or None if any line is damaged, and the entries by operation id."""
    try:
        header_line, *lines = path.read_bytes().split(b"\n")
        header = msgspec.json.decode(header_line, type=JournalHeader)
    except FileNotFoundError, ValueError, RecursionError:
        return None, {}
    disk.check_format_version(path, header.format, FORMAT)
    is_intact = bool(lines) and not lines.pop().strip(b" ")  # The last line must be complete.
    entries: dict[str, JournalEntry] = {}
    for line in lines:
        try:
            record = _record_decoder.decode(line)
        except ValueError, RecursionError:
            is_intact = False
            continue
        match record:
            case StartRecord():
                entries[record.id] = JournalEntry(record.claim)
            case Finished() if record.id in entries:
                entries[record.id].report = record
            case ResultsAck():
                for operation_id in record.ids:
                    entries.pop(operation_id, None)
    return header if is_intact else None, entries


class Journal:
    """The open journal at `path`. A method whose write fails raises `OSError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_partial_line = False
        self._allocated_size = 0
        try:
            header, self.entries = read_journal(path)
            if header and header.file_identity == _get_file_identity(path.stat()):
                self.incarnation = header.incarnation
                self._size = len(path.read_bytes().rstrip(b" "))
                self._fd = os.open(path, os.O_WRONLY)
                self._compaction_size = COMPACTION_THRESHOLD_BYTES
            else:
                self.incarnation = secrets.token_hex(16)
                self._replace_file(0)
        except OSError as error:
            raise SetupError(f"Cannot open {path}: {error}") from None

    def append_start(self, operation_id: str, claim: Claim) -> None:
        record = StartRecord(operation_id, claim)
        try:
            self._append_record(record)
        except OSError:
            try:
                self._compact_in_place()
                self._append_record(record)
            except OSError:
                release_reserve_if_full()
                self._append_record(record)
        self.entries[operation_id] = JournalEntry(claim)

    def append_report(self, report: Finished) -> None:
        """Append `report`, unless its operation has no entry or has this report already."""
        if (entry := self.entries.get(report.id)) and entry.report is not report:
            entry.report = report
            self._append_record(report)

    def remove_entries(self, operation_ids: list[str]) -> None:
        """Remove `operation_ids` from `entries`, even if the write then fails."""
        for operation_id in operation_ids:
            self.entries.pop(operation_id, None)
        self._append_record(ResultsAck(operation_ids))
        if self._size > (self._compaction_size if self.entries else COMPACTION_THRESHOLD_BYTES):
            previous_fd = self._fd
            try:
                self._replace_file(2 * HEADROOM_BYTES)
            except OSError:
                self._compact_in_place()
            else:
                os.close(previous_fd)

    def close(self) -> None:
        os.close(self._fd)

    def _append_record(self, record: StartRecord | Finished | ResultsAck) -> None:
        if self._has_partial_line:
            # Truncating would release the allocated blocks.
            _write_all(self._fd, b" " * (os.fstat(self._fd).st_size - self._size), self._size)
            self._has_partial_line = False
        line = _encode_lines((record,))
        if (required_size := self._size + len(line) + HEADROOM_BYTES) > self._allocated_size:
            if try_allocate(self._fd, required_size + HEADROOM_BYTES):
                self._allocated_size = required_size + HEADROOM_BYTES
            elif isinstance(record, Finished):  # The start records of later calls need the space.
                raise _build_disk_full_error()
        try:
            _write_all(self._fd, line, self._size)
        except OSError:
            self._has_partial_line = True  # The next record must not be appended to it.
            raise
        self._size += len(line)

    def _encode_content(self, fd: int, with_reports: bool) -> bytes:
        header = JournalHeader(FORMAT, self.incarnation, _get_file_identity(os.fstat(fd)))
        start_records = [
            StartRecord(operation_id, entry.claim) for operation_id, entry in self.entries.items()
        ]
        reports = [entry.report for entry in self.entries.values() if with_reports and entry.report]
        return _encode_lines([header, *start_records, *reports])

    def _compact_in_place(self) -> None:
        """Rewrite the file in the blocks that it has. Reports are omitted if they are large."""
        file_size = os.fstat(self._fd).st_size
        content = self._encode_content(self._fd, with_reports=True)
        if len(content) > file_size // 2:
            content = self._encode_content(self._fd, with_reports=False)
        if len(content) > file_size:
            raise _build_disk_full_error()
        # Until the last byte is rewritten the file is damaged, so a crash changes the incarnation.
        _write_all(self._fd, b"!", file_size - 1)
        self._has_partial_line = False
        try:
            _write_all(self._fd, content.ljust(file_size), 0)
        except OSError:
            self._size = file_size  # Later records must not hide the damage.
            raise
        self._size = len(content)
        self._compaction_size = self._size + max(COMPACTION_THRESHOLD_BYTES, self._size)

    def _replace_file(self, headroom_bytes: int) -> None:
        """Atomically replace the file with one that holds only the header and `entries`.

        It fails unless `headroom_bytes` more can be allocated.
        """
        temporary_path = self._path.with_suffix(".draft")
        fd = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            content = self._encode_content(fd, with_reports=True)
            if not try_allocate(fd, len(content) + headroom_bytes):
                raise _build_disk_full_error()
            _write_all(fd, content, 0)
            temporary_path.replace(self._path)
        except OSError:
            os.close(fd)
            with suppress(OSError):
                temporary_path.unlink()
            raise
        self._fd, self._size, self._allocated_size = fd, len(content), 0
        self._has_partial_line = False
        self._compaction_size = self._size + max(COMPACTION_THRESHOLD_BYTES, self._size)


def _get_file_identity(status: os.stat_result) -> str:
    return f"{disk.get_boot_id()}.{status.st_ino}"


def _build_disk_full_error() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _write_all(fd: int, data: bytes, offset: int) -> None:
    while data:
        byte_count = os.pwrite(fd, data, offset)
        data, offset = data[byte_count:], offset + byte_count

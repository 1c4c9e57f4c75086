"""The worker's journal keeps every record, or changes its incarnation if it may have lost one."""

import errno
import os
import random
import resource
import shutil
from contextlib import closing, suppress

import pytest

from workbridge.protocol.claims import Claim, IsolationKey, Pool
from workbridge.protocol.link.frames import ErrorInfo, Finished
from workbridge.protocol.output import STDOUT, OutputChunk
from workbridge.state import SetupError
from workbridge.worker.operations import journal as journal_module
from workbridge.worker.operations.journal import Journal, JournalEntry

CLAIM = Claim(IsolationKey("repo"), Pool.COMMAND)
FIRST_ID, SECOND_ID, THIRD_ID = (f"op_{number:029x}" for number in range(3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.jsonl"


def build_report(operation_id, size=10):
    chunks = [OutputChunk(0, STDOUT, b"\xff\n" * size)]
    return Finished(operation_id, error=ErrorInfo("NOT_FOUND", "é\n\u2028"), chunks=chunks)


def reopen_journal(path):
    with closing(Journal(path)) as journal:
        return journal.incarnation, journal.entries


def test_reopening_restores_entries_and_incarnation_from_a_bounded_file(path, monkeypatch):
    monkeypatch.setattr(journal_module, "COMPACTION_THRESHOLD_BYTES", 5000)
    rng, expected, journal = random.Random(1), {}, Journal(path)
    incarnation, inodes = journal.incarnation, set()
    journal.append_start(FIRST_ID, CLAIM)  # This entry survives every compaction.
    for number in range(10, 400):
        journal.append_start(operation_id := f"op_{number:029x}", CLAIM)
        expected[operation_id] = JournalEntry(CLAIM)
        if rng.random() < 0.7:
            journal.append_report(build_report(operation_id))
            expected[operation_id].report = build_report(operation_id)
        if len(expected) > 4:
            journal.remove_entries(removed_ids := rng.sample(sorted(expected), 3))
            for removed_id in removed_ids:
                del expected[removed_id]
        if rng.random() < 0.1:
            journal.close()
            journal = Journal(path)
            assert (journal.incarnation, journal.entries) == (
                incarnation,
                expected | {FIRST_ID: JournalEntry(CLAIM)},
            )
        assert path.stat().st_size < 10_000
        inodes.add(path.stat().st_ino)
    assert len(inodes) > 1
    journal.remove_entries([FIRST_ID, *expected])
    journal.close()
    assert reopen_journal(path) == (incarnation, {})


def test_truncated_line_keeps_earlier_entries_and_changes_the_incarnation(path):
    with closing(Journal(path)) as journal:
        journal.append_start(FIRST_ID, CLAIM)
        intact_size = path.stat().st_size
        journal.append_report(build_report(FIRST_ID))
    content = path.read_bytes()
    for size in range(intact_size + 1, len(content)):
        path.write_bytes(content[:size])
        incarnation, entries = reopen_journal(path)
        assert incarnation != journal.incarnation
        assert entries == {FIRST_ID: JournalEntry(CLAIM)}


def test_zeroed_range_loses_only_its_own_lines(path):
    with closing(Journal(path)) as journal:
        for operation_id in FIRST_ID, SECOND_ID, THIRD_ID:
            journal.append_start(operation_id, CLAIM)
    path.write_bytes(path.read_bytes().replace(SECOND_ID.encode(), bytes(len(SECOND_ID))))
    incarnation, entries = reopen_journal(path)
    assert (incarnation != journal.incarnation, list(entries)) == (True, [FIRST_ID, THIRD_ID])


def test_copy_or_reboot_changes_the_incarnation(path, monkeypatch):
    with closing(Journal(path)) as journal:
        journal.append_start(FIRST_ID, CLAIM)
    copy_state = reopen_journal(shutil.copy(path, path.with_name("copy")))
    monkeypatch.setattr(journal_module.disk, "get_boot_id", lambda: "another")
    for incarnation, entries in copy_state, reopen_journal(path):
        assert (incarnation != journal.incarnation, entries) == (
            True,
            {FIRST_ID: JournalEntry(CLAIM)},
        )


def test_partial_write_does_not_corrupt_the_next_record(path):
    journal = Journal(path)
    journal.append_start(FIRST_ID, CLAIM)
    if not (child_pid := os.fork()):  # The limit must not apply to pytest's own files.
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 500,) * 2)
            with pytest.raises(OSError, match="too large"):
                journal.append_report(build_report(FIRST_ID, 1000))
            journal.append_start(SECOND_ID, CLAIM)
        finally:
            os._exit(0)
    os.waitpid(child_pid, 0)
    journal.close()
    assert reopen_journal(path) == (
        journal.incarnation,
        {FIRST_ID: JournalEntry(CLAIM), SECOND_ID: JournalEntry(CLAIM)},
    )


def test_journal_of_a_newer_format_is_refused_and_unchanged(path):
    path.write_bytes(content := b'{"format":99}\nanything')
    with pytest.raises(SetupError, match="newer Workbridge"):
        Journal(path)
    assert path.read_bytes() == content


@pytest.fixture
def full_disk(monkeypatch):
    """No file can grow past 2,000 bytes, and nothing can be allocated in advance."""
    pwrite = os.pwrite

    def write_within_limit(fd, data, offset):
        if offset >= 2000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(fd, data[: 2000 - offset], offset)

    monkeypatch.setattr(os, "pwrite", write_within_limit)
    monkeypatch.setattr(journal_module, "try_allocate", lambda _, size: size < 2000)


def test_a_full_disk_never_rejects_a_start(path, full_disk):
    journal = Journal(path)
    incarnation = journal.incarnation
    journal.append_start(FIRST_ID, CLAIM)
    for number in range(10, 200):
        journal.append_start(operation_id := f"op_{number:029x}", CLAIM)
        if number % 7 == 0:
            journal.close()
            journal = Journal(path)
        assert (journal.incarnation, list(journal.entries)) == (
            incarnation,
            [FIRST_ID, operation_id],
        )
        with suppress(OSError):
            journal.remove_entries([operation_id])
    journal.close()


@pytest.mark.parametrize("written_bytes", [0, 50, 200, 300, 1000, 1999])
def test_a_crash_during_compaction_in_place_changes_the_incarnation(
    path, full_disk, monkeypatch, written_bytes
):
    journal, write_all = Journal(path), journal_module._write_all

    def crash_during_rewrite(fd, data, offset):
        write_all(fd, data if offset else data[:written_bytes], offset)
        if not offset:
            raise SystemExit

    def append_until_full():
        for number in range(100):
            journal.append_start(operation_id := f"op_{number:029x}", CLAIM)
            with suppress(OSError):
                journal.remove_entries([operation_id])

    with monkeypatch.context() as patch, closing(journal):
        patch.setattr(journal_module, "_write_all", crash_during_rewrite)
        with pytest.raises(SystemExit):
            append_until_full()
    assert reopen_journal(path)[0] != journal.incarnation

"""An undo keeps the changes that others made while history could not record."""

import errno
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from tests.harness.waiting import wait_until
from tests.worker.history.support import RecordedCheckout, get_reasons, run_in_namespace
from workbridge.worker.history.checkout.tree import Tree
from workbridge.worker.history.models import EntryNotFoundError, UndoConflictError
from workbridge.worker.history.recording import attribution, scanner


@contextmanager
def fill_disk(checkout):
    checkout.run_external("head -c 9000000 /dev/zero > ../state/filler || :")
    yield
    checkout.run_external("rm ../state/filler")


def check_edits_before_an_operation(checkout):
    with fill_disk(checkout):
        checkout.run_external("echo owner | tee a b new deleted; chmod 600 c; rm d")
        operation_id = checkout.begin()
    checkout.run_external("echo agent | tee b c e; rm deleted")
    summary = checkout.finish(operation_id)
    assert summary.paths == ("b", "c", "deleted", "e")
    assert summary.warnings == ("not restorable (disk full): 'b', 'deleted'",)
    result = checkout.undo()
    assert (result.restored, result.overlapped) == (("c", "e"), False)
    assert get_reasons(result) == {"b": "disk_full", "deleted": "disk_full"}
    assert checkout.run_external("stat -c %a c; grep . *").split() == [
        *("600", "a:owner", "b:agent", "c:old", "e:old", "new:owner")
    ]


def check_edits_after_an_operation(checkout):
    with fill_disk(checkout):
        checkout.run("echo agent | tee a b; rm c")
        assert checkout.summary.warnings == ("not recorded: disk full",)
    checkout.run_external("echo owner > b; rm d")
    with pytest.raises(UndoConflictError) as conflict:
        checkout.undo()
    assert conflict.value.paths == ("b",)
    assert checkout.undo(paths=["a", "c", "d"]).restored == ("a", "c")
    assert checkout.run_external("grep . *").split() == ["a:old", "b:owner", "c:old", "e:old"]


def check_edits_between_operations(checkout):
    with fill_disk(checkout):
        first_id = checkout.run("echo first > e")
        checkout.run_external("echo owner > c")
        second_id = checkout.run("echo second | tee a d")
    with patch.object(scanner, "_BATCH_ROWS", 1):
        assert checkout.undo(second_id, since=True).restored == ("a", "d")
    assert checkout.undo(first_id).restored == ("e",)
    assert checkout.run_external("cat *").split() == ["old", "old", "owner", "old", "old"]


def check_restart(checkout):
    with fill_disk(checkout):
        checkout.run_external("echo owner > a")
        checkout.begin()
    checkout.restart()
    with pytest.raises(EntryNotFoundError):
        checkout.undo()


def check_unreadable_checkout(checkout):
    checkout.run_external("echo owner > a")
    with patch.object(Tree, "get_status", side_effect=OSError(errno.EIO, "I/O error")):
        operation_id = checkout.begin()
    checkout.run_external("echo agent > b")
    assert checkout.finish(operation_id).warnings == ("not recorded: [Errno 5] I/O error",)
    with pytest.raises(EntryNotFoundError):
        checkout.undo(operation_id)
    checkout.run("echo agent > c")
    assert checkout.undo().restored == ("c",)


def check_all_cases(directory):
    for check in (
        check_edits_before_an_operation,
        check_edits_after_an_operation,
        check_edits_between_operations,
        check_restart,
        check_unreadable_checkout,
    ):
        checkout = RecordedCheckout(directory, "echo old | tee a b c d e", min_free_bytes=2**20)
        checkout.history.prepare_checkout(checkout.key)
        check(checkout)
        checkout.close()
        checkout.run_external("rm -r ./* ../state/*")


def test_undo_reverts_only_the_changes_of_its_operation(tmp_path):
    run_in_namespace(check_all_cases, tmp_path, "--size", "4194304", "--tmpfs", tmp_path / "state")


def test_an_interrupted_operation_excludes_changes_made_long_after_the_worker(create_checkout):
    checkout = create_checkout("mkdir src; echo old | tee a b src/c src/d")
    checkout.begin()
    checkout.run_external("echo agent > a; rm b")
    marker_path = checkout.state_directory / "history/active/1"
    marker_time = max(read_mtime(marker_path), read_mtime(checkout.root))
    wait_until(lambda: checkout.history.run_maintenance() or read_mtime(marker_path) > marker_time)
    checkout.close()
    (clock_path := checkout.state_directory / "clock").touch()
    wait_until(lambda: clock_path.touch() or read_mtime(clock_path) > read_mtime(marker_path))
    checkout.run_external("echo owner > src/c; rm src/d")
    with patch.object(attribution, "MAX_MARKER_AGE_NANOSECONDS", 0):
        checkout.open()
        result = checkout.undo()
    assert result.restored == ("a", "b")
    assert result.changes.warnings == (attribution.LATE_CHANGES_WARNING,)
    assert checkout.run_external("cat a b src/*").split() == ["old", "old", "owner"]


def read_mtime(path):
    return path.stat().st_mtime_ns

import sqlite3
import threading
import time
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from workbridge import clock
from workbridge.worker.history.engine import History
from workbridge.worker.history.models import EntryExpiredError, StorageError
from workbridge.worker.history.store import contents
from workbridge.worker.history.store.database import insert_rows

WRITE_RANDOM = "head -c 1100000 /dev/urandom > a"


def get_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def test_state_is_private_and_the_checkout_is_untouched(create_checkout):
    checkout = create_checkout(f"{WRITE_RANDOM}; cp a b")
    listing = checkout.run_external("stat -c '%n %z' . *")
    checkout.history.prepare_checkout("main")
    assert checkout.run_external("stat -c '%n %z' . *") == listing
    paths = [checkout.state_directory, *checkout.state_directory.rglob("*")]
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths} == {
        (True, 0o700),
        (False, 0o600),
    }
    assert get_size(checkout.state_directory) < 1_500_000


def test_changes_while_no_worker_runs_are_external(create_checkout):
    checkout = create_checkout("echo 1 | tee a b")
    checkout.run("echo 2 > a")
    checkout.close()
    checkout.run_external("echo owner > b")
    checkout.open()
    assert checkout.undo().restored == ("a",)
    assert checkout.read_text("b") == "owner\n"


def test_retention_by_size_expires_the_oldest_operations(create_checkout):
    checkout = create_checkout(WRITE_RANDOM, max_total_bytes=2_500_000)
    operation_ids = [checkout.run(WRITE_RANDOM) for _ in range(6)]
    checkout.history.run_maintenance()
    assert [entry.operation_id for entry in checkout.list_changes()] == operation_ids[:3:-1]
    assert get_size(checkout.state_directory) < 1_100_000 + 2_500_000
    with pytest.raises(EntryExpiredError):
        checkout.undo(operation_ids[3])
    assert checkout.undo(operation_ids[4], since=True).restored == ("a",)


def test_latest_operation_outlives_the_size_limit(create_checkout):
    checkout = create_checkout(WRITE_RANDOM, max_total_bytes=1000)
    checkout.run("rm a")
    checkout.history.run_maintenance()
    assert checkout.undo().restored == ("a",)


def test_retention_by_age_keeps_the_present_state(create_checkout, monkeypatch):
    checkout = create_checkout("echo 1 > a", max_age_seconds=1000)
    old = checkout.run("echo 2 > a")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 1100)
    checkout.history.run_maintenance()
    checkout.diff(old)  # A step of the wall clock expires nothing.
    monkeypatch.setattr(clock, "get_time", lambda: now + 1100)
    checkout.history.run_maintenance()
    with pytest.raises(EntryExpiredError):
        checkout.diff(old)
    checkout.run("rm a")
    checkout.history.run_maintenance()
    checkout.undo()
    assert checkout.read_text("a") == "2\n"


def test_removed_checkout_frees_its_contents(create_checkout):
    checkout = create_checkout(f"{WRITE_RANDOM}; head -c 900000 /dev/urandom > b")
    checkout.run("rm a")
    checkout.history.remove_checkout("main")
    checkout.history.run_maintenance()
    assert get_size(checkout.state_directory) < 100_000
    checkout.history.add_checkout(checkout.checkout)
    assert checkout.list_changes() == []


def test_corrupt_content_is_not_restored(create_checkout):
    checkout = create_checkout(WRITE_RANDOM)
    checkout.run("echo 1 > a")
    checkout.run_external(
        "printf corrupt | dd conv=notrunc seek=9 of=$(echo ../state/*/contents/*)"
    )
    with pytest.raises(StorageError, match="corrupt"):
        checkout.undo()
    assert checkout.run_external("ls -A; cat a") == "a\n1\n"


def test_newer_format_is_refused(tmp_path):
    History(tmp_path).close()
    path = tmp_path / "history/history.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    content = path.read_bytes()
    with pytest.raises(StorageError, match="newer Workbridge"):
        History(tmp_path)
    assert path.read_bytes() == content


def test_stored_sample_of_format_1_can_be_undone(create_checkout, tmp_path):
    """The sample recorded `echo new > a; rm link; rm -r d` as the operation `sample`."""
    (tmp_path / "state/history").mkdir(parents=True)
    with closing(sqlite3.connect(tmp_path / "state/history/history.db")) as connection:
        connection.executescript(Path(__file__).with_name("format_1.sql").read_text())
        connection.execute(
            "UPDATE checkouts SET root = ?", [bytes(tmp_path.resolve() / "checkout")]
        )
        connection.commit()
    checkout = create_checkout("echo new > a; chmod 644 a")
    [entry] = checkout.list_changes()
    assert (entry.operation_id, entry.principal, entry.changes.files) == ("sample", "alice", 3)
    assert "-old\n+new\n" in checkout.diff("sample").patch
    checkout.undo("sample")
    assert checkout.run_external("cat a d/b; readlink link; stat -c %a d/b") == "old\nb\na\n755\n"


@pytest.mark.parametrize("fault", [None, "no thread", "failed batch"])
def test_a_snapshot_of_several_batches_has_every_content(create_checkout, monkeypatch, fault):
    checkout = create_checkout("seq 1200 | split -l 1 -a 3")
    expected_tree = checkout.read_tree()

    def fail_to_start(_thread):
        raise RuntimeError("can't start new thread")

    def fail_in_batch_thread(*arguments):
        if threading.current_thread() is not threading.main_thread():
            raise sqlite3.OperationalError("disk I/O error")
        insert_rows(*arguments)

    with monkeypatch.context() as patch:
        if fault == "no thread":
            patch.setattr(threading.Thread, "start", fail_to_start)
        elif fault:
            patch.setattr(contents, "insert_rows", fail_in_batch_thread)
        with pytest.raises(StorageError) if fault == "failed batch" else nullcontext():
            checkout.history.prepare_checkout("main")
    checkout.run("rm x*")
    checkout.undo()
    assert checkout.read_tree() == expected_tree

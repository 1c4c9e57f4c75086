"""SIGKILL before each step that writes to the database, the store or the checkout."""

import itertools
import os
import shutil
import signal
import sys
import traceback
from contextlib import closing

import pytest

from tests.worker.history.support import (
    CREATE_REPOSITORY,
    RecordedCheckout,
    read_tree,
    run_in_namespace,
    run_shell,
)
from workbridge.worker.history.recording import scanner
from workbridge.worker.history.store import contents

SETUP = f"""{CREATE_REPOSITORY}
    mkdir data read_only; echo data > data/file; echo data/ >> .gitignore; seq 2000 > large
    echo 1 > read_only/file; chmod 555 read_only
"""
COMMAND = """
    rm -r src .gitignore large .git/HEAD .git/refs/heads; echo file > src; seq 3000 > new
    rm b.txt; mkdir b.txt; ln -s ../src b.txt/link; echo 2 > read_only/file
"""
FILE_EVENTS = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.symlink"}


def kill_at_step(checkout, step_number):
    steps = itertools.count()

    def count_step(is_write):
        if is_write and next(steps) == step_number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(lambda event, _: count_step(event in FILE_EVENTS))
    checkout.history._store.database._connection.set_trace_callback(
        lambda statement: count_step(statement.startswith(("COMMIT", "UPDATE", "INSERT INTO ent")))
    )


def iterate_crashes(directory, action):
    """Yield a restarted checkout and the original tree, for each step at which `action` can die."""
    scanner._BATCH_ROWS, contents.CHUNK_BYTES = 6, 4096
    template = directory / "template"
    template.mkdir()
    run_shell(template, SETUP)
    for step_number in itertools.count():
        run_directory = directory / str(step_number)
        shutil.copytree(template, run_directory / "checkout")
        if (process_id := os.fork()) == 0:
            try:
                action(RecordedCheckout(run_directory), step_number)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        print("killed at step", step_number)
        with closing(RecordedCheckout(run_directory)) as checkout:
            checkout.history.prepare_checkout("main")
            checkout.history.run_maintenance()
            yield checkout, read_tree(template)
        if exit_code == 0:
            assert step_number > 5
            return


def check_first_snapshot(directory):
    def take_snapshot(checkout, step_number):
        kill_at_step(checkout, step_number)
        checkout.history.prepare_checkout("main")

    for checkout, original in iterate_crashes(directory, take_snapshot):
        checkout.run("rm -r src large .git/refs")
        checkout.undo()
        assert checkout.read_tree() == original


def check_recording(directory):
    def record_command(checkout, step_number):
        operation_id = checkout.begin(principal="alice")
        checkout.run_external(COMMAND)
        kill_at_step(checkout, step_number)
        checkout.finish(operation_id)

    statuses = set()
    for checkout, original in iterate_crashes(directory, record_command):
        [entry] = checkout.list_changes()
        assert entry.principal == "alice"
        statuses.add(entry.status)
        checkout.undo()
        assert checkout.read_tree() == original
    assert statuses == {"interrupted", "finished"}


def check_undo(directory):
    def undo_command(checkout, step_number):
        checkout.run(COMMAND)
        kill_at_step(checkout, step_number)
        checkout.undo()

    changed_tree = None
    for checkout, original in iterate_crashes(directory, undo_command):
        entries = checkout.list_changes()
        if len(entries) == 1:  # Killed before the plan was journaled.
            changed_tree = changed_tree or checkout.read_tree()
            assert checkout.read_tree() == changed_tree
        else:
            assert checkout.read_tree() == original
            checkout.undo(entries[0].operation_id)
            assert checkout.read_tree() == changed_tree


def check_edit_after_interrupted_undo(directory):
    checkout = RecordedCheckout(directory, "echo 1 | tee a b")
    checkout.run("echo 2 | tee a b")
    checkout.close()
    if (process_id := os.fork()) == 0:
        checkout.open()
        sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), 9))
        checkout.undo()
    os.waitpid(process_id, 0)
    checkout.run_external("echo owner > b")
    checkout.open()
    checkout.history.prepare_checkout("main")
    assert checkout.run_external("ls -A; cat a b") == "a\nb\n1\nowner\n"
    assert checkout.list_changes()[0].status == "interrupted"


@pytest.mark.parametrize(
    "check", [check_first_snapshot, check_recording, check_undo, check_edit_after_interrupted_undo]
)
def test_recovery_after_sigkill(check, tmp_path):
    run_in_namespace(check, tmp_path)

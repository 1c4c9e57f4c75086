import mmap
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.worker.history.support import (
    CREATE_REPOSITORY,
    OWNER,
    RecordedCheckout,
    get_reasons,
    run_in_namespace,
    run_shell,
)
from workbridge.worker.history.checkout import tree
from workbridge.worker.history.models import Checkout, StorageError

ADMINISTRATOR = ("--uid", "0", "--gid", "0", "--cap-add", "ALL")
with_and_without_inotify = pytest.mark.parametrize("max_watches", [None, 3])


def test_fast_path_applies_only_while_nothing_changes(create_checkout):
    checkout = create_checkout(CREATE_REPOSITORY + "mkdir node_modules")
    history, arguments = checkout.history, ("main", "id", "owner", "command", "true")
    assert not history.try_begin(*arguments)
    history.prepare_checkout("main")
    assert history.try_begin(*arguments)
    checkout.run_external("cat b.txt; git log; echo 1 > node_modules/a")
    checkout.run_external(": > .git/index.lock; rm .git/index.lock")
    assert not history.try_finish("main", "id").has_changes
    assert history.try_begin(*arguments)
    checkout.run_external("echo 1 > a")
    assert history.try_finish("main", "id") is None
    assert history.finish("main", "id").paths == ("a",)
    assert history.try_begin(*arguments)
    checkout.run_external("echo text > .git/description.lock; mv .git/description{.lock,}")
    assert history.try_finish("main", "id") is None
    assert history.finish("main", "id").git_changed
    checkout.run_external("echo external > b.txt")
    assert not history.try_begin(*arguments)
    assert not history.try_begin(*arguments)  # The first call has read the events.
    checkout.run("true")
    assert not checkout.summary.has_changes


def test_only_changed_paths_are_examined(create_checkout, monkeypatch):
    checkout = create_checkout("mkdir d e; touch d/{1..100} e/{1..100}")
    checkout.history.prepare_checkout("main")
    paths, get_status = [], tree.Tree.get_status
    monkeypatch.setattr(
        tree.Tree, "get_status", lambda self, path: paths.append(path) or get_status(self, path)
    )
    checkout.run("echo 1 > d/1; rm e/2")
    assert sorted(paths) == [b"d/1", b"e/2"]


@with_and_without_inotify
@pytest.mark.parametrize(
    "command",
    [
        "echo 2 > existing_link",
        "ln d/a link; echo 2 > link; rm link",
        "ln d/a ignored/link; echo 2 > ignored/link",
        "ln d/a ../link; echo 2 > ../link",
        "touch -r d/a ../time; echo 2 > d/a; touch -r ../time d/a",
        "mv d ../moved; echo 2 > ../moved/a; mv ../moved d",
        "mv ../checkout ../old; cp -a ../old ../checkout; echo 2 > ../checkout/d/a",
    ],
)
def test_indirect_write_is_recorded(create_checkout, command, max_watches):
    setup = "echo ignored > .gitignore; mkdir d ignored; echo 1 > d/a"
    if "existing_link" in command:
        setup += "; ln d/a existing_link"
    checkout = create_checkout(setup, max_watches=max_watches)
    checkout.run(command)
    assert "d/a" in checkout.summary.paths
    assert (checkout.history.get_status("main").full_scan_reason is None) == (max_watches is None)
    checkout.undo()
    assert checkout.read_text("d/a") == "1\n"


def test_mmap_write_that_leaves_the_timestamps_unchanged_is_recorded(create_checkout):
    checkout = create_checkout("echo 111 > a")
    with open(checkout.root / "a", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0:1] = b"2"  # Only the first write to a page updates the timestamps.
        operation_id = checkout.begin()
        memory[1:2] = b"3"
    assert checkout.finish(operation_id).paths == ("a",)
    checkout.undo()
    assert checkout.read_text("a") == "211\n"


def test_write_within_the_timestamp_granularity_is_recorded(create_checkout, monkeypatch):
    checkout = create_checkout("echo 1 > a", max_watches=0)
    monkeypatch.setattr(tree.time, "time_ns", lambda: 0)
    monkeypatch.setattr(
        "workbridge.worker.history.recording.scanner.get_signature", lambda status: b"same"
    )
    checkout.run("echo 2 > a")
    assert checkout.summary.paths == ("a",)


def test_inotify_queue_overflow(create_checkout):
    checkout = create_checkout("mkdir d; touch a b; echo 1 > d/c")
    operation_id = checkout.begin()
    for index in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
        os.utime(checkout.root / "ab"[index % 2])
    checkout.run_external("echo 2 > d/c; mkdir e; echo > e/f")
    assert checkout.finish(operation_id).paths == ("d/c", "e/f")
    checkout.run("echo 3 > e/f")
    assert checkout.summary.paths == ("e/f",)


def check_full_scans(checkout, reason):
    checkout.run("echo 2 > 19")
    assert checkout.summary.paths == ("19",)
    assert reason in checkout.history.get_status("main").full_scan_reason
    assert not checkout.history.try_begin("main", "id", "owner", "command", "")


def check_kernel_watch_limit(directory):
    Path("/proc/sys/user/max_inotify_watches").write_text("5")  # Of this user namespace only.
    check_full_scans(RecordedCheckout(directory, "touch {1..20}"), "too few inotify watches")


def check_unknown_filesystem(directory):
    checkout = RecordedCheckout(directory, "touch {1..20}; mkdir m; mount -t ramfs none m")
    check_full_scans(checkout, "does not report changes")


@pytest.mark.parametrize("check", [check_kernel_watch_limit, check_unknown_filesystem])
def test_fallback_to_full_scans(check, tmp_path):
    run_in_namespace(check, tmp_path, *ADMINISTRATOR)


def check_permissions(directory):
    setup = "mkdir d locked read_only; echo 1 | tee a d/b locked/c read_only/e"
    checkout = RecordedCheckout(directory, setup)
    before = checkout.read_tree()
    checkout.run("echo 2 | tee a read_only/e; chmod 000 a d; chmod 555 read_only .")
    assert checkout.summary.warnings == (
        "not restorable (unreadable or nested too deeply): 'd'",
        "not restorable (unreadable or nested too deeply): 'a'",
    ), checkout.summary
    assert checkout.undo().not_restored == ()
    assert checkout.read_tree() == before

    # Files that become visible were not created by the operation that made them so.
    checkout.run_external("mkdir hidden; echo precious > hidden/file; chmod 000 hidden")
    checkout.run("chmod 755 hidden")
    checkout.undo()
    output = checkout.run_external("stat -c %a hidden; chmod 700 hidden; cat hidden/file")
    assert output == "0\nprecious\n", output

    checkout.run("mkdir new; echo 1 > new/file; chmod 000 new")
    assert get_reasons(checkout.undo()) == {"new": "unreadable"}
    assert checkout.run_external("stat -c %a new; chmod 700 new") == "0\n"


def test_unreadable_and_read_only_paths(tmp_path):
    run_in_namespace(check_permissions, tmp_path)


def test_a_file_that_a_full_disk_left_without_a_copy_gets_one_when_space_returns(tmp_path):
    checkout = RecordedCheckout(tmp_path, "echo 1 > a")
    checkout.history._store.min_free_bytes = 2**62
    checkout.run("echo 2 > a")
    assert checkout.summary.warnings == ("not restorable (disk full): 'a'",)
    checkout.history._store.min_free_bytes = 0
    checkout.run("echo 3 > a")
    assert get_reasons(checkout.undo()) == {}
    assert checkout.read_text("a") == "2\n"
    checkout.close()


def check_full_state_disk(directory):
    checkout = RecordedCheckout(directory, "echo 1 > a", min_free_bytes=2**20)
    checkout.run("head -c 5000000 /dev/urandom > large; echo 2 > a")
    assert checkout.summary.warnings == ("not restorable (disk full): 'large'",), checkout.summary
    assert get_reasons(checkout.undo()) == {"large": "disk_full"}
    assert checkout.run_external("cat a; rm large") == "1\n"

    operation_id = checkout.begin()
    checkout.run_external("rm a; head -c 5000000 /dev/zero > ../state/filler || :")
    assert checkout.finish(operation_id).warnings == ("not recorded: disk full",), checkout.summary
    with pytest.raises(StorageError, match="disk full"):
        checkout.undo()
    checkout.run("true")
    assert checkout.summary.warnings == ("not recorded: disk full",)
    (directory / "state/filler").unlink()
    assert checkout.undo().restored == ("a",)


def check_full_checkout_disk(directory):
    checkout = RecordedCheckout(directory, "echo 1 > a; head -c 3000000 /dev/zero > z")
    operation_id = checkout.run("echo 2 > a; echo > new; rm z")
    checkout.run_external("head -c 2000000 /dev/zero > filler")
    expected = checkout.read_tree()
    with pytest.raises(StorageError, match="disk full"):
        checkout.undo(operation_id)
    assert checkout.read_tree() == expected
    checkout.run_external("rm filler")
    assert checkout.undo().restored == ("a", "new", "z")


@pytest.mark.parametrize(
    ("check", "name"), [(check_full_state_disk, "state"), (check_full_checkout_disk, "checkout")]
)
def test_full_disk(check, name, tmp_path):
    run_in_namespace(check, tmp_path, "--size", str(4 * 2**20), "--tmpfs", tmp_path / name)


def test_deep_nesting(create_checkout):
    checkout = create_checkout()
    depth, recursion_limit = 250, sys.getrecursionlimit()
    sys.setrecursionlimit(depth)
    try:
        checkout.run(f"mkdir -p {'d/' * depth}; echo 1 > {'d/' * depth}file")
        assert checkout.undo().restored == ("d/" * depth + "file",)
    finally:
        sys.setrecursionlimit(recursion_limit)
    assert checkout.read_tree() == {}
    checkout.run(f"for i in $(seq 20); do mkdir {'e' * 250}; cd {'e' * 250}; done; echo 1 > file")
    assert "nested too deeply" in checkout.summary.warnings[0]
    assert "unreadable" in get_reasons(checkout.undo()).values()
    checkout.run_external("rm -r e*")


def test_root_that_became_a_symlink_is_not_followed(create_checkout, tmp_path):
    checkout = create_checkout("echo 1 > a; mkdir ../outside; echo secret > ../outside/a")
    operation_id = checkout.run("echo 2 > a")
    checkout.run("cd ..; mv checkout moved; ln -s outside checkout")
    assert checkout.summary.warnings[0].startswith("not recorded: ")
    with pytest.raises(StorageError, match="symlink"):
        checkout.undo(operation_id, since=True)
    assert (tmp_path / "outside/a").read_text() == "secret\n"


def test_ignored_directories_agree_with_git(create_checkout):
    rng = random.Random(0)
    patterns = [
        *("a", "a/", "/b", "a/b", "*", "*/", "**/c", "a/**", "a/**/c", "**/a/b/", "[ab]", "?"),
        *("[!a]", "[[:upper:]]*", "X y  ", "X\\ y", "\\#", "#", "b/*", "c\r", "/*/c", "**"),
        "*a" * 30 + "b",
    ]
    checkout = create_checkout("git init -q; mkdir .git/info")
    names = ["a", "b", "c", "X y", "#"]
    leaves = [Path(one, two, three) for one in names for two in names[:3] for three in names[1:3]]
    for leaf in [*leaves, Path("a" * 200)]:
        (checkout.root / leaf).mkdir(parents=True)
    for index in range(25):
        for path in (".gitignore", "a/.gitignore", ".git/info/exclude"):
            lines = [rng.choice(["", "", "!"]) + line for line in rng.sample(patterns, 2)]
            (checkout.root / path).write_text("\n".join(lines))
        operation_id = checkout.begin()
        for leaf in leaves:
            (checkout.root / leaf / "file").write_text(str(index))
        stdin = "\0".join(map(str, leaves)).encode()
        ignored = checkout.run_external("git check-ignore -z --stdin || :", stdin=stdin).split("\0")
        expected = sorted(f"{leaf}/file" for leaf in leaves if str(leaf) not in ignored)
        assert list(checkout.finish(operation_id).paths) == expected


def test_directory_that_is_no_longer_ignored_is_recorded_beside_a_job(create_checkout):
    checkout = create_checkout("echo d > .gitignore; mkdir d; echo 1 > d/a")
    job = checkout.begin()
    checkout.run("rm .gitignore")
    checkout.run("echo 2 > d/a")
    assert checkout.summary.paths == ("d/a",)
    assert not checkout.finish(job).has_changes


def test_checkouts_are_recorded_concurrently_beside_maintenance(tmp_path):
    with closing(RecordedCheckout(tmp_path, idle_seconds=0)) as checkout:
        history = checkout.history

        def change_and_undo(key):
            root = checkout.root.parent / key
            root.mkdir()
            history.add_checkout(Checkout(key, root))
            for index in range(10):
                history.begin(key, f"op{index}", "owner", "command", "")
                run_shell(root, f"echo {index} > a")
                assert history.finish(key, f"op{index}").paths == ("a",)
                history.remove_checkout("unknown")
                history.run_maintenance()
            history.undo(key, OWNER, "op1", undo_operation_id="undo", since=True)
            content = (root / "a").read_text()
            history.remove_checkout(key)
            return content

        with ThreadPoolExecutor() as executor:
            assert list(executor.map(change_and_undo, "wxyz")) == ["0\n"] * 4

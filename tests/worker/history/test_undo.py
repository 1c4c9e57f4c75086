import os
from types import SimpleNamespace

import pytest

from tests.worker.history.support import get_reasons
from workbridge.worker.history.models import (
    CheckoutBusyError,
    EntryNotFoundError,
    ForbiddenError,
    Requester,
    UndoConflictError,
)
from workbridge.worker.history.undo import restore

ALICE, BOB = Requester("alice"), Requester("bob")


def test_later_changes_to_other_lines_and_the_mode_are_merged(create_checkout):
    checkout = create_checkout("seq 20 > a; echo b > b")
    operation_id = checkout.run("sed -i 2s/.*/agent/ a; rm b")
    checkout.run_external("sed -i 19s/.*/owner/ a; chmod 700 a")
    result = checkout.undo(operation_id)
    assert (result.merged, result.restored) == (("a",), ("b",))
    assert checkout.read_text("a") == checkout.run_external("seq 18; echo owner; echo 20")
    assert (checkout.root / "a").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("command", "later_command", "path"),
    [
        ("sed -i 2s/.*/agent/ a", "sed -i 2s/.*/owner/ a", "a"),
        ("echo new > new", "echo more >> new", "new"),
        ("rm a", "echo other > a", "a"),
        ("echo more >> a", "rm a", "a"),
        ("printf '\\0' >> a", "sed -i 1d a", "a"),
        ("rm d/f", "rmdir d; echo file > d", "d"),
        ("rm a; mkdir a", "echo later > a/later", "a"),
    ],
)
def test_conflict_names_the_path_and_changes_nothing(create_checkout, command, later_command, path):
    checkout = create_checkout("seq 20 > a; echo b > b; mkdir d; echo f > d/f")
    operation_id = checkout.run(f"rm b; {command}")
    checkout.run_external(later_command)
    tree = checkout.read_tree()
    with pytest.raises(UndoConflictError) as error:
        checkout.undo(operation_id)
    assert error.value.paths == (path,)
    assert checkout.read_tree() == tree


def test_created_directory_is_kept_for_a_later_file(create_checkout):
    checkout = create_checkout()
    checkout.run("mkdir -p d/e; echo agent > d/e/agent")
    checkout.run_external("echo owner > d/owner")
    assert get_reasons(checkout.undo()) == {"d": "directory_not_empty"}
    assert checkout.read_tree().keys() == {"d", "d/owner"}


def test_repeated_undo_walks_back_and_an_undo_can_be_undone(create_checkout):
    checkout = create_checkout("echo 0 > a; echo cache/ > .gitignore")
    first, second = checkout.run("echo 1 > a"), checkout.run("echo 2 > a")
    checkout.run("cat a; touch a; mkdir cache")
    assert checkout.undo().operation_id == second
    assert checkout.undo().operation_id == first
    undo_id = checkout.undo_id
    with pytest.raises(EntryNotFoundError):
        checkout.undo()
    checkout.undo(undo_id)
    assert checkout.read_text("a") == "1\n"
    entries = [(entry.kind, entry.undone) for entry in checkout.list_changes()]
    assert entries == [
        ("undo", False),
        ("undo", True),
        ("undo", False),
        ("command", True),
        ("command", False),
    ]
    assert checkout.undo().operation_id == first


def test_dry_run_and_paths(create_checkout):
    checkout = create_checkout("mkdir d dd; echo 1 | tee d/a d/b dd/c")
    checkout.run("rm -r d dd")
    assert checkout.undo(dry_run=True).restored == ("d/a", "d/b", "dd/c")
    assert checkout.read_tree() == {}
    assert checkout.undo(paths=["./d/a"]).restored == ("d/a",)
    assert checkout.undo(paths=["d/"]).restored == ("d/b",)
    assert checkout.undo().restored == ("dd/c",)
    for path in ("../x", "/etc/passwd", "d/../.."):
        with pytest.raises(ValueError, match="inside the checkout"):
            checkout.undo(paths=[path])


def test_policy_protects_paths(create_checkout):
    checkout = create_checkout("echo 1 | tee a protected deleted")
    checkout.run("echo 2 | tee a protected; rm deleted")
    policy = SimpleNamespace(can_write=lambda path: path != "protected", is_control=lambda _: False)
    result = checkout.undo(policy=policy)
    assert (result.restored, get_reasons(result)) == (("a", "deleted"), {"protected": "protected"})
    assert checkout.read_text("protected") == "2\n"


def test_principals_see_and_undo_only_their_own_operations(create_checkout):
    checkout = create_checkout()
    by_alice, by_bob = checkout.run("echo > a", "alice"), checkout.run("echo > b", "bob")
    assert [entry.operation_id for entry in checkout.list_changes(ALICE)] == [by_alice]
    assert [entry.operation_id for entry in checkout.list_changes()] == [by_bob, by_alice]
    for method in (checkout.diff, checkout.undo):
        with pytest.raises(EntryNotFoundError):
            method(by_bob, ALICE)
        with pytest.raises(ForbiddenError):
            method(by_alice, ALICE, since=True)
    assert checkout.undo(by_bob, BOB, since=True, dry_run=True).restored == ("b",)
    assert checkout.undo(None, ALICE).restored == ("a",)
    assert checkout.undo(by_alice, since=True).restored == ("b",)


def test_job_beside_commands(create_checkout):
    checkout = create_checkout("seq 20 > shared")
    earlier = checkout.run("echo > earlier")
    job = checkout.begin("job")
    checkout.run_external("echo > by_job; sed -i 1s/.*/job/ shared")
    checkout.run("echo > by_command; sed -i 10s/.*/command/ shared")
    assert (checkout.summary.paths, checkout.summary.overlapped) == (("by_command", "shared"), True)
    assert [entry.status for entry in checkout.list_changes()][1] == "running"
    for operation_id, since in ((job, False), (earlier, True)):
        with pytest.raises(CheckoutBusyError):
            checkout.undo(operation_id, since=since)
    checkout.run_external("sed -i 20s/.*/job/ shared")
    assert checkout.finish(job).overlapped
    checkout.undo(job)
    assert checkout.read_tree().keys() == {"earlier", "by_command", "shared"}
    assert checkout.read_text("shared") == checkout.run_external("seq 9; echo command; seq 11 20")


def test_undo_from_inside_a_running_command(create_checkout):
    checkout = create_checkout("echo 1 > a")
    first = checkout.run("rm a")
    parent = checkout.begin()
    checkout.run_external("echo > before")
    assert checkout.undo(parent_operation_id=parent).operation_id == first
    assert checkout.undo(first, since=True, dry_run=True, parent_operation_id=parent).restored == (
        "before",
    )
    checkout.run_external("echo > after")
    summary = checkout.finish(parent)
    assert (summary.paths, summary.overlapped) == (("after", "before"), False)
    assert checkout.read_text("a") == "1\n"


def test_write_during_an_undo_rolls_it_back(create_checkout, monkeypatch):
    checkout = create_checkout("mkdir d; echo 1 | tee a d/b z")
    checkout.run("rm -r d; echo 2 | tee a new z")
    expected = checkout.read_tree() | {"z": (oct(os.stat(checkout.root / "z").st_mode), b"job\n")}
    apply_steps = restore.Restorer.apply_steps

    def write_then_apply(*arguments):
        monkeypatch.undo()
        checkout.run_external("echo job > z")
        apply_steps(*arguments)

    monkeypatch.setattr(restore.Restorer, "apply_steps", write_then_apply)
    with pytest.raises(UndoConflictError, match="changes to z"):
        checkout.undo()
    assert checkout.read_tree() == expected
    assert [entry.kind for entry in checkout.list_changes()] == ["command"]


def test_files_over_the_size_limit_are_listed_and_left_alone(create_checkout):
    checkout = create_checkout("seq 999 | tee deleted shrunk; echo 1 > grown", max_file_bytes=1000)
    checkout.run("mkdir d; truncate -s 1T d/huge; seq 999 > grown; echo > shrunk; rm deleted")
    assert checkout.summary.files == 4
    assert checkout.summary.warnings == (
        "not restorable (over the size limit for history): 'd/huge', 'deleted', 'grown', 'shrunk'",
    )
    assert {file.omitted for file in checkout.diff().files} == {"too_large"}
    result = checkout.undo()
    assert result.restored == ()
    assert get_reasons(result) == {
        "d": "directory_not_empty",
        **dict.fromkeys(("d/huge", "deleted", "grown", "shrunk"), "too_large"),
    }
    assert (checkout.root / "d/huge").stat().st_size == 2**40
    assert checkout.read_text("grown").endswith("999\n")


def test_ignored_directory_is_never_deleted(create_checkout):
    checkout = create_checkout("echo out/ > .gitignore; echo file > out")
    operation_id = checkout.run("rm out; mkdir -p out d/out; echo 1 | tee out/a d/out/a d/b")
    for since in (False, True):
        assert get_reasons(checkout.undo(operation_id, since=since)) == {
            "d": "directory_not_empty",
            "d/out": "ignored_directory",
            "out": "ignored_directory",
        }
        assert checkout.run_external("find d out -type f") == "d/out/a\nout/a\n"


def test_renamed_ignored_directory_is_kept(create_checkout):
    setup = "mkdir -p old/{data,cache}; echo 1 | tee old/a old/data/b"
    checkout = create_checkout(f"{setup}; printf '/old/data\\ncache' > .gitignore")
    checkout.run("mv old new; rmdir new/cache; mkdir reused_inode")
    assert get_reasons(checkout.undo())["new/data"] == "ignored_directory"
    assert checkout.run_external("ls; find new old -type f") == "new\nold\nnew/data/b\nold/a\n"


def test_files_that_were_ignored_under_other_rules_are_kept(create_checkout):
    checkout = create_checkout("echo data/ > .gitignore; mkdir data; echo precious > data/a")
    operation_id = checkout.run("rm .gitignore")
    checkout.run("echo changed > data/a; echo new > data/b")
    assert checkout.summary.paths == ("data/a", "data/b")
    checkout.undo(operation_id, since=True)
    assert checkout.run_external("cat .gitignore data/*") == "data/\nprecious\n"


def test_command_cannot_hide_its_work_with_ignore_rules(create_checkout):
    checkout = create_checkout("mkdir src; echo 1 > src/a")
    before = checkout.read_tree()
    checkout.run("printf 'src/\\nnew/\\n' > .gitignore; echo 2 > src/a; mkdir new; echo > new/b")
    assert checkout.summary.paths == (".gitignore", "new/b", "src/a")
    after = checkout.read_tree()
    checkout.undo()
    assert checkout.read_tree() == before
    checkout.undo(checkout.undo_id)
    assert checkout.read_tree() == after
    checkout.run("echo 3 > src/a")
    assert not checkout.summary.has_changes


def test_symlinks_are_never_followed(create_checkout, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "f").write_text("secret\n")
    checkout = create_checkout("mkdir d e; echo 1 | tee d/f e/f g")
    before = checkout.read_tree()
    first = checkout.run("echo 2 > e/f")
    checkout.run(f"rm -r d e g; ln -s {outside} d; ln -s {outside} e; ln -s {outside}/f g")
    assert "secret" not in checkout.diff().patch
    with pytest.raises(UndoConflictError):
        checkout.undo(first)
    checkout.undo(first, since=True)
    assert checkout.read_tree() == before
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("f", "secret\n")]


def test_hard_link_to_a_file_outside_is_not_written_through(create_checkout, tmp_path):
    checkout = create_checkout("echo 1 > a")
    checkout.run("echo 2 > a; chmod 600 a; ln a ../outside")
    checkout.undo()
    assert checkout.run_external("cat a ../outside; stat -c %a ../outside") == "1\n2\n600\n"


def test_fifos_and_sockets(create_checkout):
    checkout = create_checkout("mkfifo old; echo 1 > a")
    before = checkout.read_tree()
    bind = "import socket; socket.socket(socket.AF_UNIX).bind('socket')"
    checkout.run(f'rm old a; mkfifo a .gitignore; $PYTHON -IS -c "{bind}"')
    assert get_reasons(checkout.undo()) == {"socket": "special_file"}
    (checkout.root / "socket").unlink()
    assert checkout.read_tree() == before

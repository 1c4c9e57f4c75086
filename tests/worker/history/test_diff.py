import json
import random
import shutil

import pytest

from tests.worker.history.support import CREATE_REPOSITORY, read_tree, run_shell
from workbridge.protocol.results import FileDiff


def assert_patch_applies(checkout, original, patch):
    """Apply `patch` to the copy `original`, then apply it in reverse."""
    before = read_tree(original, include_git=False)
    run_shell(original, "git apply", stdin=patch.encode())
    assert read_tree(original, include_git=False) == checkout.read_tree(include_git=False)
    run_shell(original, "git apply --reverse", stdin=patch.encode())
    assert read_tree(original, include_git=False).keys() == before.keys()


@pytest.mark.parametrize("repository", ["", "git init -q --object-format=sha256"])
def test_git_applies_the_patch(create_checkout, tmp_path, repository):
    checkout = create_checkout(
        rf"""{repository}
        seq 50 | tee text deleted executable to_link to_directory 'with space' > no_newline
        printf 'a\0b' | tee binary deleted_binary; printf 'caf\xe9\n' > latin1
        printf 'a\r\nb\rc\r\n' > crlf; ln -s text link; ln -s text to_file; touch deleted_empty
        mkdir directory; echo 1 > directory/file
        """
    )
    original = shutil.copytree(checkout.root, tmp_path / "original", symlinks=True)
    checkout.run(
        r"""
        sed -i '1d; 5s/.*/five/; 30a new' text 'with space'; printf x >> no_newline
        rm deleted deleted_binary deleted_empty to_link to_file to_directory; chmod +x executable
        ln -s text to_link; echo file > to_file; ln -sfn crlf link; touch empty
        mkdir to_directory; echo 1 > to_directory/file; rm -r directory; echo 1 > directory
        head -c 300 /dev/urandom | tee -a binary > new_binary; printf '\xe8\n' >> latin1
        sed -i s/c/d/ crlf; ln -s $'\xff' odd_link
        for name in $'new\nline' $'tab\t' 'quote"\040' $'\xff' ü ' b/ ' -; do
            mkdir -p "./$(dirname -- "$name")"; echo 1 > "./$name"
        done
        """
    )
    diff = checkout.diff()
    assert diff.next_cursor is None
    json.dumps([file.path for file in diff.files], ensure_ascii=False).encode()
    assert_patch_applies(checkout, original, diff.patch)


def test_random_edits_apply_and_are_counted_as_git_counts_them(create_checkout, tmp_path):
    rng = random.Random(0)
    checkout = create_checkout()
    contents = {
        str(name): [f"{rng.randrange(12)}\n" for _ in range(rng.randrange(60))]
        for name in range(100)
    }
    for name, lines in contents.items():
        (checkout.root / name).write_text("".join(lines))
    original = shutil.copytree(checkout.root, tmp_path / "original")
    operation_id = checkout.begin()
    for name, lines in contents.items():
        for _ in range(rng.randrange(5)):
            index = rng.randint(0, len(lines))
            lines[index : index + rng.randrange(3)] = ["0\n", "new\n"][: rng.randrange(3)]
        (checkout.root / name).write_text("".join(lines)[: rng.choice([None, -1])])
    summary = checkout.finish(operation_id)
    numstat = run_shell(tmp_path, "git diff --no-index --minimal --numstat original checkout || :")
    counts = [tuple(map(int, line.split()[:2])) for line in numstat.splitlines()]
    diff = checkout.diff()
    assert [(file.added, file.removed) for file in diff.files] == counts
    assert (summary.added, summary.removed) == tuple(map(sum, zip(*counts, strict=True)))
    assert_patch_applies(checkout, original, diff.patch)


def test_since_paths_and_stat(create_checkout):
    checkout = create_checkout("mkdir d; echo 1 > d/a")
    first = checkout.run("echo 2 >> d/a; echo > temporary")
    checkout.run("rm temporary; echo b > b")
    checkout.run_external("echo 3 >> d/a")
    assert [file.path for file in checkout.diff().files] == ["b", "temporary"]
    assert [file.path for file in checkout.diff(first, since=True).files] == ["b", "d/a"]
    diff = checkout.diff(first, since=True, paths=["d"], stat_only=True)
    assert (diff.patch, diff.files) == ("", (FileDiff(path="d/a", status="modified", added=2),))


def test_size_limit_is_reported(create_checkout):
    checkout = create_checkout()
    checkout.run("seq 1000 > large; echo 1 > small")
    diff = checkout.diff(max_bytes=1000)
    assert [(file.omitted, file.added) for file in diff.files] == [("size_limit", 1000), (None, 1)]
    assert diff.patch.startswith("diff --git a/small b/small\n")


def test_pages_cover_every_file_once(create_checkout):
    checkout = create_checkout()
    checkout.run("seq 100 | tee a b c")
    whole = checkout.diff()
    for limit in ({"max_files": 2}, {"max_bytes": len(whole.patch) - 1}):
        first = checkout.diff(**limit)
        second = checkout.diff(cursor=first.next_cursor, **limit)
        assert (len(first.files), second.next_cursor) == (2, None)
        assert first.patch + second.patch == whole.patch


def test_unreadable_paths_and_git_files_are_withheld(create_checkout):
    checkout = create_checkout(CREATE_REPOSITORY + "echo secret > .env; git init -q nested")
    checkout.run("rm .env b.txt; git config a.b secret; git -C nested config a.b secret")

    def can_read(path):
        return path != ".env"

    diff = checkout.diff(can_read=can_read)
    assert "secret" not in diff.patch
    assert diff.files[0] == FileDiff(path=".env", status="deleted", omitted="withheld")
    assert diff.git_paths == (".git/config", "nested/.git/config")
    assert checkout.list_changes(can_read=can_read)[0].changes.paths == ("b.txt",)

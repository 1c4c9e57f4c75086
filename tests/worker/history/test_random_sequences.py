"""Random sequences of shell commands, with the owner's edits between them."""

import os
import random
import shlex

import pytest

from tests.worker.history.support import CREATE_REPOSITORY, GIT_STATE
from workbridge.worker.history.models import UndoConflictError

NAMES = ["a", "b", "c d", "-e", "f\ng", "ü\"'\\", os.fsdecode(b"\xff\xfe"), "*", "x.log"]
MMAP_WRITE = (
    "import mmap, sys; file = open(sys.argv[1], 'r+b'); mmap.mmap(file.fileno(), 0)[0] ^= 1"
)
FILE_COMMANDS = [
    "echo {text} > {new}",
    "echo {text} > {file}",
    "echo {text} >> {file}",
    "sed -i s/1/{text}/ {file}",
    "printf '\\0{text}' > {new}",
    ": > {file}",
    "mv {any} {new}",
    "mv -T {any} {other}",
    "rm -rf {any}",
    "cp -a {directory} {new}",
    "mkdir -p {new}/empty",
    "chmod {mode} {file}",
    "chmod 750 {directory}",
    "ln -sfT {text} {new}",
    "rm -rf {any}; ln -s {text} {any}",
    "ln {file} {new}",
    "ln {file} link.tmp && echo {text} >> link.tmp; rm -f link.tmp",
    f'$PYTHON -IS -c "{MMAP_WRITE}" {{file}}',
    "touch -r {file} t.tmp; printf Z | dd conv=notrunc of={file}; touch -r t.tmp {file}; rm t.tmp",
    "rm {file} && mkdir {file} && echo {text} > {file}/inner",
    "rm -r {directory} && echo {text} > {directory}",
    "mv {any} swap.tmp; mv {other} {any}; mv swap.tmp {other}",
]
GIT_COMMANDS = [
    "git add -A",
    "git add -A; git commit -m {text}",
    "git add -A; git commit --amend -m {text}",
    "git reset --hard",
    "git reset --hard HEAD~",
    "git stash -u",
    "git stash pop",
    "git stash clear",
    "git checkout -b b{text}",
    "git checkout main; git branch --format='%(refname:short)' | xargs git branch -D",
    "git tag -a -m tag t{text}",
    "git clean -fd",
    "git reflog expire --expire=now --all; git gc --prune=now",
    "git status",
    "rm -rf ./* .git",
    "git init",
]
BULK_COMMAND = "mkdir -p bulk; cd bulk; for i in $(seq 2000); do echo $i{text} > $i; done"


def generate_command(rng, checkout, templates):
    tree = checkout.read_tree(include_git=False)
    paths = sorted(path for path in tree if path != ".gitignore" and "bulk/" not in path)
    files = [path for path in paths if tree[path][0].startswith("0o10")]
    directories = [path for path in paths if tree[path][0].startswith("0o40")]

    def choose_path(candidates):
        return shlex.quote("./" + rng.choice(candidates or ["missing"]))

    return rng.choice(templates).format(
        new=choose_path([f"{parent}/{name}" for parent in [".", *directories] for name in NAMES]),
        file=choose_path(files),
        directory=choose_path(directories),
        any=choose_path(paths),
        other=choose_path(paths),
        text=rng.randrange(10**6),
        mode=rng.choice(["600", "755", "664"]),
    )


def read_state(checkout):
    # Without `git status`, which misses a write that preserves the mtime within the same second.
    git_state = checkout.run_external(GIT_STATE) if (checkout.root / ".git").exists() else None
    return checkout.read_tree(), git_state


def run_random_operation(rng, checkout):
    templates = GIT_COMMANDS if rng.random() < 0.35 else FILE_COMMANDS
    command = generate_command(rng, checkout, templates)
    operation_id = checkout.run(command, check=False)
    assert checkout.summary.warnings == (), command
    return operation_id if checkout.summary.has_changes else None


@pytest.fixture(params=range(int(os.environ.get("HISTORY_TEST_SEEDS", "2"))))
def seed(request):
    return request.param


@pytest.fixture
def checkout(create_checkout, seed):
    """Every second seed runs without inotify."""
    return create_checkout(CREATE_REPOSITORY, max_watches=0 if seed % 2 else None)


def test_undo_since_restores_each_earlier_state(checkout, seed):
    rng = random.Random(seed)
    checkpoints = []
    for index in range(24):
        if rng.random() < 0.3:
            checkout.run_external(generate_command(rng, checkout, FILE_COMMANDS), check=False)
        state = read_state(checkout) if index % 3 == 0 else None
        operation_id = run_random_operation(rng, checkout)
        if operation_id and state:
            checkpoints.append((operation_id, state))
        if index == 22 and seed == 0:
            checkout.run(BULK_COMMAND.format(text=seed))
    final_state = read_state(checkout)
    rng.shuffle(checkpoints)
    undo_ids = []
    for operation_id, state in checkpoints:
        assert checkout.undo(operation_id, since=True).not_restored == ()
        undo_ids.append(checkout.undo_id)
        assert read_state(checkout) == state
    checkout.undo(undo_ids[0], since=True)
    assert read_state(checkout) == final_state


def test_repeated_undo_walks_back_and_keeps_the_owners_edits(checkout, seed):
    rng = random.Random(seed + 1000)
    owner_file = checkout.root / "owner" / "notes"
    trees = []
    for _ in range(24):
        tree = checkout.read_tree(include_git=False)
        if run_random_operation(rng, checkout):
            trees.append(tree)
    owner_file.parent.mkdir()
    for index, tree in enumerate(reversed(trees)):
        owner_file.write_text(str(index))
        checkout.undo()
        actual = checkout.read_tree(include_git=False)
        assert actual.pop("owner/notes")[1] == b"%d" % index
        del actual["owner"]
        assert actual == tree
    assert checkout.run_external("git fsck --no-dangling; git log --format=%s") == "first\n"


def test_undo_of_any_operation_is_reversible_or_changes_nothing(checkout, seed):
    rng = random.Random(seed + 2000)
    operation_ids = []
    for _ in range(16):
        operation_ids.append(run_random_operation(rng, checkout))
        if rng.random() < 0.3:
            checkout.run_external(generate_command(rng, checkout, FILE_COMMANDS), check=False)
    state = read_state(checkout)
    for operation_id in filter(None, operation_ids):
        try:
            checkout.undo(operation_id)
        except UndoConflictError:
            pass
        else:
            read_state(checkout)  # Runs `git fsck`.
            checkout.undo(checkout.undo_id)
        assert checkout.read_tree() == state[0]
    assert read_state(checkout) == state

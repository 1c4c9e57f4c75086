"""A checkout with a history, driven by real shell commands."""

import itertools
import os
import stat
import subprocess
import sys
from pathlib import Path

from workbridge.worker.history.engine import History
from workbridge.worker.history.models import Checkout, EngineSettings, Requester
from workbridge.worker.sandbox.inside.protective_mounts import SHADOW_MOUNT_NAME

OWNER = Requester("owner", is_owner=True)
ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "PYTHON": sys.executable,
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_PARAMETERS": "'init.defaultBranch=main' 'maintenance.auto=false' 'core.fsync=none'",
    "GIT_TEMPLATE_DIR": "",
    **dict.fromkeys(("GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"), "Test"),
    **dict.fromkeys(("GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"), "test@example.com"),
    **dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "1700000000 +0000"),
}
CREATE_REPOSITORY = """
    git init -q; mkdir src; seq 30 > src/a.txt; echo b > b.txt; echo node_modules/ > .gitignore
    git add -A; git commit -qm first
"""
GIT_STATE = """
    git fsck --no-dangling --no-progress 2>&1; git log --all --format='%H %s'; git stash list
    git for-each-ref; git ls-files --stage
"""
_operation_numbers = itertools.count(1)


def run_shell(directory, command, *, check=True, stdin=b""):
    result = subprocess.run(
        ["bash", "-ec" if check else "-c", command],
        cwd=directory,
        env={**ENVIRONMENT, "GIT_CEILING_DIRECTORIES": str(Path(directory).parent)},
        input=stdin,
        capture_output=True,
    )
    assert not check or result.returncode == 0, (command, result.stdout, result.stderr)
    return result.stdout.decode(errors="backslashreplace")


def read_tree(root, *, include_git=True):
    """Map each path to its mode and content, except git's objects and index.

    The mount point that a checkout's first sandbox creates is left out too: it is no operation's.
    """
    tree = {}
    directories = [""]
    while directories:
        directory = directories.pop()
        for name in os.listdir(root / directory):
            path = os.path.join(directory, name)
            if directory.endswith(".git") and name in ("objects", "index", SHADOW_MOUNT_NAME):
                continue
            if name == "index" and os.path.dirname(directory) == ".git/worktrees":
                continue
            if name == ".git" and not include_git:
                continue
            mode = os.lstat(root / path).st_mode
            content = None
            if stat.S_ISDIR(mode):
                directories.append(path)
            elif stat.S_ISLNK(mode):
                content = os.readlink(root / path)
            elif stat.S_ISREG(mode):
                content = (root / path).read_bytes()
            tree[path] = (oct(mode), content)
    return tree


def run_in_namespace(function, directory, *bwrap_arguments):
    """Call `function(directory)` in a new process and user namespace, without capabilities."""
    program = (
        f"import pathlib, sys, {function.__module__} as module\n"
        f"module.{function.__name__}(pathlib.Path(sys.argv[1]))"
    )
    sandbox = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--cap-drop", "ALL"]
    result = subprocess.run(
        [*sandbox, "--die-with-parent", *bwrap_arguments, sys.executable, "-c", program, directory],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


class RecordedCheckout:
    """A checkout under `directory` with its own `History`. `setup` is a script that fills it."""

    def __init__(self, directory, setup="", **settings):
        self.root = directory.resolve() / "checkout"
        self.state_directory = directory / "state"
        self.checkout = Checkout("main", self.root)
        self.key = self.checkout.key
        self.root.mkdir(parents=True, exist_ok=True)
        if setup:
            self.run_external(setup)
        self.open(**settings)

    def open(self, **settings):
        self.history = History(self.state_directory, EngineSettings(**settings))
        self.history.add_checkout(self.checkout)

    def close(self):
        self.history.close()

    def restart(self, **settings):
        self.close()
        self.open(**settings)

    def create_lane(self, name):
        """Return a linked worktree that shares this checkout's `History`."""
        self.run_external(f"git worktree add -q -b {name} .worktrees/{name}")
        lane = object.__new__(RecordedCheckout)
        lane.key, lane.root, lane.history = name, self.root / ".worktrees" / name, self.history
        common_directory = self.root / ".git"
        self.history.add_checkout(
            Checkout(name, lane.root, common_directory / "worktrees" / name, common_directory)
        )
        return lane

    def run_external(self, command, **options):
        """Run `command` in the checkout without beginning an operation."""
        return run_shell(self.root, command, **options)

    def begin(self, summary="", principal="owner"):
        arguments = (self.key, f"op{next(_operation_numbers)}", principal, "command", summary)
        if not self.history.try_begin(*arguments):
            self.history.begin(*arguments)
        return arguments[1]

    def finish(self, operation_id):
        summary = self.history.try_finish(self.key, operation_id)
        self.summary = summary or self.history.finish(self.key, operation_id)
        return self.summary

    def run(self, command, principal="owner", **options):
        """Run `command` as an operation and return its id. `self.summary` is its summary."""
        operation_id = self.begin(command, principal)
        self.run_external(command, **options)
        self.finish(operation_id)
        return operation_id

    def undo(self, operation_id=None, caller=OWNER, **options):
        self.undo_id = f"undo{next(_operation_numbers)}"
        return self.history.undo(
            self.key, caller, operation_id, undo_operation_id=self.undo_id, **options
        )

    def diff(self, operation_id=None, caller=OWNER, **options):
        return self.history.diff(self.key, caller, operation_id, **options)

    def list_changes(self, caller=OWNER, **options):
        return self.history.list_changes(self.key, caller, **options)

    def read_tree(self, **options):
        return read_tree(self.root, **options)

    def read_text(self, path):
        return (self.root / path).read_text()

    def read_git_state(self):
        return self.run_external(GIT_STATE + "git status --porcelain -uall --branch")


def get_reasons(result):
    return {item.path: item.reason for item in result.not_restored}

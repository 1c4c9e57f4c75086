"""Generates the files that the sections read, search and edit."""

import os
import shutil
import subprocess
from functools import cache
from itertools import count

from bench.options import OPTIONS
from bench.peers import PEERS_DIRECTORY
from tests.harness.daemons import GIT_IDENTITY, ProcessHarness


def generate_source_text(byte_count):
    """Return at least `byte_count` bytes of text, in whole lines of typical source length."""
    data, numbers = bytearray(), count()
    while len(data) < byte_count:
        number = next(numbers)
        data += f"    value_{number} = compute({number * 7919 % 1000}, 'é')\n".encode()
    return data.decode()


def get_source_path(number):
    """Return the relative path of the file `number` of a source tree."""
    return f"package{number // 1000}/module{number // 50 % 20}/file{number}.py"


def create_source_tree(root, file_count):
    """Create `file_count` small Python files under `root`, 50 per directory."""
    for number in range(file_count):
        path = root / get_source_path(number)
        if number % 50 == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"def function_{number}():\n    return {number}\n")


@cache
def get_shared_tree(file_count):
    """Return the workspace `large`, a repository with `file_count` untracked files.

    All sections of a run get the same directory, so they may change only `package0/module0`.
    """
    root = ProcessHarness(OPTIONS.shared_directory / str(file_count)).create_repository("large")
    create_source_tree(root, file_count)
    os.sync()
    return root


def run_git(root, *arguments):
    """Return the stdout of git in `root`."""
    return subprocess.check_output(["git", *GIT_IDENTITY, *arguments], cwd=root, text=True)


def clone_real_repository(root):
    """Check out Linux's source at `root`, or under `--quick` a tenth of it, and return `root`."""
    source = PEERS_DIRECTORY / "linux"
    if OPTIONS.is_quick:
        for name in "fs", "kernel", "lib", "mm", "scripts", "tools/testing/kunit":
            shutil.copytree(source / name, root / name, symlinks=True)
        shutil.copy(source / ".gitignore", root)
        for arguments in "init -q", "add -A", "-c gc.auto=0 commit -q -m start", "repack -qd":
            run_git(root, *arguments.split())
    else:
        run_git(source, "-c", "checkout.workers=0", "clone", "-q", ".", root)
    return root


class VersionedFile:
    """Generates edits, each of which increments the number in a file's first line."""

    def __init__(self, path, byte_count):
        self.path, self._version, self._body = path, 0, generate_source_text(byte_count)
        path.write_text(self.text)

    @property
    def text(self):
        return f"version = {self._version}\n{self._body}"

    def generate_edit(self):
        """Return the old and the new text. The edit applies only if the previous one did."""
        self._version += 1
        return f"version = {self._version - 1}\n", f"version = {self._version}\n"

    def verify(self):
        assert self.path.read_text() == self.text, f"{self.path} lacks an edit"

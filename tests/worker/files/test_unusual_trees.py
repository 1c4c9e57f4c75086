"""Special files under an ignore file's name, and very deep trees, do not stall a walk."""

import os
import stat
import subprocess

import pytest

from tests.worker.sandbox_fixture import create_repository
from workbridge.worker.files import time_budget
from workbridge.worker.masking import rules
from workbridge.worker.sandbox.git import scratch

SPECIAL_FILE_CREATORS = {
    "FIFO": os.mkfifo,
    "socket": lambda path: os.mknod(path, stat.S_IFSOCK),
    "device": lambda path: path.symlink_to("/dev/zero"),
}
IGNORE_FILES = {
    ".git/info/exclude": "excluded\n",
    ".gitignore": "*.log\n/top\nbuild/\n",
    "a/.gitignore": "!kept.log\nlocal\n/anchored\n",
    "a/.ignore": "b/by-ignore\n",
    "nested/.git/HEAD": "",
    "nested/.gitignore": "inner\n",
}
LISTED_PATHS = ["a/b/anchored", "a/kept.log", "a/top", "local", "nested/x.log", "special/file"]
IGNORED_PATHS = [
    *("excluded", "top", "x.log", "a/x.log", "a/build/file", "a/anchored", "a/b/local"),
    *("a/b/by-ignore", "nested/inner", "nested/.hidden", "special/x.log"),
]


@pytest.mark.parametrize(
    ("path", "file_type"),
    [
        *(("special/.gitignore", file_type) for file_type in SPECIAL_FILE_CREATORS),
        *((path, "FIFO") for path in (".ignore", "a/b/.rgignore", "nested/.git/info/exclude")),
    ],
)
def test_a_special_ignore_file_is_skipped_and_the_others_apply(files, monkeypatch, path, file_type):
    monkeypatch.setattr(time_budget, "TIME_LIMIT_SECONDS", 10)
    files.create_files(IGNORE_FILES | dict.fromkeys(LISTED_PATHS + IGNORED_PATHS, "needle\n"))
    assert files.list_files() == LISTED_PATHS
    (files.root / path).parent.mkdir(exist_ok=True)
    SPECIAL_FILE_CREATORS[file_type](files.root / path)
    assert files.list_files() == files.find_paths() == LISTED_PATHS
    assert files.list_files("a") == LISTED_PATHS[:3]


def test_a_fifo_that_has_a_writer_is_skipped(files):
    files.create_files({".git/HEAD": "", "file": ""})
    os.mkfifo(files.root / ".gitignore")
    with open(files.root / ".gitignore", "r+b", buffering=0):
        assert files.list_files() == ["file"]


def test_masking_and_the_guard_do_not_make_git_open_a_fifo(tmp_path, monkeypatch):
    root = create_repository(tmp_path / "repo")
    (root / "a").mkdir()
    (secret_path := root / "a/id_rsa").touch()
    os.mkfifo(root / ".gitignore")
    os.mkfifo(root / ".git/packed-refs")
    with scratch.open_scratch_repository(root / ".git") as environment:
        assert b"refs/heads/main" in scratch.run_git(environment, "for-each-ref")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("git would block"))
    assert rules.select_secrets([secret_path], ()) == {secret_path}


def test_a_search_finds_the_matches_of_a_tree_3000_directories_deep(files):
    descriptor = os.open(files.root, os.O_RDONLY)
    for _ in range(3000):
        os.mkdir("d", dir_fd=descriptor)
        parent, descriptor = descriptor, os.open("d", os.O_RDONLY, dir_fd=descriptor)
        os.close(parent)
        with open(os.open("a", os.O_WRONLY | os.O_CREAT, dir_fd=descriptor), "w") as file:
            file.write("needle")
    os.close(descriptor)
    try:
        assert files.find_paths()[:100] == ["d/" * depth + "a" for depth in range(1, 101)]
    finally:
        subprocess.run(["rm", "-rf", files.root / "d"], check=True)

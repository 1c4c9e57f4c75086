"""The file tools reject symlink escapes, special files and protected paths."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.worker.files.driver import expect_error
from workbridge.protocol.errors import Failure


def get_read_tools(files):
    return [files.read_file, files.preview_edit, files.list_files, files.search_text]


def get_write_tools(files):
    return [files.write_file, files.edit_file, files.import_file]


def test_a_missing_path_is_not_found(files):
    for tool in [*get_read_tools(files), files.edit_file]:
        for path in ("absent", "absent/f"):
            assert expect_error("NOT_FOUND", tool, path) == "Workspace path does not exist"
    assert files.list_entries() == []


def test_only_regular_files_are_opened(files, monkeypatch):
    files.create_files({"dir/f": "needle"})
    os.mkfifo(files.root / "fifo")
    monkeypatch.chdir(files.root)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    for tool in get_read_tools(files) + get_write_tools(files):
        for path in ("fifo", "socket", "dir/f/below", "n" * 300):
            expect_error("INVALID_PATH", tool, path)
    for tool in [files.read_file, files.preview_edit, *get_write_tools(files)]:
        assert "is a directory" in expect_error("INVALID_PATH", tool, "dir")
    assert files.list_files() == files.find_paths() == ["dir/f"]


def test_a_device_is_rejected(files):
    files.update_workdir(root=files.root / "/dev")
    assert "device" in expect_error("INVALID_PATH", files.read_file, "zero")


def test_no_symlink_leads_out_of_the_workspace(files, outside):
    links = {"dir": outside, "up": "../outside", "file": outside / "secret", "loop": "loop"}
    for name, target in {**links, "dangling": outside / "new"}.items():
        (files.root / name).symlink_to(target)
    for tool in get_read_tools(files) + get_write_tools(files):
        for path in ("dir/secret", "dir/new", "up/secret", "file", "dangling", "loop", "loop/f"):
            expect_error("INVALID_PATH", tool, path)
    assert files.list_files() == files.find_paths() == []
    assert os.listdir(outside) == ["secret"]


def test_reads_pass_through_a_symlinked_directory_inside_but_writes_do_not(files):
    files.create_files({"real/f": "old needle"})
    (files.root / "link").symlink_to(files.root / "real")
    (files.root / "alias").symlink_to("real/f")
    assert files.read_file("link/f")["content"] == "old needle"
    assert files.preview_edit("link/f")["content"] == "new needle"
    assert files.list_files("link") == files.find_paths("link") == ["link/f"]
    assert "link to `real/f`" in expect_error("INVALID_PATH", files.read_file, "alias")
    expect_error("INVALID_PATH", files.read_file, "link/absent")
    for tool in get_write_tools(files):
        for path in ("link/f", "alias"):
            expect_error("INVALID_PATH", tool, path)


def test_a_root_that_became_a_symlink_is_rejected(files, outside):
    files.root.rmdir()
    files.root.symlink_to(outside)
    for tool in get_read_tools(files) + get_write_tools(files):
        expect_error("REGISTRATION_INVALID", tool, "secret")


SWAP_LOOP_SCRIPT = """
import ctypes
AT_FDCWD, RENAME_EXCHANGE = -100, 2
libc = ctypes.CDLL(None)
print(flush=True)
while True:
    libc.renameat2(AT_FDCWD, b"dir", AT_FDCWD, b".link", RENAME_EXCHANGE)
"""


def test_a_symlink_race_cannot_escape_the_workspace(files, outside):
    files.create_files({"dir/secret": "needle inside\n"})
    (outside / "outside-name").write_text("needle")
    (files.root / ".link").symlink_to(outside)
    calls = [
        *(
            files.list_files,
            files.search_text,
            lambda: files.list_files("dir"),
            lambda: files.search_text("dir"),
        ),
        *(
            lambda: files.read_file("dir/secret"),
            lambda: files.preview_edit("dir/secret", "needle"),
        ),
        *(
            lambda: files.write_file("dir/a/new"),
            lambda: files.edit_file("dir/secret", "needle", "needle!"),
        ),
    ]
    command = [sys.executable, "-c", SWAP_LOOP_SCRIPT]
    results = []
    with subprocess.Popen(command, cwd=files.root, stdout=subprocess.PIPE) as swap_process:
        try:
            swap_process.stdout.readline()
            while len(results) < 200:
                for call in calls:
                    with suppress(Failure):
                        results.append(call())
        finally:
            swap_process.kill()
    assert "outside" not in str(results)
    assert sorted(os.listdir(outside)) == ["outside-name", "secret"]
    assert (outside / "secret").read_text() == "needle outside\n"


def test_hidden_paths_are_never_read_listed_searched_or_written(files):
    files.create_files({"var/st[a]te/key": "old needle", "var/st[a]tely": "needle"})
    files.update_workdir(hidden=(files.root / "var/st[a]te", files.root / "settings.toml"))
    (files.root / "link").symlink_to("var")
    for tool in get_read_tools(files) + get_write_tools(files):
        for path in ("var/st[a]te/key", "link/st[a]te/key", "VAR/St[a]te/key", "settings.toml"):
            expect_error("INVALID_PATH", tool, path)
    assert files.list_files() == files.list_files("var") == files.find_paths() == ["var/st[a]tely"]
    assert files.list_files("link") == files.find_paths("link") == ["link/st[a]tely"]


def test_the_workers_own_code_can_be_read_but_not_written(files):
    files.create_files({"venv/code.py": "old"})
    for read_only in (files.root / "venv", files.root, files.root.parent):
        files.update_workdir(read_only=(read_only,))
        assert files.read_file("venv/code.py")["content"] == "old"
        for tool in get_write_tools(files):
            expect_error("INVALID_PATH", tool, "venv/code.py")
        expect_error("INVALID_PATH", files.write_file, "venv/new/start.pth")


@pytest.mark.parametrize(
    "path",
    [
        *(".git", ".git/config", ".git/config.worktree", ".git/commondir", ".git/hooks/pre-push"),
        *("vendor/lib/.git", "vendor/lib/.git/config", ".git/worktrees/w/commondir"),
        *(".git/modules/a/b/config", ".git/modules/a/modules/b/hooks/post-checkout"),
        *(".GIT/Config", ".git./hooks/x", ".g\u200cit/config", "GIT~1/config"),
        *(".bare/config", ".bare/hooks/pre-push"),
    ],
)
def test_git_controls_are_not_writable(files, path):
    subprocess.run(["git", "init", "-q", "--bare", "--template=", files.root / ".bare"], check=True)
    assert "Git's hooks" in expect_error("INVALID_PATH", files.write_file, path)


def test_files_that_only_share_a_git_controls_name_are_writable(files):
    for path in ("config", "src/hooks/use.ts", ".github/config", ".git/info/exclude", ".gitignore"):
        assert files.write_file(path)["created"]

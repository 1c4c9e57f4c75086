"""Reads git's metadata files, to validate a lane and to report a checkout's HEAD.

Commands can write all of these files, so no git runs outside the sandbox, no symlink is followed,
and nothing is returned but a valid branch name and object id.
"""

import os
import re
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import count_utf16_units
from workbridge.protocol.results import LaneGit
from workbridge.threads import run_in_thread
from workbridge.worker.execution.command import run_to_exit
from workbridge.worker.files.safe_open import Directory
from workbridge.worker.sandbox.interface import SandboxBrokenError, SandboxBusyError, Sandboxes
from workbridge.worker.workdir import Workdir
from workbridge.worker.worktrees.scripts import PRINT_HEAD

MAX_LINE_BYTES = 8192
MAX_PACKED_REFS_BYTES = 32 * 1024 * 1024

_GIT_TIMEOUT_SECONDS = 10
_OBJECT_ID = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
# No component of a branch name begins with a dot. A reftable repository's HEAD names `.invalid`.
_REF_COMPONENT = r"[^./\x00-\x1f\x7f][^/\x00-\x1f\x7f]*"
_BRANCH_REF = re.compile(rf"ref: refs/heads/({_REF_COMPONENT}(?:/{_REF_COMPONENT})*)")


def _open_file(root: Path, path: str) -> FileIO:
    """Open the regular file `path` beneath `root` without following symlinks, or raise OSError."""
    try:
        with Directory.open_root(root) as directory:
            return directory.open_path(path)
    except Failure as failure:
        raise OSError(failure.safe_message) from None


def _read_line(root: Path, path: str) -> str:
    with _open_file(root, path) as file:
        return os.fsdecode(file.read(MAX_LINE_BYTES)).rstrip("\r\n")


def verify_lane(checkout: Path, name: str) -> tuple[int, int]:
    """Raise `Failure` unless `.worktrees/NAME` is a linked worktree of `checkout`.

    Return the inodes of its root and of its git directory, which identify this instance of it.
    """
    lane, git_directory = f".worktrees/{name}", f".git/worktrees/{name}"
    pointers = [
        (lane, ".git", "gitdir: ", git_directory),
        (git_directory, "gitdir", "", f"{lane}/.git"),
        (git_directory, "commondir", "", ".git"),
    ]
    try:
        for directory, file, prefix, expected in pointers:
            line = _read_line(checkout, f"{directory}/{file}")
            target = os.path.normpath(checkout / directory / line.removeprefix(prefix))
            if not line.startswith(prefix) or target != str(checkout / expected):
                raise OSError(f"{directory}/{file} does not point to {expected}")
        return (checkout / lane).lstat().st_ino, (checkout / git_directory).lstat().st_ino
    except OSError as error:
        raise Failure(
            "INVALID_REQUEST",
            f"{lane} is not a linked worktree of this workspace ({error.strerror or error}). "
            f"Create it from the workspace's root with `git worktree add {lane}`",
        ) from None


async def find_head(sandboxes: Sandboxes, workdir: Workdir) -> LaneGit | None:
    """As `read_head`, but ask git in the sandbox if the refs are in a reftable. Raises no error."""
    with suppress(OSError, Failure, SandboxBusyError, SandboxBrokenError, UnicodeError):
        if head := await run_in_thread(partial(read_head, workdir)):
            return head
        if ((workdir.parent_checkout or workdir.root) / ".git/reftable").is_dir():
            result = await run_to_exit(sandboxes, workdir, PRINT_HEAD, _GIT_TIMEOUT_SECONDS)
            ref, _, commit = result.stdout.removesuffix("\n").partition("\n")
            branch_match = _BRANCH_REF.fullmatch(f"ref: {ref}")
            branch = branch_match[1] if branch_match else None
            is_valid_branch = count_utf16_units(branch) <= 256 if branch else commit and not ref
            if is_valid_branch and (not commit or _OBJECT_ID.fullmatch(commit)):
                return LaneGit(branch=branch, head=commit or None)
    return None


def read_head(workdir: Workdir) -> LaneGit | None:
    """Return the branch and commit of `workdir`, or None if they are unreadable or invalid."""
    checkout = workdir.parent_checkout or workdir.root
    git_directory = f".git/worktrees/{workdir.key.worktree}" if workdir.parent_checkout else ".git"
    try:
        head = _read_line(checkout, f"{git_directory}/HEAD")
        if _OBJECT_ID.fullmatch(head):
            return LaneGit(branch=None, head=head)
        branch_match = _BRANCH_REF.fullmatch(head)
        if not branch_match or count_utf16_units(branch_match[1]) > 256:
            return None
        commit = _resolve_ref(checkout, f"refs/heads/{branch_match[1]}")
    except OSError, UnicodeError:
        return None
    if commit is not None and not _OBJECT_ID.fullmatch(commit):
        return None
    return LaneGit(branch=branch_match[1], head=commit)


def _resolve_ref(checkout: Path, ref: str) -> str | None:
    """Return the unvalidated value of the loose or packed `ref`, or None if it does not exist."""
    try:
        return _read_line(checkout, f".git/{ref}")
    except FileNotFoundError:
        pass
    try:
        with _open_file(checkout, ".git/packed-refs") as file:
            if (size := os.fstat(file.fileno()).st_size) > MAX_PACKED_REFS_BYTES:
                raise OSError(f"packed-refs exceeds {MAX_PACKED_REFS_BYTES} bytes")
            packed = file.read(size)
    except FileNotFoundError:
        return None
    end = packed.find(f" {ref}\n".encode())
    return packed[packed.rfind(b"\n", 0, end) + 1 : end].decode() if end >= 0 else None

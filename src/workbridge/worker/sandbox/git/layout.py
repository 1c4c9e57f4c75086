"""Locates a workdir's git directories, and adds those that commands need to a `FileView`.

A `.git` file can name any directory, and a command may have written it. So a git directory outside
the root is mounted only if it points back to the root, which no command could have arranged.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from workbridge.worker.path_policy import GIT_COMMONDIR, GIT_CONFIG, GIT_GITDIR
from workbridge.worker.sandbox.file_view import FileView, MountAccess, open_real_directory
from workbridge.worker.sandbox.git import config
from workbridge.worker.workdir import Workdir

_MAX_FILE_BYTES = 1 << 20


def add_git_directories(view: FileView, workdir: Workdir) -> None:
    """Add to `view` the git directories of `workdir` that are outside its root."""
    git_directory = find_git_directory(workdir.root)
    if workdir.parent_checkout:
        common_directory = workdir.parent_checkout / ".git"
        # Git creates `packed-refs.lock` there for any deletion of a ref, even `CHERRY_PICK_HEAD`.
        view.add_real_directory(common_directory, MountAccess.WRITE)
        view.add_real_directory(common_directory / "worktrees", MountAccess.READ)
        if git_directory.parent == common_directory / "worktrees" and is_worktree_of(
            git_directory, workdir.root
        ):
            view.add_real_directory(git_directory, MountAccess.WRITE)
    else:
        own_directory, shared_directory = find_external_git_directories(workdir)
        if directory := shared_directory or own_directory:
            view.add_real_directory(directory, MountAccess.WRITE)


def list_read_only_files(workdir: Workdir) -> list[Path]:
    """Return the files that link `workdir` to its repository, and a lane's parent's own state."""
    paths = [] if (workdir.root / ".git").is_dir() else [workdir.root / ".git"]
    own_directory, shared_directory = find_external_git_directories(workdir)
    if own_directory and shared_directory:
        paths += [own_directory / GIT_COMMONDIR, own_directory / GIT_GITDIR]
        if workdir.parent_checkout:
            paths += [shared_directory / "HEAD", shared_directory / "index"]
    return list(filter(os.path.lexists, paths))


def find_external_git_directories(workdir: Workdir) -> tuple[Path | None, Path | None]:
    """Return the git directory of `workdir` if it is outside the root, and its common directory.

    Only a linked worktree has a separate common directory.
    """
    if workdir.parent_checkout:
        common_directory = workdir.parent_checkout / ".git"
        return common_directory / "worktrees" / workdir.root.name, common_directory
    git_directory = find_git_directory(workdir.root)
    if not git_directory.is_relative_to(workdir.root):
        if is_worktree_of(git_directory, workdir.root):
            return git_directory, git_directory.parent.parent
        if _is_submodule_of(git_directory, workdir.root):
            return git_directory, None
    return None, None


def find_git_directory(root: Path) -> Path:
    """Return the git directory that git would use for the checkout `root`. It need not exist."""
    pointer = read_small_file(root / ".git") or b""
    return _resolve_pointer(root, pointer.removeprefix(b"gitdir: ") or b".git")


def is_linked_git_directory(git_directory: Path) -> bool:
    """Whether `git_directory` is that of a linked worktree: `<common directory>/worktrees/NAME`."""
    parent = git_directory.parent
    return parent.name == "worktrees" and os.path.exists(parent.parent / "objects")


def read_small_file(path: Path) -> bytes | None:
    """Return the content of `path`, or None unless it is a readable regular file of up to 1 MiB."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if not os.path.isfile(path) or os.path.islink(path) or isinstance(error, PermissionError):
            return None
        raise
    try:
        file_stat = os.fstat(descriptor)
        is_small_file = stat.S_ISREG(file_stat.st_mode) and file_stat.st_size <= _MAX_FILE_BYTES
        return os.read(descriptor, _MAX_FILE_BYTES) if is_small_file else None
    finally:
        os.close(descriptor)


def create_mount_point(directory: Path) -> None:
    """Create `directory`, if possible, with its parent's owner. A mount needs an existing path."""
    with suppress(OSError):
        parent_descriptor = open_real_directory(directory.parent)
        try:
            os.mkdir(directory.name, dir_fd=parent_descriptor)
            parent_stat = os.fstat(parent_descriptor)
            owner = parent_stat.st_uid, parent_stat.st_gid
            os.chown(directory.name, *owner, dir_fd=parent_descriptor, follow_symlinks=False)
        finally:
            os.close(parent_descriptor)


def _resolve_pointer(directory: Path, pointer: bytes) -> Path:
    """Return the real path that `pointer`, the content of a file in `directory`, names."""
    path = os.fsdecode(pointer.partition(b"\0")[0].rstrip(b"\r\n"))
    return Path(os.path.realpath(directory / path))


def is_worktree_of(git_directory: Path, root: Path) -> bool:
    back_pointer = read_small_file(git_directory / GIT_GITDIR) or b""
    return (
        is_linked_git_directory(git_directory)
        and _resolve_pointer(git_directory, back_pointer) == root / ".git"
    )


def _is_submodule_of(git_directory: Path, root: Path) -> bool:
    entries = config.parse_config(read_small_file(git_directory / GIT_CONFIG) or b"") or []
    return any(
        key == "core.worktree" and _resolve_pointer(git_directory, os.fsencode(value)) == root
        for key, value in entries
    )

"""Git for a workspace that is a subdirectory of a repository, such as a package of a monorepo.

Commands get the git directory read-only, and a private index in which every file outside the
workspace has the skip-worktree bit. Those files are not mounted, yet do not appear as deleted.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from workbridge.worker.sandbox.file_view import FileView
from workbridge.worker.sandbox.git import layout, scratch
from workbridge.worker.sandbox.guard import files
from workbridge.worker.workdir import Workdir


class MonorepoPackage(NamedTuple):
    root: Path
    top_level: Path
    git_directory: Path
    common_directory: Path


def find_package(workdir: Workdir) -> MonorepoPackage | None:
    """Return the repository above `workdir`, if `workdir` has none and that one tracks its files.

    A repository at or above the home directory, as for dotfiles, is never exposed.
    """
    root = workdir.root
    top_level = next((p for p in (root, *root.parents) if os.path.lexists(p / ".git")), root)
    if (
        top_level == root
        or workdir.parent_checkout
        or Path.home().resolve().is_relative_to(top_level)
    ):
        return None
    git_directory = common_directory = layout.find_git_directory(top_level)
    if layout.is_worktree_of(git_directory, top_level):
        common_directory = git_directory.parent.parent
    elif git_directory != top_level / ".git":
        return None
    if not git_directory.is_dir() or any(map(common_directory.is_relative_to, workdir.hidden)):
        return None
    with scratch.open_scratch_repository(common_directory) as environment:
        environment |= {
            "GIT_INDEX_FILE": str(git_directory / "index"),
            "GIT_LITERAL_PATHSPECS": "1",
        }
        tracked_files = scratch.run_git(
            environment, "ls-files", "--", str(root.relative_to(top_level))
        )
    return (
        MonorepoPackage(root, top_level, git_directory, common_directory) if tracked_files else None
    )


def add_repository(view: FileView, package: MonorepoPackage) -> None:
    """Add the git directory, and the files above the workspace whose rules apply in it."""
    directories = [path for path in package.root.parents if path.is_relative_to(package.top_level)]
    paths = [path / name for path in directories for name in (".gitignore", ".gitattributes")]
    paths += [package.top_level / ".git", package.common_directory]
    view.add_paths(path for path in paths if not path.is_symlink())


def write_private_index(
    package: MonorepoPackage, directory: Path, watch_file: Callable[[int, str], None]
) -> dict[Path, tuple[int, int]]:
    """Write `directory`/index. Return the real index's path, with its inode and ctime."""
    real_path = package.git_directory / "index"
    with (
        files.ignore_absent_path(),
        scratch.open_scratch_repository(package.common_directory) as environment,
    ):
        with files.open_directory(package.git_directory) as parent:
            watch_file(parent, real_path.name)
        status = real_path.stat()
        index_path = real_path.copy(Path(environment["GIT_DIR"], "index"), preserve_metadata=True)
        (empty_directory := index_path.with_name("empty")).mkdir()
        environment["GIT_WORK_TREE"] = str(empty_directory)
        prefix = os.fsencode(package.root.relative_to(package.top_level)) + b"/"
        records = (scratch.run_git(environment, "ls-files", "-z", "-t") or b"").split(b"\0")[:-1]
        outside_paths = b"".join(
            record[2:] + b"\0"
            for record in records
            if record.startswith(b"H ") and not record.startswith(prefix, 2)
        )
        arguments = ("update-index", "--no-split-index", "--skip-worktree", "-z", "--stdin")
        scratch.run_git(environment, *arguments, stdin=outside_paths)
        files.replace_file(
            directory / "index", files.FileContent(files.REGULAR, index_path.read_bytes())
        )
        # Git distrusts the cached `stat` of a file that is as new as the index.
        os.utime(directory / "index", ns=(0, status.st_mtime_ns), follow_symlinks=False)
        return {real_path: (status.st_ino, status.st_ctime_ns)}
    return {}

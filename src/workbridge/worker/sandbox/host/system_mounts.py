"""Idmapped copies of /usr and /opt, in which root has only the access of any other user.

Root needs no capability to read its own private files, and a search of these directories for them
would take seconds.
"""

import errno
import os
import stat
import subprocess
import sys
from collections.abc import Collection
from functools import cache
from pathlib import Path

from workbridge.worker.sandbox.file_view import FileView, MountAccess, list_lineage
from workbridge.worker.sandbox.inside import linux

_DIRECTORIES = ("/usr", "/opt")
_READ_AND_SEARCH_BY_OTHERS = stat.S_IROTH | stat.S_IXOTH
# A container's root lacks the capability, and overlayfs and NFS lack the support.
_UNSUPPORTED_ERRNOS = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS)
_NAMESPACE_SCRIPT = (
    "import ctypes, os\n"
    f"os.write(1, b'%d' % ctypes.CDLL(None).unshare({linux.CLONE_NEWUSER})); os.read(0, 1)"
)


def plan_idmapped_directories(
    view: FileView, allowed_paths: Collection[Path], extra_mount_points: Collection[Path]
) -> dict[str, list[str]]:
    """Map each directory to cover to the paths in it that keep their present mounts.

    Those are the writable and hidden paths of `view`, the owner's `allowed_paths`,
    `extra_mount_points`, and each private directory that leads to any mount. This blocks.
    """
    if _get_user_namespace() is None:
        return {}
    rules = view.rules | dict.fromkeys(extra_mount_points, MountAccess.WRITE)
    kept_paths_by_directory = {}
    for directory in {Path(name).resolve() for name in _DIRECTORIES}:
        if view.rules.get(directory) is not MountAccess.READ or directory in allowed_paths:
            continue
        kept_paths: set[Path] = set()
        for path, access in rules.items():
            if directory in (lineage := list_lineage(path))[1:]:
                kept_paths.update(filter(_is_private, lineage[: lineage.index(directory)]))
                if access is not MountAccess.READ or path in allowed_paths:
                    kept_paths.add(path)
        kept_paths_by_directory[str(directory)] = [
            str(path) for path in kept_paths if kept_paths.isdisjoint(path.parents)
        ]
    return kept_paths_by_directory


def open_idmapped_tree(directory: str) -> int | None:
    """Return a detached, read-only copy of `directory`, or None if the kernel refuses one."""
    try:
        namespace = _get_user_namespace()
        return None if namespace is None else linux.open_idmapped_tree(directory, namespace)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        return None


def _is_private(path: Path) -> bool:
    required_mode = _READ_AND_SEARCH_BY_OTHERS if path.is_dir() else stat.S_IROTH
    return path.exists() and path.stat().st_mode & required_mode != required_mode


@cache
def _get_user_namespace() -> int | None:
    """Return the descriptor of a user namespace that does not map root, if one can be created."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _NAMESPACE_SCRIPT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stdout
        if not (result := os.read(process.stdout.fileno(), 2)):
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))  # the process was killed
        if result != b"0":
            return None
        try:
            for name in "uid_map", "gid_map":  # the kernel rejects an empty map
                Path(f"/proc/{process.pid}/{name}").write_text("1 1 1")
        except PermissionError:
            return None
        return os.open(f"/proc/{process.pid}/ns/user", os.O_RDONLY)

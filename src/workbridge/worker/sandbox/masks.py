"""Derives the mounts that cover a workdir's masked files, and writes their replacement texts."""

import glob
import os
from pathlib import Path

from workbridge.worker.path_policy import get_path_policy
from workbridge.worker.sandbox.file_view import FileView, MountAccess
from workbridge.worker.sandbox.inside.wire import ProtectiveMountType
from workbridge.worker.sandbox.plan import write_mask
from workbridge.worker.workdir import Workdir


def prepare_mask_mounts(
    workdir: Workdir, view: FileView, run_directory: Path
) -> list[tuple[str, int]]:
    """Return pairs of a path and a `ProtectiveMountType`. `run_directory` is a host path."""
    policy = get_path_policy(workdir)
    mounts: set[tuple[Path, int]] = set()
    for path, content in policy.get_masks().items():
        # `get_masks` also has the target of a symlink, if that is in the workspace.
        if view.get_access(path) is not MountAccess.HIDDEN and not os.path.islink(path):
            write_mask(run_directory, path, content)
            mounts.add((path, ProtectiveMountType.MASKED))
    for pattern in filter(os.path.isabs, policy.denied_globs):
        for name in glob.iglob(pattern, recursive=True, include_hidden=True):
            path = Path(name).resolve()
            is_visible = view.get_access(path) is not MountAccess.HIDDEN
            if is_visible and not path.is_relative_to(workdir.root) and not policy.is_allowed(path):
                mounts.add((path, ProtectiveMountType.HIDDEN))
    # Renaming an ancestor would give the file a path that the policy does not know.
    mounts |= {
        (ancestor, ProtectiveMountType.PINNED)
        for path, _ in mounts
        for ancestor in path.parents
        if view.get_access(ancestor.parent) is MountAccess.WRITE
    }
    return [(str(path), mount_type) for path, mount_type in sorted(mounts)]

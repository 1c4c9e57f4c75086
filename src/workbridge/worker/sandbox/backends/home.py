"""Decides where a sandbox has its HOME, and which of the owner's paths appear inside it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from workbridge.worker.sandbox.file_view import (
    SYSTEM_DIRECTORIES,
    FileView,
    MountAccess,
    list_lineage,
)
from workbridge.worker.sandbox.inside.private_directories import PRIVATE_HOME, TEMPORARY_DIRECTORIES
from workbridge.worker.sandbox.inside.wire import PrivateDirectorySetup
from workbridge.worker.workdir import Workdir

_RESERVED_DIRECTORIES = (*SYSTEM_DIRECTORIES, *TEMPORARY_DIRECTORIES, PRIVATE_HOME)
_MAX_MERGED_ENTRIES = 500
# A tool writes these whenever it installs something, so commands need their own.
_SCRATCH_NAMES = (".lock", ".temp", ".cache", "cache", "tmp", "downloads", "store", "__pycache__")


def find_home_mount_point(view: FileView) -> Path | None:
    """Return the real path of the owner's home directory, or None if HOME cannot be there.

    It cannot if the owner has mounted that directory, or if it is a system directory such as `/`.
    """
    home = Path.home().resolve()
    is_reserved = any(Path(path).is_relative_to(home) for path in _RESERVED_DIRECTORIES)
    if is_reserved or not home.is_dir() or view.get_access(home) is not MountAccess.HIDDEN:
        return None
    return home


def build_home_setup(
    home: Path, view: FileView, workdir: Workdir, files: Mapping[str, bytes | None]
) -> PrivateDirectorySetup:
    """`home` is the result of `find_home_mount_point`, and `files` of `build_config_files`."""
    visible_paths = [path for path, access in view.rules.items() if access < MountAccess.HIDDEN]
    visible_paths += [link for link in view.links if view.get_access(link) is MountAccess.HIDDEN]
    # Sandboxes that share a HOME mount these as a whole, so none can remove another's mount point.
    boundaries = {*view.rules, *visible_paths, workdir.parent_checkout or workdir.root}
    mount_points: set[Path] = set()
    fixed_directories: set[Path] = set()
    for path in visible_paths:
        if home in list_lineage(path)[1:]:
            lineage = list_lineage(path)[: -len(home.parts)]
            mount_point = min(boundaries.intersection(lineage))
            mount_points.add(mount_point)
            if view.get_access(path) is MountAccess.WRITE:
                fixed_directories.update(lineage[lineage.index(mount_point) + 1 :])
    paths = (path for mount_point in mount_points for path in _expand_merged(mount_point, view))
    return PrivateDirectorySetup(
        path=str(home),
        source=PRIVATE_HOME,
        mounts=sorted(str(path).removeprefix(f"{home}/") for path in paths),
        fixed_directories=sorted(str(path.relative_to(home)) for path in fixed_directories),
        merged_directories=sorted(
            str(path.relative_to(home)) for path in view.merged_directories if home in path.parents
        ),
        files=dict(files),
    )


def _expand_merged(path: Path, view: FileView) -> Iterator[Path]:
    """Yield `path`, or its entries if it is one of `view.merged_directories`."""
    names = None
    if path in view.merged_directories:
        with suppress(OSError):
            names = os.listdir(path)
    if names is None or len(names) > _MAX_MERGED_ENTRIES:
        yield path
        return
    for name in names:
        if name not in _SCRATCH_NAMES:
            yield from _expand_merged(path / name, view)

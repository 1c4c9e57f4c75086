"""Bind mounts that make single paths read-only, hidden or immovable while the sandbox runs.

When the owner replaces a file by renaming another over it, as git and most editors do, the kernel
detaches the mount that covered it. So the zygote watches the parent directories and mounts again.
Its mounts propagate to commands that are already running.
"""

import os
from contextlib import suppress

from . import linux
from .wire import ProtectiveMountType

# These cover hidden paths. Both are empty and have mode 0.
BLANK_FILE = "/run/workbridge/.blank-file"
BLANK_DIRECTORY = "/run/workbridge/.blank-directory"
MASK_DIRECTORY = "/run/workbridge/.masks"
PIN_DIRECTORY = "/run/workbridge/.pins"
_ALIAS_DIRECTORY = f"{PIN_DIRECTORY}/aliases"
# The commands' private git files. Git replaces a file by renaming, which a mount over it forbids,
# but it follows a symlink first. So such a file is covered with a symlink to its private copy.
SHADOW_DIRECTORY = "/run/git"
SHADOW_LINK_DIRECTORY = "/run/workbridge/.git-links"
SHADOW_FILE_NAMES = ("config", "config.worktree", "index")
# `SHADOW_DIRECTORY` is also mounted under this name beside such a file, and the symlink is then
# relative, so that a copy of the repository is independent. It sorts before the files' names.
SHADOW_MOUNT_NAME = ".workbridge"


class ProtectiveMounts:
    def __init__(self) -> None:
        self._mounts: list[tuple[str, int]] = []
        self._masks: list[tuple[str, int]] = []
        self._pinned_directories: dict[tuple[int, int], int] = {}
        """By device and inode, a descriptor that keeps the inode from being reused."""
        _mount_alias_directory()
        self.inotify_descriptor: int | None = None
        # The user may have no inotify instance left. The worker still checks before each command.
        with suppress(OSError):
            self.inotify_descriptor = linux.open_inotify()

    def set_mounts(self, mounts: list[tuple[str, int]]) -> None:
        """Create and maintain `mounts`: pairs of a path and a type, with parents listed first."""
        self._mounts = mounts
        self._create_mounts(mounts)

    def set_masks(self, mounts: list[tuple[str, int]]) -> None:
        """As `set_mounts`, for the separate list that covers secret files."""
        self._masks = [mount for mount in mounts if mount[1] != ProtectiveMountType.PINNED]
        for path, mount_type in mounts:
            if mount_type == ProtectiveMountType.PINNED:
                with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    self._pin_directory(path)
        self._create_mounts(self._masks)

    def _pin_directory(self, path: str) -> None:
        """A directory cannot be renamed while it is a mount point at any of its paths."""
        directory = os.open(path, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY)
        status = os.fstat(directory)
        if (status.st_dev, status.st_ino) in self._pinned_directories:
            return os.close(directory)
        self._pinned_directories[status.st_dev, status.st_ino] = directory
        os.mkdir(alias := f"{_ALIAS_DIRECTORY}/{len(self._pinned_directories)}")
        for _ in range(2):  # the first mount creates the second path, and the next covers it
            target = os.open(alias, os.O_PATH)
            linux.bind_mount(directory, target, read_only=True, is_private=True)
            os.close(target)
        return None

    def _create_mounts(self, mounts: list[tuple[str, int]]) -> None:
        if self.inotify_descriptor is not None:
            for directory in {os.path.dirname(path) for path, _ in mounts}:
                with suppress(OSError):
                    linux.watch_new_entries(self.inotify_descriptor, directory)
        for path, mount_type in mounts:
            _ensure_mount(path, mount_type)

    def remount_replaced_paths(self) -> None:
        """Call this when `inotify_descriptor` is readable."""
        assert self.inotify_descriptor is not None
        events = os.read(self.inotify_descriptor, 65536)
        has_lost_events = linux.INOTIFY_OVERFLOW_EVENT in events
        for path, mount_type in *self._masks, *self._mounts:
            # A false match costs only a check, so the events need no parsing.
            if has_lost_events or os.fsencode(os.path.basename(path)) + b"\0" in events:
                with suppress(OSError):
                    _ensure_mount(path, mount_type)


def _mount_alias_directory() -> None:
    """Its parent is read-only and has mode 0, so commands cannot reach what is mounted in it."""
    linux.mount(PIN_DIRECTORY, linux.MS_NOSUID_NODEV_NOEXEC, b"tmpfs")
    os.mkdir(_ALIAS_DIRECTORY)
    linux.mount(_ALIAS_DIRECTORY, linux.MS_NOSUID_NODEV_NOEXEC, b"tmpfs")
    os.chmod(PIN_DIRECTORY, 0)
    linux.mount(
        PIN_DIRECTORY, linux.MS_REMOUNT_BIND | linux.MS_RDONLY | linux.MS_NOSUID_NODEV_NOEXEC
    )


def _ensure_mount(path: str, mount_type: int) -> None:
    try:
        target = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return  # if the zygote cannot open it, no command can
    descriptors = [target]
    try:
        descriptors.append(parent := os.open(os.path.dirname(path), os.O_PATH))
        is_mount_point = linux.read_mount_id(target) != linux.read_mount_id(parent)
        is_read_only = bool(os.fstatvfs(target).f_flag & os.ST_RDONLY)
        if mount_type == ProtectiveMountType.SHADOWED:
            if not is_mount_point:
                _mount_shadow(path, target)
        elif mount_type in (ProtectiveMountType.HIDDEN, ProtectiveMountType.MASKED):
            blank_path = BLANK_DIRECTORY if os.path.isdir(path) else BLANK_FILE
            if mount_type == ProtectiveMountType.MASKED and blank_path == BLANK_FILE:
                blank_path = MASK_DIRECTORY + path
            descriptors.append(source := os.open(blank_path, os.O_PATH))
            if not os.path.sameopenfile(source, target):
                linux.bind_mount(source, target, read_only=True)
        elif not is_read_only and (
            mount_type == ProtectiveMountType.READ_ONLY or not is_mount_point
        ):
            linux.bind_mount(target, target, read_only=mount_type == ProtectiveMountType.READ_ONLY)
    except FileNotFoundError:
        pass  # it was replaced again, which produces another event
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _mount_shadow(path: str, target: int) -> None:
    """Cover `target`, which is `path`, with its private copy, or else make it read-only."""
    directory, name = os.path.split(path)
    source_path, flags = f"{SHADOW_DIRECTORY}/{name}", os.O_DIRECTORY
    if name == SHADOW_MOUNT_NAME:
        source_path = SHADOW_DIRECTORY
    elif name in SHADOW_FILE_NAMES:
        source_path, flags = f"{SHADOW_LINK_DIRECTORY}/{name}", 0
        with suppress(OSError):
            mount_status = os.lstat(f"{directory}/{SHADOW_MOUNT_NAME}")
            if os.path.samestat(mount_status, os.stat(SHADOW_DIRECTORY)):
                source_path = f"{SHADOW_LINK_DIRECTORY}/relative-{name}"
    try:
        source = os.open(source_path, os.O_PATH | os.O_NOFOLLOW | flags)
        try:
            linux.bind_mount(source, target, read_only=False)
        finally:
            os.close(source)
    except OSError:
        linux.bind_mount(target, target, read_only=True)

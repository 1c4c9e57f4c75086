"""Disk checks, syncs and file locks that the gateway and the worker share."""

import fcntl
import os
import secrets
import sys
from functools import cache
from pathlib import Path
from typing import IO
lazy import ctypes

from workbridge.state import SetupError

# New work is refused below this much free space, so that accepted work can still finish.
MIN_FREE_BYTES = 4 * 2**20
# For more files than this, one `sync_filesystem` is faster than an `fsync` of each.
MAX_FSYNC_FILES = 32


def get_free_bytes(path: int | Path) -> int | None:
    """Return the free space on the filesystem of `path`, or None if that reports no size."""
    filesystem = os.statvfs(path)
    return filesystem.f_bavail * filesystem.f_frsize if filesystem.f_blocks else None


def sync_filesystem(descriptor: int) -> None:
    """Make all completed writes to the filesystem of `descriptor` durable."""
    if sys.platform != "linux":
        os.sync()
    elif ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@cache
def get_boot_id() -> str:
    """Return the kernel's boot id. Unsynced writes can have been lost only if it changed."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return secrets.token_hex(16)  # Without an id, treat every restart as a reboot.


def lock_exclusively(path: Path, error_message: str) -> IO[bytes]:
    """Lock `path` until the returned file is closed, or raise `SetupError(error_message)`."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise SetupError(error_message) from None
    return file


def check_format_version(source: object, found_version: int, supported_version: int) -> None:
    """Raise `SetupError`, naming `source`, if a newer release wrote it."""
    if found_version > supported_version:
        raise SetupError(
            f"{source} was written by a newer Workbridge (format {found_version}; this one reads "
            f"up to {supported_version}) and was left untouched. Upgrade Workbridge."
        )


def overwrite_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`, or leave the file as it was. A new file has mode 0600."""
    # In place: a rename would detach the mount that hides the file in running sandboxes.
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
        original_content = file.read()
        try:
            _write_content(file.fileno(), content)
        except OSError:
            _write_content(file.fileno(), original_content)
            raise


def _write_content(descriptor: int, content: bytes) -> None:
    offset = 0
    while offset < len(content):
        offset += os.pwrite(descriptor, content[offset:], offset)
    os.ftruncate(descriptor, len(content))
    os.fsync(descriptor)

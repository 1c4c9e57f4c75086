"""Checks the free space and inodes of the state directory's disk."""

import os
from collections.abc import Iterator

from workbridge.disk import MIN_FREE_BYTES
from workbridge.limits.disk_reserve import WORKING_INODES
from workbridge.state import get_state_directory
from workbridge.worker.sandbox.backends.checks import Finding


def check_state_disk() -> Iterator[Finding]:
    """Yield a finding only if the disk is full."""
    directory = get_state_directory()
    if not directory.exists():
        return
    filesystem = os.statvfs(directory)
    free_bytes = filesystem.f_bavail * filesystem.f_frsize
    if filesystem.f_blocks and free_bytes < MIN_FREE_BYTES:
        amount = f"{free_bytes // 1024} KiB"
    elif filesystem.f_files and filesystem.f_favail <= WORKING_INODES:
        amount = f"{filesystem.f_favail} inodes"
    else:
        return
    yield Finding(
        "failed",
        "disk",
        f"The disk of {directory} is full ({amount} free). It holds the /tmp and HOME of commands, "
        "in */*/sandboxes. Delete files, for example with `workbridge exec -- 'rm -r /tmp/*'`.",
    )

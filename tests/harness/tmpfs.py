"""A small file system that a test can fill without affecting the host's disk."""

import os
import subprocess
from pathlib import Path

# The process lasts until its stdin closes. libfaketime leaves files in /dev/shm if it is killed.
MOUNT_SCRIPT = (
    'cd "$0" && mount -t tmpfs -o "$1",mode=700 small "$0" && cp -a . "$0" '
    "&& mount -t tmpfs -o size=1m small /dev/shm && cd / && echo mounted && exec cat"
)


class Tmpfs:
    """A tmpfs over `mount_point`, in a mount namespace that outlasts the processes that use it.

    It has the mount options `options`, and starts with a copy of the files in `mount_point`.
    `prefix` runs a program in the namespace, and `path` reaches the tmpfs from outside.
    """

    def __init__(self, mount_point, options):
        self.mount_point = mount_point
        mount_point.mkdir(exist_ok=True)
        unshare = ("unshare", "--map-root-user", "--mount")
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-c", MOUNT_SCRIPT, mount_point, options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"mounted\n"
        pid = self._holder.pid
        self.prefix = ("nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials")
        self.path = Path(f"/proc/{pid}/root{mount_point}")

    @property
    def free_bytes(self):
        status = os.statvfs(self.path)
        return status.f_bavail * status.f_frsize

    def close(self):
        self._holder.communicate()

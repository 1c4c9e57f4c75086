"""Decides which Unix sockets in the mounted directories commands may connect to."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from workbridge.worker.sandbox.file_view import FileView, MountAccess

_PATH_COLUMN = 7  # in /proc/net/unix


def list_allowed_socket_paths(view: FileView) -> list[Path]:
    """Return the writable paths of `view`, and the sockets that it names one by one."""
    return [
        path
        for path, access in view.rules.items()
        if access is MountAccess.WRITE or (access is MountAccess.READ and path.is_socket())
    ]


def find_exposed_sockets(view: FileView) -> Iterator[Path]:
    """Yield the host's present sockets in the read-only directories of `view`.

    Hiding them needs no Landlock, and also works beneath a writable directory such as HOME.
    """
    with suppress(OSError):
        lines = Path("/proc/net/unix").read_bytes().split(b"\n")
        rows = (line.split(None, _PATH_COLUMN) for line in lines)
        for name in {row[_PATH_COLUMN] for row in rows if len(row) > _PATH_COLUMN}:
            if name.startswith(b"/"):
                path = Path(os.fsdecode(os.path.realpath(name)))
                is_read_only = view.get_access(path) is MountAccess.READ
                if is_read_only and path not in view.rules and path.is_socket():
                    yield path

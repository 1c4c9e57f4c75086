"""The object directories that a repository borrows, as after `git clone --shared`."""

import os
from collections.abc import Iterable
from pathlib import Path

from workbridge.worker.sandbox.file_view import FileView
from workbridge.worker.sandbox.git import layout

ALTERNATES_FILE = "info/alternates"
"""Relative to an object directory."""

_MAX_DEPTH = 6  # git's limit


def parse_alternates(object_directory: Path, content: bytes) -> list[Path]:
    """Return the normalized paths that `content`, the file of `object_directory`, lists."""
    return [
        Path(os.path.normpath(object_directory / os.fsdecode(line)))
        for line in content.partition(b"\0")[0].split(b"\n")
        if line and not line.startswith(b"#")
    ]


def add_alternates(view: FileView, object_directory: Path, depth: int = 0) -> None:
    """Add what `object_directory` borrows to `view`, unless a command may have written the list."""
    path = (object_directory / ALTERNATES_FILE).resolve()
    if depth < _MAX_DEPTH and not (view.is_tainted(object_directory) or view.is_tainted(path)):
        content = layout.read_small_file(path) or b""
        add_object_directories(view, parse_alternates(path.parent.parent, content), depth + 1)


def add_object_directories(view: FileView, directories: Iterable[Path], depth: int = 0) -> None:
    """Make `directories`, which the owner has configured, and what they borrow readable."""
    for directory in directories:
        view.watch_path(directory)
        if os.path.isdir(directory / "pack"):
            view.add_paths([directory])
            if directory.resolve() in view.rules:  # otherwise it has a tainted symlink
                add_alternates(view, directory.resolve(), depth)

"""The size of the local terminal."""

import os
from contextlib import suppress

DEFAULT_SIZE = (80, 24)


def get_terminal_size() -> tuple[int, int]:
    """Return the columns and rows. Unlike `shutil`, this ignores COLUMNS, which can be stale."""
    for descriptor in 0, 1, 2:
        with suppress(OSError):
            if all(size := os.get_terminal_size(descriptor)):
                return size.columns, size.lines
    return DEFAULT_SIZE

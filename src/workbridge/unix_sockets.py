"""Addresses for Unix sockets whose paths exceed the 107 bytes of `sun_path`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def open_socket_address(path: Path) -> Iterator[str]:
    """Yield an address for `bind` or `connect` that refers to `path` inside the block."""
    descriptor = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}" if sys.platform == "linux" else str(path)
    finally:
        os.close(descriptor)

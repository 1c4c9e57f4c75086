"""Runs the event loop of a process that Workbridge owns."""

import gc
from collections.abc import Coroutine
from typing import Any

try:
    from uvloop import run
except ImportError:  # Windows
    from asyncio import run

_MMAP_THRESHOLD_BYTES = 8 * 2**20


def run_event_loop[T](main: Coroutine[Any, Any, T]) -> T:
    """Run `main` to completion, on uvloop where that exists."""
    # Freeing this raises glibc's dynamic thresholds (mallopt(3)). Otherwise the buffers of a
    # stream would be returned to the kernel and faulted in again, message after message.
    bytes(_MMAP_THRESHOLD_BYTES)
    gc.freeze()  # Modules never become garbage, so collections can skip them.
    return run(main)

"""The deadline of a file tool. A thread cannot be interrupted, so its code polls the deadline."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice

from workbridge.protocol.errors import Failure

# LibreChat waits 30 s for a file tool.
TIME_LIMIT_SECONDS = 20
_ITEMS_PER_CHECK = 1024


class TimeBudget:
    """Expires `TIME_LIMIT_SECONDS` after its creation."""

    def __init__(self, timeout_code: str, advice: str) -> None:
        """`timeout_code` and `advice` are the error code and the end of the timeout's message."""
        self._timeout_code = timeout_code
        self._advice = advice
        self._deadline = time.monotonic() + TIME_LIMIT_SECONDS

    def expire(self) -> None:
        """Make the next `check_deadline` raise. Any thread may call this."""
        self._deadline = 0

    def check_deadline(self) -> None:
        if time.monotonic() >= self._deadline:
            message = f"Stopped at the limit of {TIME_LIMIT_SECONDS} s; {self._advice}"
            raise Failure(self._timeout_code, message)

    def iterate[T](self, items: Iterable[T]) -> Iterator[T]:
        """Yield `items`, and periodically check the deadline and release the GIL.

        Use it in loops without system calls, during which each wake-up of the event loop would
        otherwise wait for the interpreter's switch interval of 5 ms.
        """
        remaining_items = iter(items)
        for batch_index, first_item in enumerate(remaining_items):
            if batch_index:
                time.sleep(0)  # releases the GIL
            self.check_deadline()
            yield first_item
            yield from islice(remaining_items, _ITEMS_PER_CHECK)

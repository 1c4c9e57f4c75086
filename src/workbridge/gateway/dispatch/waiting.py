"""The gateway's two waiting loops: for a condition to hold, and for the store to recover."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from workbridge import logs
from workbridge.gateway.dispatch.notifier import Watch
from workbridge.gateway.store.database import StoreError
from workbridge.protocol.errors import Failure

STORE_RETRY_SECONDS = 0.25


async def wait_until[T](
    watch: Watch,
    check: Callable[[], Awaitable[T]],
    timeout: float = math.inf,
    poll_interval: float = math.inf,
) -> T:
    """Call `check` until its result is truthy or `timeout` seconds pass. Return the last result.

    `check` runs immediately, after every change that `watch` reports, at least every
    `poll_interval` seconds, and at the timeout. This function enters and exits `watch`.
    """
    deadline = time.monotonic() + timeout
    with watch:
        while True:
            remaining = deadline - time.monotonic()
            if (result := await check()) or remaining <= 0:
                return result
            await watch.wait(min(remaining, poll_interval))


def schedule_recheck(watch: Watch, error: StoreError) -> None:
    """Have `wait_until` repeat a check that raised `error`. A store's recovery is not published."""
    logs.log_event("store_failed", logging.DEBUG, cause=error)
    watch.limit_next_wait(STORE_RETRY_SECONDS)


async def retry_store_call[T](
    call: Callable[[], Awaitable[T]], timeout: float = math.inf, retry_unknown_outcome: bool = False
) -> T:
    """Repeat `call`, which must be idempotent, while it raises `StoreError`. Return its result.

    With `retry_unknown_outcome`, a `Failure` whose outcome is unknown is retried too. Raise
    `TimeoutError` if an attempt fails after `timeout` seconds. No attempt is interrupted.
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            return await call()
        except StoreError as error:
            logs.log_event("store_failed", logging.DEBUG, cause=error)
        except Failure as failure:
            if not retry_unknown_outcome or failure.spec.outcome != "unknown":
                raise
        if time.monotonic() >= deadline:
            raise TimeoutError(f"the store was unavailable for {timeout:g} s")
        await asyncio.sleep(STORE_RETRY_SECONDS)

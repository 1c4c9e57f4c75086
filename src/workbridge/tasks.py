"""asyncio helpers: owned background tasks, deferred batches, and ways to wait."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from workbridge.logs import logger


class BackgroundTasks:
    """Tasks that one object owns. Unlike in a `TaskGroup`, a task's exception is only logged."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("background task failed", exc_info=error)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def wait(self, timeout: float | None = None) -> None:
        """Wait until the current tasks are done, or for `timeout` seconds."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def close(self) -> None:
        """Cancel all tasks and wait until they are done."""
        self.cancel()
        await self.wait()


class Batcher[T]:
    """Passes items to `consume` in batches, `delay` seconds after a batch's first item.

    It takes bookkeeping off a request's path: the response is sent before `consume` runs.
    """

    def __init__(self, consume: Callable[[list[T]], None], delay: float = 0.005) -> None:
        self._consume = consume
        self._delay = delay
        self._batch: list[T] = []

    def add(self, item: T) -> None:
        if not self._batch:
            asyncio.get_running_loop().call_later(self._delay, self.flush)
        self._batch.append(item)

    def flush(self) -> None:
        batch, self._batch = self._batch, []
        if batch:
            self._consume(batch)


async def wait_for_event(event: asyncio.Event, timeout: float | None) -> bool:
    """Return True once `event` is set, or False after `timeout` seconds."""
    try:
        async with asyncio.timeout(timeout):
            await event.wait()
    except TimeoutError:
        return False
    return True


async def wait_readable(descriptor: int) -> None:
    """Return once a read from `descriptor` would not block."""
    loop = asyncio.get_running_loop()
    readable = loop.create_future()
    loop.add_reader(descriptor, lambda: None if readable.done() else readable.set_result(None))
    try:
        await readable
    finally:
        loop.remove_reader(descriptor)


async def wait_for_first[T](*coroutines: Coroutine[Any, Any, T]) -> T:
    """Run `coroutines` until one finishes, cancel the others and return the winner's result.

    If several finish in the same iteration of the event loop, the earliest argument wins. An
    exception from any of them is raised instead.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return next(task for task in tasks if task in done).result()

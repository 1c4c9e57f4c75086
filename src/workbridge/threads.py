"""Runs blocking functions in threads, with two guarantees that `asyncio.to_thread` lacks.

A call that fails for lack of a thread never runs. A shared `ThreadPoolExecutor` queues the call
before it starts a thread, so it would run later, after its caller has reported a failure and
released its lock. Here a call is queued only for a thread that is already running.

A cancelled caller waits for the function to return. Otherwise it could close a descriptor that
the function still uses, whose number the kernel then assigns to another file.
"""

import asyncio
import errno
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self

_MAX_IDLE_THREADS = 16
_idle_threads: list[_CallThread] = []


class ThreadUnavailableError(OSError):
    """The process limit is exhausted. The function has not run, and never will."""

    def __init__(self) -> None:
        super().__init__(errno.EAGAIN, "no thread can be started: the process limit is reached")


class _UncancellableFuture[T](asyncio.Future[T]):
    """A task that awaits it and is cancelled gets `CancelledError` only once it is done."""

    def cancel(self, msg: object = None) -> bool:
        return False


class _CallThread:
    """Runs calls in order. A hand-off takes no lock and one turn of the event loop."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None]
        self._calls = SimpleQueue()
        self._submitted_count = self._completed_count = 0
        try:
            threading.Thread(target=self._serve_calls, name="workbridge", daemon=True).start()
        except RuntimeError:
            raise ThreadUnavailableError from None

    @property
    def is_idle(self) -> bool:
        return self._completed_count == self._submitted_count

    def submit_call[T](self, function: Callable[[], T], future: asyncio.Future[T]) -> None:
        self._submitted_count += 1
        self._calls.put((function, future))

    def stop(self) -> None:
        """Let the thread end after the calls that were submitted."""
        self._calls.put(None)

    def _serve_calls(self) -> None:
        while call := self._calls.get():
            self._run_call(*call)
            del call  # An idle thread must not keep the result alive.

    def _run_call(self, function: Callable[[], Any], future: asyncio.Future[Any]) -> None:
        try:
            set_outcome, outcome = future.set_result, function()
        except BaseException as error:
            set_outcome, outcome = future.set_exception, error
        self._completed_count += 1
        with suppress(RuntimeError):  # The loop of an abandoned call may be closed.
            future.get_loop().call_soon_threadsafe(lambda: future.done() or set_outcome(outcome))


class ReservedThread:
    """A running thread for a sequence of calls, none of which can fail for lack of a thread."""

    def __init__(self) -> None:
        """Raises `ThreadUnavailableError`."""
        try:
            self._thread = _idle_threads.pop()
        except IndexError:
            self._thread = _CallThread()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        if self._thread.is_idle and len(_idle_threads) < _MAX_IDLE_THREADS:
            _idle_threads.append(self._thread)
        else:
            self._thread.stop()

    async def run[T](self, function: Callable[[], T], *, abandon_on_cancel: bool = False) -> T:
        """Call `function`. A cancellation is raised only after `function` has returned.

        With `abandon_on_cancel` it is raised at once. That is safe only for a function that has
        no effects and shares no descriptor with its caller.
        """
        return await self.submit(function, abandon_on_cancel=abandon_on_cancel)

    def submit[T](
        self, function: Callable[[], T], *, abandon_on_cancel: bool = False
    ) -> asyncio.Future[T]:
        """Queue `function` after the earlier calls. Awaiting the result completes a `run`."""
        future: asyncio.Future[T]
        future = asyncio.Future() if abandon_on_cancel else _UncancellableFuture()
        self._thread.submit_call(function, future)
        return future


async def run_in_thread[T](function: Callable[[], T], *, abandon_on_cancel: bool = False) -> T:
    """Make one call as `ReservedThread.run` does. Raises `ThreadUnavailableError`."""
    with ReservedThread() as thread:
        return await thread.run(function, abandon_on_cancel=abandon_on_cancel)


async def run_to_completion[T](future: asyncio.Future[T]) -> T:
    """Await `future` without ever cancelling it.

    A cancellation is raised once `future` is done, and replaces its result or exception.
    """
    try:
        # `asyncio.shield` would log an exception that follows a cancellation as unhandled.
        await asyncio.wait([future])
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        if not future.cancelled():
            future.exception()  # marks it as retrieved
        raise
    return future.result()


def stop_idle_threads() -> None:
    """End the threads that are kept for reuse. A later call starts a new one."""
    while _idle_threads:
        _idle_threads.pop().stop()

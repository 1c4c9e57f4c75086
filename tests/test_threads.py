"""A call that gets no thread never runs, and a cancelled caller waits for its call."""

import asyncio
import gc
import threading

import pytest

from workbridge.threads import (
    ReservedThread,
    ThreadUnavailableError,
    run_in_thread,
    stop_idle_threads,
)


def fail_to_start(_thread):
    raise RuntimeError("can't start new thread")


async def test_a_call_that_gets_no_thread_does_not_run_with_a_later_call(monkeypatch):
    calls = []
    stop_idle_threads()
    with monkeypatch.context() as patch, pytest.raises(ThreadUnavailableError):
        patch.setattr(threading.Thread, "start", fail_to_start)
        await run_in_thread(lambda: calls.append("rejected"))
    await run_in_thread(lambda: calls.append("later"))
    assert calls == ["later"]


async def test_a_reserved_thread_runs_every_call_while_no_thread_can_start(monkeypatch):
    with ReservedThread() as thread:
        monkeypatch.setattr(threading.Thread, "start", fail_to_start)
        thread_ids = {await thread.run(threading.get_ident) for _ in range(3)}
    assert len(thread_ids) == 1 and threading.get_ident() not in thread_ids


@pytest.mark.parametrize("abandon_on_cancel", [False, True])
async def test_a_cancelled_caller_waits_unless_it_abandons_the_call(abandon_on_cancel, caplog):
    entered, released = threading.Event(), threading.Event()

    def block_and_fail():
        entered.set()
        released.wait(60)
        raise OSError("raised after the cancellation")

    task = asyncio.create_task(run_in_thread(block_and_fail, abandon_on_cancel=abandon_on_cancel))
    await asyncio.to_thread(entered.wait, 60)
    for _ in range(2):
        task.cancel()
        await run_in_thread(int)  # must not be queued behind the blocked call
    assert task.done() == abandon_on_cancel
    released.set()
    await asyncio.wait([task])
    assert task.cancelled()
    del task
    gc.collect()
    assert not caplog.records

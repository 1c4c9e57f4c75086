"""Tracks every operation from its `Start` frame until the gateway has acknowledged its report.

The gateway schedules operations. The registry runs each one that it receives, but never the same
id twice, and declines a start that is stale or that conflicts with a running operation's lock.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from workbridge import logs
from workbridge.clock import get_boottime
from workbridge.protocol.claims import Pool
from workbridge.protocol.control import RunningOperation
from workbridge.protocol.link import frames
from workbridge.protocol.operation_types import summarize_work
from workbridge.protocol.results import ToolResult
from workbridge.protocol.work import Work
from workbridge.state import is_state_directory_lost, make_private_directory
from workbridge.worker.link.connection import OperationControlFrame
from workbridge.worker.link.session import LinkSession
from workbridge.worker.operations.journal import Journal
from workbridge.worker.operations.operation import OperationPhase, Report, WorkerOperation
from workbridge.worker.operations.reports import (
    SHUTTING_DOWN,
    STATE_LOST,
    build_error_report,
    build_unknown_outcome_report,
)

_MAX_SUMMARY_LENGTH = 120

type RunOperation = Callable[[WorkerOperation, frames.Start], Coroutine[Any, Any, ToolResult]]


class OperationRegistry:
    def __init__(self, worker_directory: Path, run_operation: RunOperation) -> None:
        """`worker_directory` holds the journal and the spool."""
        self._run_operation = run_operation
        self._journal = Journal(worker_directory / "journal.jsonl")
        self._spool_directory = make_private_directory(worker_directory / "spool")
        self._retained: dict[str, WorkerOperation] = {}
        """The operations that are active, or whose report the gateway may not have."""
        self._tasks: dict[WorkerOperation, asyncio.Task[None]] = {}
        self._encoded_work: dict[WorkerOperation, bytes] = {}
        """The request of each operation in `_tasks`."""
        self._session: LinkSession | None = None
        self._is_draining = False
        self._state_changed = asyncio.Event()
        self._recover_operations()

    def _recover_operations(self) -> None:
        """Retain what a previous process journalled, and delete all other spool files."""
        for operation_id, entry in self._journal.entries.items():
            operation = self._retained[operation_id] = WorkerOperation(
                operation_id, entry.claim, self._journal, self._spool_directory
            )
            operation.recover(
                entry.report
                or build_unknown_outcome_report(operation_id, "The worker was killed while it ran")
            )
        for path in self._spool_directory.iterdir():
            if path.stem not in self._retained:
                path.unlink()

    @property
    def incarnation(self) -> str:
        return self._journal.incarnation

    @property
    def running_count(self) -> int:
        """The number of operations that have not finished."""
        return len(self._tasks)

    def list_running(self) -> list[RunningOperation]:
        """Describe the operations that have not finished, for the worker's owner."""
        return [
            RunningOperation(
                operation.id,
                str(operation.claim.key),
                _summarize_encoded_work(work),
                operation.cancel_requested,
            )
            for operation, work in self._encoded_work.items()
        ]

    def list_retained(self) -> list[frames.RetainedOperation]:
        return [
            frames.RetainedOperation(operation.id, operation.claim, operation.is_journalled)
            for operation in self._retained.values()
        ]

    def attach_session(self, session: LinkSession) -> None:
        self._session = session
        for operation in list(self._retained.values()):
            if operation.id not in session.hello_ack.resume and not operation.report:
                logs.log_event(
                    "operation_unknown_to_gateway",
                    logging.WARNING,
                    id=operation.id,
                    reason="the gateway has no unfinished record of it, so it is being cancelled; "
                    "the gateway's database may have been restored from a backup",
                )
            operation.set_session(session)
            self._release_if_reported(operation)

    def detach_session(self) -> None:
        self._session = None
        for operation in list(self._retained.values()):
            operation.set_session(None)
            if operation.claim.pool is Pool.READ:  # The gateway starts it again.
                del self._retained[operation.id]
                operation.request_cancel()
        self._state_changed.set()

    def handle_frame(self, frame: OperationControlFrame) -> None:
        match frame:
            case frames.Start():
                self._handle_start(frame)
            case frames.ResultsAck():
                self._handle_results_ack(frame.ids)
            case frames.Cancel() if frame.id in self._retained:
                self._retained[frame.id].request_cancel()
            case frames.RpcResponse() if frame.id in self._retained:
                self._retained[frame.id].handle_rpc_response(frame)

    def _handle_start(self, start: frames.Start) -> None:
        assert self._session
        self._session.last_start = start.id, time.monotonic()
        if start.id in self._retained:
            logs.log_event("start_repeated", logging.ERROR, id=start.id)
        elif reason := self._find_decline_reason(start, self._session):
            self._session.link.send(frames.Declined(start.id, start.attempt, reason))
        else:
            operation = self._retained[start.id] = WorkerOperation(
                start.id,
                start.claim,
                self._journal,
                self._spool_directory,
                start.attempt,
                start.via,
            )
            operation.set_session(self._session)
            self._encoded_work[operation] = start.work
            self._tasks[operation] = asyncio.create_task(self._run_and_report(operation, start))

    def _find_decline_reason(self, start: frames.Start, session: LinkSession) -> str | None:
        if self._is_draining:
            return STATE_LOST if is_state_directory_lost() else SHUTTING_DOWN
        is_stale = get_boottime() - start.clock > frames.MAX_MISSED_PINGS * session.ping_interval
        if is_stale or start.epoch != session.hello_ack.epoch:
            return "the start frame was stale when it arrived"
        for other in self._tasks if start.claim.takes_lock else ():
            if other.claim.conflicts_with(start.claim):
                logs.log_event(
                    "start_for_held_key",
                    logging.ERROR,
                    id=start.id,
                    key=start.claim.key,
                    via=start.via,
                    held_by=other.id,
                    held_via=other.via,
                )
                return "another operation still holds its workspace's lock"
        return None

    async def _run_and_report(self, operation: WorkerOperation, start: frames.Start) -> None:
        report: Report
        try:
            operation.bind_task(self._tasks[operation])
            result = await self._run_operation(operation, start)
            report = frames.Finished(operation.id, result, cancelled=operation.cancel_requested)
        except (Exception, asyncio.CancelledError) as error:
            report = build_error_report(operation, error)
        del self._tasks[operation], self._encoded_work[operation]
        operation.finish(report)
        self._release_if_reported(operation)
        self._state_changed.set()

    def _release_if_reported(self, operation: WorkerOperation) -> None:
        """Drop an operation that had no effect, once its report is sent.

        It needs no `ResultsAck`: if the report is lost, the gateway starts the operation again.
        """
        is_reported = self._session and operation.report and not operation.is_journalled
        if is_reported and self._retained.get(operation.id) is operation:
            del self._retained[operation.id]

    def _handle_results_ack(self, operation_ids: list[str]) -> None:
        finished_ids = [
            operation_id
            for operation_id in operation_ids
            if operation_id in self._retained and self._retained[operation_id].report
        ]
        for operation_id in finished_ids:
            self._retained.pop(operation_id).delete_output()
        with suppress(OSError):  # A later process then reports them again, and gets another ack.
            self._journal.remove_entries(finished_ids)
        self._state_changed.set()

    def start_draining(self) -> None:
        """Decline every later start, and the suspended operations, which cannot run here."""
        self._is_draining = True
        for operation, task in self._tasks.items():
            if operation.phase is OperationPhase.SUSPENDED:
                task.cancel()

    def cancel_all(self) -> None:
        for operation in self._tasks:
            operation.request_cancel()

    def cancel_detached(self) -> None:
        """Cancel the detached commands and the jobs, which may never end on their own."""
        for operation in self._tasks:
            if operation.claim.pool is Pool.DETACHED:
                operation.request_cancel()

    async def wait_until_idle(self) -> None:
        await self._wait_until(lambda: not self._tasks)

    async def wait_until_acknowledged(self) -> None:
        """Return once no operation is retained, or there is no link to acknowledge one."""
        await self._wait_until(lambda: not self._retained or not self._session)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._state_changed.clear()
            await self._state_changed.wait()

    async def close(self) -> None:
        await asyncio.sleep(0)  # A task that is cancelled before its first step reports nothing.
        for task in self._tasks.values():
            task.cancel()
        await self.wait_until_idle()
        self._journal.close()


def _summarize_encoded_work(encoded_work: bytes) -> str:
    try:
        return summarize_work(msgspec.json.decode(encoded_work, type=Work))[:_MAX_SUMMARY_LENGTH]
    except msgspec.DecodeError:  # The operation is about to fail for that reason.
        return ""

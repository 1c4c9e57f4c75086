"""Jobs: detached operations that a command starts, and that later commands read or cancel.

These are RPC handlers. `requester` is the operation of the command that runs `job`, and it can
access only the jobs with its own principal, worker and checkout.
"""

import math

import msgspec

from workbridge import clock
from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.dispatch.notifier import ChangeNotifier
from workbridge.gateway.dispatch.waiting import wait_until
from workbridge.gateway.operations.admission import AdmissionRequest
from workbridge.gateway.operations.service import OperationService
from workbridge.gateway.operations.views import get_page_range
from workbridge.gateway.settings import HOUR_MS, GatewaySettings
from workbridge.gateway.store import Store
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.errors import ErrorBody, Failure
from workbridge.protocol.lifecycle import STATES, Status
from workbridge.protocol.link.rpc import CancelJob, JobInfo, JobPage, MarkRead, ReadJob, StartJob
from workbridge.protocol.work import RunJob

VIA_JOB = "job"
QUEUE_WAIT_SECONDS = 24 * HOUR_MS / 1000
MAX_LISTED_FINISHED = 20
MAX_LISTED_UNFINISHED = 500

_UNFINISHED_STATUSES: tuple[Status, ...] = ("queued", "dispatched", "running")
_FINISHED_STATUSES: tuple[Status, ...] = ("lost", "completed", "failed", "cancelled")


def _build_job_filter(requester: OperationRecord) -> dict[str, str]:
    """Return the column values of the jobs that `requester` may access."""
    columns = ("principal", "worker_id", "workspace_id", "instance", "worktree")
    return {"via": VIA_JOB} | {column: getattr(requester, column) for column in columns}


def _build_job_info(job: OperationRecord) -> JobInfo:
    duration = (job.finished_at or clock.get_time()) - job.started_at if job.started_at else 0.0
    error = msgspec.json.decode(job.error, type=ErrorBody).error if job.error else None
    return JobInfo(job.id, STATES[job.status], job.summary, duration, job.ending, error)


class JobService:
    def __init__(
        self,
        settings: GatewaySettings,
        store: Store,
        notifier: ChangeNotifier,
        operations: OperationService,
    ) -> None:
        self._settings = settings
        self._store = store
        self._notifier = notifier
        self._operations = operations

    async def start_job(self, requester: OperationRecord, call: StartJob) -> str:
        """Queue a job and return its id. A repeated `call.launch` returns the same job."""
        max_timeout_ms = self._settings.max_operation_timeout_ms
        if (call.timeout_ms or 0) > max_timeout_ms:
            raise Failure("BAD_REQUEST", f"--timeout may be {max_timeout_ms / 1000:g}s at most.")
        try:
            work = RunJob(
                protocol_version=1,
                workspace_id=requester.workspace_id,
                workspace_instance_id=requester.instance or msgspec.UNSET,
                worktree=requester.worktree or msgspec.UNSET,
                command=call.command,
                timeout_ms=call.timeout_ms or min(HOUR_MS, max_timeout_ms),
                detached=True,
                launch=call.launch,
            )
        except ValueError as error:
            raise Failure("BAD_REQUEST", str(error)) from None
        caller = Caller(requester.principal, requester.worker_id, user_name=requester.user_name)
        idempotency_key = f"job\t{call.launch}"  # A key from an HTTP request cannot contain a tab.
        job = await self._operations.submit(
            AdmissionRequest(caller, work, VIA_JOB, QUEUE_WAIT_SECONDS, idempotency_key)
        )
        await self._store.database.sync()
        return job.id

    async def read_output(self, requester: OperationRecord, call: ReadJob) -> JobPage:
        """Return a page of output from `call.cursor`, or else from the job's stored cursor.

        With `call.block`, first wait until there is such output or the job has ended.
        """
        job = await self._get_job(requester, call.job)
        cursor = (
            await self._store.programs.get_job_cursor(job.id)
            if call.cursor is None
            else call.cursor
        )

        async def read_page() -> JobPage | None:
            nonlocal job
            job = await self._operations.refresh(job)
            # The state is read first: if it is final, all the output is stored.
            job_info, has_ended = _build_job_info(job), job.ended
            output_end = await self._operations.get_output_end(job)
            if call.block and not has_ended and output_end <= cursor:
                return None
            chunks = await self._store.output.read_page(job.id, cursor, output_end)
            start, end = get_page_range(chunks, cursor, output_end)
            return JobPage(job_info, chunks, start - cursor, end, output_end)

        watch = self._notifier.watch_operation(job.id)
        page = await wait_until(watch, read_page, math.inf, self._settings.request_budget_seconds)
        assert page
        return page

    async def mark_read(self, requester: OperationRecord, call: MarkRead) -> None:
        job = await self._get_job(requester, call.job)
        await self._store.programs.advance_job_cursor(job.id, call.cursor)

    async def cancel_job(self, requester: OperationRecord, call: CancelJob) -> JobInfo:
        """Cancel a job, and wait up to the request budget for it to end."""
        await self._get_job(requester, call.job)
        await self._operations.cancel(call.job)
        job = await self._get_job(requester, call.job)
        return _build_job_info(
            await self._operations.wait(job, self._settings.request_budget_seconds)
        )

    async def list_jobs(self, requester: OperationRecord) -> list[JobInfo]:
        """Return the unfinished and the most recent finished jobs, newest first."""
        store, job_filter = self._store.operations, _build_job_filter(requester)
        rows = await store.list_page(job_filter, _UNFINISHED_STATUSES, None, MAX_LISTED_UNFINISHED)
        rows += await store.list_page(job_filter, _FINISHED_STATUSES, None, MAX_LISTED_FINISHED)
        jobs = {job.id: job for job in rows}  # A job may have ended between the two queries.
        return [_build_job_info(jobs[job_id]) for job_id in sorted(jobs, reverse=True)]

    async def _get_job(self, requester: OperationRecord, job_id: str) -> OperationRecord:
        job, job_filter = await self._store.operations.get(job_id), _build_job_filter(requester)
        if not job or any(getattr(job, column) != value for column, value in job_filter.items()):
            raise Failure("UNKNOWN_RESOURCE", f"You have no job {job_id} here; see `job list`.")
        return job

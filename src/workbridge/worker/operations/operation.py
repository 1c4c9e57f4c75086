"""One operation on the worker: its phase, and the frames that report it to the gateway.

An operation outlives links, so it keeps whatever it must send again after a reconnection.

Most operations end within a few milliseconds. The `Started` frame and the output are therefore
deferred at first, and an operation that ends in time sends one `Finished` frame and creates no
spool file. That saves about a fifth of a short command's CPU time.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from workbridge.protocol.claims import Claim
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import KIB
from workbridge.protocol.link import frames
from workbridge.protocol.output import OutputChunk, OutputRetention, Stream
from workbridge.protocol.results import ChangeCounts
from workbridge.worker.history.service import OperationRecording
from workbridge.worker.link.session import LinkSession
from workbridge.worker.operations.journal import Journal
from workbridge.worker.operations.output_readers import OutputReaders
from workbridge.worker.operations.output_sender import OutputSender
from workbridge.worker.operations.spool import Spool

STARTED_FRAME_DELAY_SECONDS = 0.01
# Most commands print just before they exit, so the first output does not end the deferral at once.
FIRST_OUTPUT_DELAY_SECONDS = 0.003
MAX_DEFERRED_OUTPUT_BYTES = 32 * KIB

_NO_RETENTION = OutputRetention(0, 0)

type Report = frames.Finished | frames.Declined


class OperationPhase(Enum):
    """Phases follow in this order, and may be skipped. Only `rollback_start` goes back."""

    PREPARING = auto()
    """It has had no effect, and a cancel request cancels its task. A read ends in this phase."""
    SUSPENDED = auto()
    """It waits for its checkout, and the gateway has released its slot. It can only finish."""
    JOURNALLED = auto()
    """It is in the journal and may have had effects. A cancel request is ignored."""
    SHELL_STARTED = auto()
    """No error may claim that nothing ran. A cancel request terminates the running command."""
    FINISHED = auto()
    """`report` is set."""


class WorkerOperation:
    def __init__(
        self,
        operation_id: str,
        claim: Claim,
        journal: Journal,
        spool_directory: Path,
        attempt: int = 0,
        via: str = "",
    ) -> None:
        """`attempt` and `via` come from its `Start` frame. A recovered operation has neither."""
        self.id = operation_id
        self.claim = claim
        self.attempt = attempt
        self.via = via
        self.phase = OperationPhase.PREPARING
        self.cancel_requested = False
        """A cancel request was accepted. This is independent of the phase."""
        self.report: Report | None = None
        self.recording: OperationRecording | None = None
        """Set for a mutating operation, unless history is off."""
        self.principal = ""
        """Set once it runs."""
        self.changes: ChangeCounts | None = None
        self.should_report_lane_git = False
        self.readers = OutputReaders()
        self._journal = journal
        self._spool_directory = spool_directory
        self._on_cancel: Callable[[], object] | None = _do_nothing
        """None while a cancel request is ignored."""
        self._suspension: frames.Suspended | None = None
        """Set while it waits for its checkout."""
        self._session: LinkSession | None = None
        self._retention = _NO_RETENTION
        self._deferred_output: list[OutputChunk] | None = []
        """None once deferral has ended."""
        self._deferral_timer: asyncio.TimerHandle | None = None
        self._output_sender: OutputSender | None = None
        self._rpc_count = 0
        self._pending_rpcs: dict[
            int, tuple[frames.RpcRequest, asyncio.Future[frames.RpcResponse]]
        ] = {}

    @property
    def is_journalled(self) -> bool:
        """Whether it may have had effects. Unlike the phase, this stays true when it finishes."""
        return self.id in self._journal.entries

    def bind_task(self, task: asyncio.Task[None]) -> None:
        """Let a cancel request cancel `task`, or raise `CancelledError` if one has arrived.

        `task` itself calls this, because a task that is cancelled before its first step never runs
        and so could not report.
        """
        if self.cancel_requested:
            raise asyncio.CancelledError
        self._on_cancel = task.cancel

    def suspend_if_supported(self, *, for_snapshot: bool = False) -> None:
        """Record that it waits for its checkout, and send `Suspended` if the gateway accepts it."""
        if not self._suspension:
            self._suspension = frames.Suspended(self.id, self.attempt, for_snapshot)
            self._send_suspended_frame()

    def stop_waiting(self) -> None:
        """Record that its checkout is ready, so that a later link does not suspend it."""
        self._suspension = None

    def journal_start(self) -> None:
        """Enter `JOURNALLED`, or raise `Failure`. This must precede the first effect."""
        try:
            self._journal.append_start(self.id, self.claim)
        except OSError as error:
            cause = f"The worker cannot write its journal ({error.strerror})"
            raise Failure("STORE_UNAVAILABLE", f"{cause}. Nothing ran; free some space.") from None
        self.phase, self._on_cancel = OperationPhase.JOURNALLED, None

    def rollback_start(self) -> None:
        """Undo `journal_start`. The caller guarantees that no effect followed it."""
        # If the start record stays on disk, a crash reports an unknown outcome, which is safe.
        with suppress(OSError):
            self._journal.remove_entries([self.id])
        self.phase = OperationPhase.PREPARING

    async def wait_for_shell[T](self, shell_exit: Awaitable[T], terminate: Callable[[], None]) -> T:
        """Enter `SHELL_STARTED` and await `shell_exit`. A cancel request calls `terminate`."""
        self.phase, self._on_cancel = OperationPhase.SHELL_STARTED, terminate
        try:
            return await shell_exit
        finally:
            self._on_cancel = None

    def request_cancel(self) -> None:
        """Cancel it, unless its phase forbids that or it was cancelled before."""
        if self._on_cancel and not self.cancel_requested:
            self.cancel_requested = True
            self._on_cancel()

    def finish(self, report: Report) -> None:
        """Enter `FINISHED`, journal `report`, and send it after any remaining output."""
        self.phase, self.report = OperationPhase.FINISHED, report
        self._on_cancel = self._suspension = None
        if self._deferral_timer:
            self._deferral_timer.cancel()
        if self.is_journalled and isinstance(report, frames.Finished):
            report.changes = report.changes or self.changes
            if self._deferred_output:  # The journal stores it, so no spool file is needed.
                report.chunks = self._deferred_output
            if self._output_sender:
                report.output_end = max(report.output_end, self._output_sender.spool.end)
            with suppress(OSError):  # The report is still in memory, and only a crash loses it.
                self._journal.append_report(report)
        if self._output_sender:
            self._output_sender.finish(report)
        else:
            self._send_frame(report)

    def recover(self, report: frames.Finished) -> None:
        """Restore `report` and the output that a previous worker process spooled."""
        self._deferred_output = None
        self._create_output_sender().spool.recover()
        self.finish(report)

    def schedule_started_frame(self, delay_seconds: float = STARTED_FRAME_DELAY_SECONDS) -> None:
        """Send `Started` after `delay_seconds`, unless the operation has finished by then."""
        if self._deferral_timer:
            self._deferral_timer.cancel()
        loop = asyncio.get_running_loop()
        self._deferral_timer = loop.call_later(delay_seconds, self._send_started_frame)

    def append_output(self, stream: Stream, data: bytes) -> None:
        """Append `data` to the operation's output."""
        if self._deferred_output is not None:
            position = self._deferred_output[-1].end if self._deferred_output else 0
            if position + len(data) <= MAX_DEFERRED_OUTPUT_BYTES:
                if self._deferral_timer and not position:
                    self.schedule_started_frame(FIRST_OUTPUT_DELAY_SECONDS)
                self._deferred_output.append(OutputChunk(position, stream, data))
                return
            self._send_started_frame()
        sender = self._output_sender or self._create_output_sender()
        sender.append_output(stream, data, self.readers.get_lag(sender.spool.end))

    def get_output_sender(self) -> OutputSender:
        """Return the sender of a journalled operation, whose spool then has all of the output."""
        self._send_started_frame()
        return self._output_sender or self._create_output_sender()

    def should_wait_for_reader(self, has_exited: bool) -> bool:
        if self._output_sender is None or (has_exited and self.cancel_requested):
            return False
        return self.readers.should_pause(self._output_sender.spool.end, self._retention, has_exited)

    def should_throttle(self) -> bool:
        """Whether its output should be throttled, so that it does not delay other operations."""
        return self._output_sender is not None and self._output_sender.should_throttle()

    def delete_output(self) -> None:
        if self._output_sender:
            self._output_sender.spool.delete()

    async def call_gateway(self, payload: bytes) -> bytes:
        """Send an RPC request, and return the response's payload or raise its `Failure`.

        The request is sent again on every new link until its response arrives.
        """
        self._rpc_count += 1
        request = frames.RpcRequest(self.id, self._rpc_count, payload)
        future: asyncio.Future[frames.RpcResponse] = asyncio.get_running_loop().create_future()
        self._pending_rpcs[request.number] = request, future
        self._send_started_frame()
        self._send_frame(request)
        try:
            response = await future
        except asyncio.CancelledError:
            self._send_frame(frames.RpcCancel(self.id, request.number))
            raise
        finally:
            del self._pending_rpcs[request.number]
        if response.error:
            raise Failure(response.error.code, response.error.message)
        return response.payload

    def handle_rpc_response(self, response: frames.RpcResponse) -> None:
        if pending_rpc := self._pending_rpcs.get(response.number):
            _, future = pending_rpc
            if not future.done():
                future.set_result(response)

    def set_session(self, session: LinkSession | None) -> None:
        """Use `session` from now on, and send it everything that an earlier link may have lost."""
        self._session = session
        if self._output_sender:
            self._output_sender.set_session(session)
        if session is None:
            return
        self._retention = session.hello_ack.retention
        self.should_report_lane_git = session.hello_ack.lane_git
        if self.is_journalled:
            self._send_frame(frames.Started(self.id))
        self._send_suspended_frame()
        for request, _ in self._pending_rpcs.values():
            self._send_frame(request)
        if self.report and not self._output_sender:
            self._send_frame(self.report)

    def _send_suspended_frame(self) -> None:
        if not self._suspension or not self._session:
            return
        feature = frames.GatewayFeature.SUSPENSION
        if self._suspension.for_snapshot:
            feature = frames.GatewayFeature.SNAPSHOT_SUSPENSION
        if feature in self._session.hello_ack.features:
            self.phase = OperationPhase.SUSPENDED
            self._send_frame(self._suspension)

    def _send_started_frame(self) -> None:
        """End the deferral of a journalled operation: send `Started`, then the deferred output."""
        deferred_output = self._deferred_output
        if deferred_output is not None and self.is_journalled and not self.report:
            self._deferred_output = None
            self._send_frame(frames.Started(self.id))
            for chunk in deferred_output:
                self.append_output(chunk.stream, chunk.data)

    def _create_output_sender(self) -> OutputSender:
        spool = Spool(self._spool_directory, self.id)
        self._output_sender = OutputSender(self.id, spool, self._retention)
        self._output_sender.set_session(self._session)
        return self._output_sender

    def _send_frame(self, frame: frames.Frame) -> None:
        if self._session:
            self._session.link.send(frame)


def _do_nothing() -> None:
    pass

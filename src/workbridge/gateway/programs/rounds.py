"""Rounds: a program sends a batch of tool calls, and its caller returns their results.

The worker's RPC request and the caller's continuation request share one row in the store, which
accepts only the first reply. So any replica can receive the results, a repeated continuation
changes nothing, and a round is either answered or abandoned, never both.
"""

import asyncio
import hashlib

import msgspec

from workbridge import clock
from workbridge.gateway.dispatch.dispatcher_registry import DispatcherRegistry
from workbridge.gateway.dispatch.notifier import ChangeNotifier
from workbridge.gateway.dispatch.waiting import wait_until
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store.database import DISK_FULL, StoreError
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.gateway.store.programs import ABANDONED, ProgramStore, RoundRecord
from workbridge.protocol.api.programmatic import CallResult, PendingCall
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.rpc import Abandoned, CallTools, ToolCallResult
from workbridge.tasks import wait_for_first

_calls_decoder = msgspec.json.Decoder(list[PendingCall])

# A fallback for missed notifications. A poll reads only the scheduler's memory.
CONTENTION_POLL_SECONDS = 1.0


def decode_calls(round_: RoundRecord) -> list[PendingCall]:
    return _calls_decoder.decode(round_.calls)


def build_unknown_token_error() -> Failure:
    return Failure("BAD_REQUEST", "`continuation_token` was never issued, or has expired.")


def _minify_json(text: bytes | msgspec.Raw) -> bytes:
    return msgspec.json.format(text, indent=-1)


def _convert_result(result: CallResult) -> ToolCallResult:
    if result.is_error:
        return ToolCallResult(b"", result.error_message or "it gave no reason")
    return ToolCallResult(_minify_json(result.result))


def _order_results(calls: list[PendingCall], results: list[CallResult]) -> list[CallResult]:
    """Return `results` in the order of `calls`. Raise unless every call has exactly one."""
    by_id: dict[str, CallResult | None] = {call.id: None for call in calls}
    for result in results:
        if result.call_id not in by_id:
            raise Failure("BAD_REQUEST", f"This round has no call {result.call_id!r}.")
        if by_id[result.call_id]:
            raise Failure("BAD_REQUEST", f"`tool_results` holds {result.call_id} twice.")
        by_id[result.call_id] = result
    if missing_ids := [call_id for call_id, result in by_id.items() if not result]:
        raise Failure("BAD_REQUEST", f"`tool_results` lacks {', '.join(missing_ids)}.")
    return [result for result in by_id.values() if result]


class RoundService:
    def __init__(
        self,
        settings: GatewaySettings,
        store: ProgramStore,
        notifier: ChangeNotifier,
        dispatchers: DispatcherRegistry,
    ) -> None:
        self._settings = settings
        self._store = store
        self._notifier = notifier
        self._dispatchers = dispatchers

    async def call_tools(self, program: OperationRecord, request: CallTools) -> msgspec.Raw:
        """Open a round, and return its encoded reply: the results, or `Abandoned`."""
        round_number = request.round
        calls = [
            PendingCall(call.id, call.name, msgspec.Raw(_minify_json(call.input)))
            for call in request.calls
        ]
        encoded_calls = msgspec.json.encode(calls)
        if self._store.is_disk_full(len(encoded_calls)) and not await self._store.get_round(
            program.id, round_number
        ):
            return msgspec.Raw(msgspec.msgpack.encode(Abandoned("the gateway's disk is full")))
        await self._reset_timeout(program, self._settings.programs.tool_wait_ms + request.run_ms)
        await self._store.open_round(program.id, round_number, encoded_calls)
        self._notifier.publish_change(program)
        round_ = await self._store.get_round(program.id, round_number)
        assert round_
        outcome = await wait_for_first(
            self._wait_for_reply(program, round_number),
            self._wait_until_abandoned(program, round_.asked_at),
        )
        if isinstance(outcome, Abandoned):
            reply = msgspec.msgpack.encode(outcome)
            await self._store.close_round(program.id, round_number, ABANDONED, reply)
        await self._reset_timeout(program, request.run_ms)
        # Read the reply from the store, where results may have preceded the abandonment.
        return msgspec.Raw(await self._wait_for_reply(program, round_number))

    async def _reset_timeout(self, program: OperationRecord, remaining_ms: int) -> None:
        """Let `program` run for `remaining_ms` more before a disconnection can mark it lost."""
        elapsed = clock.get_time() - (program.started_at or program.created_at)
        program.timeout_ms = round(elapsed * 1000) + remaining_ms
        await self._store.set_timeout(program.id, program.timeout_ms)

    async def _wait_for_reply(self, program: OperationRecord, round_number: int) -> bytes:
        reply = await wait_until(
            self._notifier.watch_operation(program.id),
            lambda: self._store.get_reply(program.id, round_number),
            poll_interval=self._settings.request_budget_seconds,
        )
        assert reply
        return reply

    async def _wait_until_abandoned(self, program: OperationRecord, opened_at: float) -> Abandoned:
        """Return after `tool_wait_ms`, or after `contended_tool_wait_ms` under contention."""
        timeout = self._settings.programs.tool_wait_ms / 1000
        contended_timeout = self._settings.programs.contended_tool_wait_ms / 1000
        try:
            async with asyncio.timeout(opened_at + timeout - clock.get_time()):
                await asyncio.sleep(opened_at + contended_timeout - clock.get_time())
                await self.wait_for_contention(program)
        except TimeoutError:
            return Abandoned(f"its tool calls went unanswered for {timeout:g} s (--tool-wait-ms)")
        return Abandoned(
            f"its tool calls went unanswered for over {contended_timeout:g} s while other work "
            "waited for its workspace or its slot (--contended-tool-wait-ms)"
        )

    async def wait_for_contention(self, operation: OperationRecord) -> None:
        """Return once another operation waits for the lock or the slot of `operation`."""

        async def is_blocking() -> bool:
            dispatcher = self._dispatchers.get_dispatcher(operation.worker_id)
            if dispatcher is None:  # Only the worker's owning gateway has its scheduler.
                return False
            scheduler = dispatcher.live_operations.scheduler
            return operation.id in scheduler and scheduler.is_blocking(operation.id)

        watch = self._notifier.watch_worker(operation.worker_id)
        await wait_until(watch, is_blocking, poll_interval=CONTENTION_POLL_SECONDS)

    async def submit_results(
        self, program: OperationRecord, round_number: int, results: list[CallResult]
    ) -> None:
        """Store `results` as the round's reply, unless it has one.

        Raise, with no effect, if they do not match the round's calls or its earlier results.
        """
        if (round_ := await self._store.get_round(program.id, round_number)) is None:
            raise build_unknown_token_error()
        ordered_results = _order_results(decode_calls(round_), results)
        reply = msgspec.msgpack.encode([_convert_result(result) for result in ordered_results])
        digest = hashlib.sha256(reply).hexdigest()
        if round_.digest is None and self._store.is_disk_full(len(reply)):
            raise StoreError("a round's results do not fit on the disk", reason=DISK_FULL)
        await self._store.close_round(program.id, round_number, digest, reply)
        self._notifier.publish_change(program)
        round_ = await self._store.get_round(program.id, round_number)
        if round_ and round_.digest not in (digest, ABANDONED):
            raise Failure("BAD_REQUEST", "This round was already answered, with other results.")

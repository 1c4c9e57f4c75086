"""Batches a program's tool calls into rounds, and returns each result to its caller.

A round is one RPC call to the gateway. The command's timeout is suspended while it is pending.
"""

import asyncio
import time
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NoReturn

import msgspec

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import MIB
from workbridge.protocol.link.rpc import (
    MAX_TOOL_CALLS,
    Abandoned,
    CallTools,
    ToolCall,
    ToolCallResult,
)
from workbridge.protocol.output import STDOUT
from workbridge.threads import ThreadUnavailableError, run_in_thread
from workbridge.worker.channel.idle_detection import is_program_idle
from workbridge.worker.channel.rpc_client import RpcClient
from workbridge.worker.channel.shell_peer import ShellPeer
from workbridge.worker.execution.timeout import CommandTimeout

_MAX_ROUND_BYTES = 16 * MIB
_SAMPLE_INTERVAL_S = 0.001
# How long a batch waits for another call while some process of the program keeps running.
_BATCH_TIMEOUT_S = 1.0
# The same, on a system where the worker cannot sample the program's processes.
_UNSAMPLED_BATCH_TIMEOUT_S = 0.15


class ProgramAbortedError(Exception):
    """The program must be terminated. The message is for its stderr."""


@dataclass
class _QueuedToolCall:
    call: ToolCall
    result: asyncio.Future[bytes]


class ToolCallBatcher:
    """`functions` maps the name of each shell function to the name of its tool."""

    def __init__(
        self, functions: dict[str, str], rpc_client: RpcClient, command_timeout: CommandTimeout
    ) -> None:
        self.supervisor_pid: int | None = None
        """The pid of the command's supervisor, if its descendants can be sampled."""
        self._functions = functions
        self._rpc_client = rpc_client
        self._command_timeout = command_timeout
        self._call_numbers = count(1)
        self._queued_calls: list[_QueuedToolCall] = []
        self._caller_pids: set[int] = set()
        self._read_lock = asyncio.Lock()
        self._call_received = asyncio.Event()
        self._invalid_call_message: str | None = None

    async def serve_call(self, peer: ShellPeer) -> None:
        """Serve the `tool` verb. An invalid or failed call never returns, so `||` cannot run."""
        result: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        function_name = (await peer.receive_argument()).decode(errors="replace")
        try:
            async with self._read_lock:  # So that the size limit applies to the sum of the inputs.
                call = await self._read_call(peer, function_name)
                self._queued_calls.append(_QueuedToolCall(call, result))
        except Failure as failure:
            self._invalid_call_message = self._invalid_call_message or f"{function_name}: {failure}"
        self._caller_pids.add(peer.pid)
        self._call_received.set()
        await peer.write_output(STDOUT, await result)
        await peer.send_exit(0)

    async def run_rounds(self) -> NoReturn:
        """Run rounds until cancelled. Raises `ProgramAbortedError`."""
        round_number = 0
        while True:
            await self._call_received.wait()
            self._command_timeout.stop()
            await self._wait_for_batch()
            batch, self._queued_calls = self._queued_calls, []
            round_number += 1
            await self._run_round(round_number, batch)
            self._command_timeout.restart()

    async def _read_call(self, peer: ShellPeer, function_name: str) -> ToolCall:
        queued_bytes = sum(len(queued.call.input) for queued in self._queued_calls)
        argument = await peer.receive_argument(_MAX_ROUND_BYTES - queued_bytes)
        if function_name not in self._functions:
            raise Failure("BAD_REQUEST", "there is no such tool")
        if (call_number := next(self._call_numbers)) > MAX_TOOL_CALLS:
            raise Failure("BAD_REQUEST", f"a program may make {MAX_TOOL_CALLS} tool calls")
        try:
            compact_json = msgspec.json.format(argument.decode().strip() or "{}", indent=-1)
            if not compact_json.startswith("{"):
                raise ValueError("it is another JSON type")
        except (ValueError, RecursionError) as error:
            raise Failure("BAD_REQUEST", f"its argument must be one JSON object: {error}") from None
        tool_name = self._functions[function_name]
        return ToolCall(f"call_{call_number:03}", tool_name, compact_json.encode())

    async def _wait_for_batch(self) -> None:
        """Return once the program is idle, or has made no call for the batch timeout."""
        timeout = _BATCH_TIMEOUT_S if self.supervisor_pid else _UNSAMPLED_BATCH_TIMEOUT_S
        deadline = 0.0
        while True:
            if self._invalid_call_message:
                raise ProgramAbortedError(self._invalid_call_message)
            if self._call_received.is_set():
                self._call_received.clear()
                deadline = time.monotonic() + timeout
            elif time.monotonic() > deadline:
                return
            if await self._is_program_idle() and not self._call_received.is_set():
                return
            await asyncio.sleep(_SAMPLE_INTERVAL_S)

    async def _is_program_idle(self) -> bool:
        if not self.supervisor_pid:
            return False
        try:
            is_idle = partial(is_program_idle, self.supervisor_pid, self._caller_pids)
            return await run_in_thread(is_idle, abandon_on_cancel=True)
        except ThreadUnavailableError:
            return False  # The batch timeout still applies.

    async def _run_round(self, round_number: int, batch: list[_QueuedToolCall]) -> None:
        calls = [queued.call for queued in batch]
        request = CallTools(round_number, calls, self._command_timeout.timeout_ms)
        try:
            response = await self._rpc_client.call(request, list[ToolCallResult] | Abandoned)
        except Failure as failure:
            raise ProgramAbortedError(f"the program's tool calls failed: {failure}") from None
        if isinstance(response, Abandoned):
            raise ProgramAbortedError(
                f"the program was terminated because {response.reason}. "
                "Its earlier effects are not undone."
            )
        outcomes = list(zip(batch, response, strict=True))
        if error_messages := [
            f"{queued.call.name} failed: {outcome.error}"
            for queued, outcome in outcomes
            if outcome.error
        ]:
            raise ProgramAbortedError("\n".join(error_messages))
        for queued, outcome in outcomes:
            if not queued.result.done():
                queued.result.set_result(outcome.result)

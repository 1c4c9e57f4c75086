"""A handle for one operation. Its only state is the id, so any process can create one."""

import codecs
import math
import os
import time
from binascii import a2b_base64
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Literal, NamedTuple
from urllib.parse import quote

import msgspec

from workbridge.client.arguments import validate_operation_arguments
from workbridge.client.errors import NotStarted, OutcomeUnknown, StillRunning, WorkbridgeError
from workbridge.client.results import RunResult, get_result
from workbridge.client.session import GatewayCall, GatewaySession
from workbridge.client.streaming.command_input import InputWriter
from workbridge.client.streaming.live_output import LiveOutputReader
from workbridge.protocol.api.documents import OMITTED_BYTES_HEADER, OperationDocument
from workbridge.protocol.link.command_io import (
    CLOSED_CODE,
    MAX_WAIT_SECONDS,
    InputRequest,
    InputStatus,
    TerminalSize,
)
from workbridge.protocol.results import CommandResult
lazy from workbridge.client.streaming.streams import open_stream
lazy from workbridge.link.stream import Stream as TerminalStream

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")

LONG_POLL_SECONDS = 30.0
# A long-poll does not return when the queue position changes, so `on_status` needs short polls.
QUEUE_POLL_SECONDS = 0.5


class Chunk(NamedTuple):
    """Consecutive bytes of one stream. `str(chunk)` is its `text`."""

    stream: Stream
    data: bytes
    text: str
    """`data` as UTF-8, with U+FFFD for invalid bytes. A split character is in its last chunk."""
    omitted_bytes: int = 0
    """The number of bytes directly before this chunk that the gateway did not retain."""

    def __str__(self) -> str:
        return self.text


class Output(NamedTuple):
    data: bytes
    omitted_bytes: int
    """The number of bytes, of both streams, that the gateway did not retain."""


class AsyncOperation:
    """A queued, running or finished operation."""

    def __init__(self, session: GatewaySession, operation_id: str) -> None:
        self._session = session
        self.id = operation_id
        self._idle_writers: list[InputWriter] = []

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    @validate_operation_arguments
    async def poll(
        self,
        wait: float = 0,
        *,
        cursor: str | None = None,
        encoding: Literal["base64"] | None = None,
    ) -> OperationDocument:
        """Return the operation's document when it ends, or after about `wait` seconds.

        With a `cursor` (initially "0"), the document includes the `output` from that position, and
        is returned as soon as there is any.
        """
        wait = min(max(wait, 0), LONG_POLL_SECONDS)
        query = {"waitMs": math.ceil(wait * 1000), "cursor": cursor, "encoding": encoding}
        call = GatewayCall(
            route=self._build_route(), query=query, server_wait=wait, operation_id=self.id
        )
        return await self._session.fetch(call, OperationDocument)

    @validate_operation_arguments
    async def join(
        self,
        timeout: float | None = None,
        *,
        on_status: Callable[[OperationDocument], None] | None = None,
    ) -> OperationDocument:
        """Wait for any final state. After `timeout` seconds, raise `StillRunning`.

        `on_status` is called with every document, twice a second while the operation is queued.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        document = None
        while True:
            remaining_seconds = deadline - time.monotonic()
            document = await self.poll(
                min(remaining_seconds, _get_poll_seconds(document, on_status))
            )
            if on_status:
                on_status(document)
            if document.ended:
                return document
            if time.monotonic() >= deadline:
                raise StillRunning(f"{self.id} is still {document.state}", operation_id=self.id)

    @validate_operation_arguments
    async def wait(self, timeout: float | None = None) -> RunResult:
        """Return the command's result. After `timeout` seconds, raise `StillRunning`."""
        document = await self.join(timeout)
        result = get_result(document)
        if not isinstance(result, CommandResult):
            raise WorkbridgeError(f"{self.id} is not a command: use `join`", operation_id=self.id)
        return RunResult.from_result(self.id, result, document.changes)

    @validate_operation_arguments
    async def stream(
        self,
        *,
        follow: bool = True,
        decode: bool = True,
        on_status: Callable[[OperationDocument], None] | None = None,
    ) -> AsyncGenerator[Chunk]:
        """Yield the output from its first byte, as it is printed, until the operation ends.

        A slow reader slows the command. Only after a minute without progress is output omitted.
        If it ends without a result, this raises as `wait` does, after the last chunk.
        `follow=False` stops after what has been printed so far. `on_status` is as in `join`.
        `decode=False` leaves `text` empty, which is much faster for binary output.
        """
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in STREAMS}
        live_reader = LiveOutputReader(self._session, self._build_route("/live"))

        def decode_chunk(name: Stream, data: bytes, omitted_bytes: int) -> Chunk:
            for decoder in decoders.values() if omitted_bytes else ():
                decoder.reset()
            return Chunk(name, data, decoders[name].decode(data) if decode else "", omitted_bytes)

        cursor, document = 0, None
        while True:
            wait = _get_poll_seconds(document, on_status) if follow else 0
            document = await self.poll(wait, cursor=str(cursor), encoding="base64")
            if on_status:
                on_status(document)
            page = document.output
            if follow and document.state == "running" and live_reader.is_supported:
                page_start = cursor
                async with aclosing(live_reader.read_chunks(cursor)) as chunks:
                    async for chunk in chunks:
                        yield decode_chunk(
                            STREAMS[chunk.stream - 1], chunk.data, chunk.position - cursor
                        )
                        cursor = chunk.end
                if cursor != page_start:
                    continue
                if page and page.omitted_bytes and live_reader.is_supported:
                    # The worker may still have what the gateway lacks.
                    await self._session.transport.sleep(QUEUE_POLL_SECONDS)
                    continue
            if page is not None:
                cursor, omitted_bytes = max(cursor, int(page.cursor)), page.omitted_bytes
                for name, encoded in zip(STREAMS, (page.stdout, page.stderr), strict=True):
                    if data := a2b_base64(encoded):
                        yield decode_chunk(name, data, omitted_bytes)
                        omitted_bytes = 0
                if omitted_bytes:
                    yield decode_chunk("stdout", b"", omitted_bytes)
            if not (page and page.more) and (document.ended or not follow):
                break
        for name, decoder in decoders.items():
            if incomplete_text := decoder.decode(b"", final=True):
                yield Chunk(name, b"", incomplete_text)
        if follow:
            get_result(document)

    @validate_operation_arguments
    async def output(self, stream: Stream = "stdout") -> Output:
        """Return the bytes of `stream` that the gateway currently retains."""
        call = GatewayCall(
            route=self._build_route("/output"), query={"stream": stream}, operation_id=self.id
        )
        response = await self._session.send(call)
        return Output(response.body, int(response.get_header(OMITTED_BYTES_HEADER) or 0))

    @validate_operation_arguments
    async def write(self, data: str | bytes) -> None:
        """Append `data` to the input of a command that has `open_stdin` or a `terminal`.

        This waits while the command is queued, or is several MiB behind. If it has ended or closed
        its stdin, the error's `code` is `REQUEST_CONFLICT`.
        """
        await self._write_input(data.encode() if isinstance(data, str) else data, end=False)

    async def close_stdin(self) -> None:
        """End the command's input, unless it has ended already. A terminal receives Ctrl-D."""
        try:
            await self._write_input(b"", end=True)
        except WorkbridgeError as error:
            if error.code != CLOSED_CODE:
                raise

    @validate_operation_arguments
    async def resize(self, columns: int, rows: int) -> None:
        """Set the size of the command's terminal."""
        call = GatewayCall(
            method="POST",
            route=self._build_route("/input"),
            body=msgspec.json.encode(InputRequest(terminal=TerminalSize(columns, rows))),
            server_wait=3 * MAX_WAIT_SECONDS,
            operation_id=self.id,
        )
        while not (await self._session.fetch(call, InputStatus)).complete:
            pass  # The gateway has waited for the command to start.

    @asynccontextmanager
    async def _attach(self, *, from_start: bool = False) -> AsyncIterator[TerminalStream]:
        """Yield a stream to the command's terminal, with `read` and `write`. It survives outages.

        It starts with recent output, or with all of it. The command outlives the block.
        """
        query = {"cursor": 0 if from_start else None}
        try:
            async with open_stream(self._session, self._build_route("/attach"), query) as stream:
                yield stream
        except (NotStarted, OutcomeUnknown) as error:
            raise OutcomeUnknown(str(error), error.code, operation_id=self.id) from None

    async def _write_input(self, data: bytes, *, end: bool) -> None:
        try:
            writer = self._idle_writers.pop()
        except IndexError:
            writer = self._create_writer(os.urandom(12).hex())
        await writer.write(data, end=end)
        if not end:
            self._idle_writers.append(writer)

    def _create_writer(self, key: str) -> InputWriter:
        return InputWriter(self._session, self._build_route("/input"), self.id, key)

    async def cancel(self) -> OperationDocument:
        """Request cancellation: queued work never starts; a command gets SIGTERM, then SIGKILL."""
        call = GatewayCall(method="POST", route=self._build_route("/cancel"), operation_id=self.id)
        return await self._session.fetch(call, OperationDocument)

    def _build_route(self, suffix: str = "") -> str:
        return f"operations/{quote(self.id, safe='', errors='replace')}{suffix}"


async def cancel_abandoned(operation: AsyncOperation) -> None:
    """Cancel `operation` for a caller that is being interrupted. A failure is logged."""
    await operation._session.transport.run_shielded(
        try_cancel_operation(operation._session, operation.id)
    )


async def try_cancel_operation(session: GatewaySession, operation_id: str) -> None:
    """Cancel `operation_id` within the `cancel_timeout` of `session`. A failure is logged."""
    with session.guard_cancellation(f"operation {operation_id}") as cancel_session:
        await AsyncOperation(cancel_session, operation_id).cancel()


def _get_poll_seconds(last_document: OperationDocument | None, on_status: object) -> float:
    is_queued = last_document is None or last_document.state == "queued"
    return QUEUE_POLL_SECONDS if on_status and is_queued else LONG_POLL_SECONDS

"""Serves the streams of one running command: its input, its live output and its terminal."""

import asyncio
import re
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import msgspec

from workbridge.link.stream import Stream, build_stream_error
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import KIB
from workbridge.protocol.link.command_io import (
    CLOSED_CODE,
    MAX_PAGE_BYTES,
    MAX_WAIT_SECONDS,
    InputStatus,
    InputTarget,
    OutputTarget,
    TerminalSize,
    TerminalTarget,
    encode_record_header,
)
from workbridge.protocol.link.streams import MAX_DATA_BYTES
from workbridge.protocol.output import STDERR
from workbridge.protocol.tools import ExecuteCommand
from workbridge.tasks import wait_for_first
from workbridge.worker.execution.command import Command
from workbridge.worker.execution.command_input import CommandInput
from workbridge.worker.link.streams import StreamCaller, StreamServer
from workbridge.worker.operations.operation import WorkerOperation
from workbridge.worker.sandbox.environment import NONINTERACTIVE_VARIABLES
from workbridge.worker.sandbox.interface import ProcessSpec

DEFAULT_TERM = "xterm-256color"
MAX_WRITERS = 65_536
REPLAY_BYTES = 64 * KIB
REDRAW_DELAY_SECONDS = 0.05
# Requests for a terminal's attributes, state or colours. If they were replayed, its responses
# would arrive as keystrokes.
_TERMINAL_QUERY = re.compile(
    rb"\x1b\[[>=?]?[0-9;]*(?:[cn]|\$p)|\x1b\[(?:>0?q|\?u|\?4m|1[1-9]t|2[01]t)"
    rb"|\x1b\][0-9;a-z]+;\?(?:\x07|\x1b\\)|\x1bP[+$]q[^\x1b]*\x1b\\"
)


def prepare_command(work: ExecuteCommand, command: Command, spec: ProcessSpec) -> ProcessSpec:
    """Give `command` the input that `work` asks for, and return `spec` with that and its `env`."""
    env, size = work.env or {}, work.terminal or None
    known_input = work.stdin.encode() if work.stdin else work.stdin_base64
    if known_input or work.open_stdin or size:
        command.input = CommandInput(size)
    if command.input and known_input:
        command.input.append(known_input)
        command.input.end()
    if size:
        return spec._replace(
            caller_env={"TERM": DEFAULT_TERM, **env},
            terminal=(size.columns, size.rows),
            omitted_env=NONINTERACTIVE_VARIABLES,
        )
    return spec._replace(caller_env=env, has_stdin=command.input is not None)


class CommandStreams:
    def __init__(self, operation: WorkerOperation, command_input: CommandInput | None) -> None:
        """`command_input` is None if the command has neither a stdin nor a terminal."""
        self._operation = operation
        self._input = command_input
        self._writer_offsets: dict[str, int] = {}
        self._last_end: tuple[str, int] | None = None

    @contextmanager
    def bind(self, server: StreamServer) -> Iterator[None]:
        operation_id = self._operation.id
        with (
            server.bind(operation_id, InputTarget, self._serve_input),
            server.bind(operation_id, OutputTarget, self._serve_output),
            server.bind(operation_id, TerminalTarget, self._serve_terminal),
        ):
            yield

    def _get_input(self, *, needs_terminal: bool) -> CommandInput:
        if self._input and (self._input.terminal_size or not needs_terminal):
            return self._input
        field = "`terminal`" if needs_terminal else "`openStdin` or `terminal`"
        raise Failure("BAD_REQUEST", f"The command was started without {field}.")

    async def _serve_input(self, stream: Stream, target: InputTarget, _: StreamCaller) -> None:
        request, offsets = target.request, self._writer_offsets
        command_input = self._get_input(needs_terminal=request.terminal is not None)
        writer, position = request.writer, request.offset
        if writer not in offsets and len(offsets) >= MAX_WRITERS:
            raise Failure(CLOSED_CODE, f"The command has had {MAX_WRITERS} values of `writer`.")
        if position > offsets.setdefault(writer, 0):
            message = f"`offset` is {position}, but only {offsets[writer]} bytes have arrived."
            raise Failure("BAD_REQUEST", message)
        if request.terminal:
            command_input.resize(request.terminal)
        is_complete, deadline = False, asyncio.get_running_loop().time() + MAX_WAIT_SECONDS
        with suppress(TimeoutError):
            while data := await stream.read():
                async with asyncio.timeout_at(deadline):  # A slow sender causes no timeout.
                    await command_input.wait_for_capacity()
                # An earlier attempt, even a concurrent one, may have delivered some of it.
                command_input.append(data[offsets[writer] - position :])
                position += len(data)
                offsets[writer] = max(offsets[writer], position)
            is_complete = True
        if is_complete and request.end and self._last_end != (writer, position):
            if position < offsets[writer]:
                message = (
                    f"`end` is at offset {position}, but {offsets[writer]} bytes have arrived."
                )
                raise Failure("BAD_REQUEST", message)
            self._last_end = writer, position
            command_input.end()
        while await stream.read():
            pass
        await stream.write(msgspec.json.encode(InputStatus(offsets[writer], is_complete)))

    async def _serve_output(self, stream: Stream, target: OutputTarget, _: StreamCaller) -> None:
        operation, sender = self._operation, self._operation.get_output_sender()
        operation.readers.renew_lease(target.reader, target.cursor)
        await stream.read()
        with suppress(TimeoutError):
            async with asyncio.timeout(target.wait_seconds):
                await sender.wait_for_output(target.cursor)
        operation.readers.renew_lease(target.reader, target.cursor)
        page, page_bytes = bytearray(), 0
        with closing(sender.spool.read_chunks(target.cursor)) as chunks:
            while page_bytes < MAX_PAGE_BYTES and (chunk := next(chunks)):
                page += encode_record_header(chunk)
                page += chunk.data
                page_bytes += len(chunk.data)
                if len(page) >= MAX_DATA_BYTES:
                    await stream.write(page[:MAX_DATA_BYTES])
                    del page[:MAX_DATA_BYTES]
        sender.is_read_directly = page_bytes >= MAX_DATA_BYTES
        await stream.write(page)

    async def _serve_terminal(
        self, stream: Stream, target: TerminalTarget, _: StreamCaller
    ) -> None:
        command_input = self._get_input(needs_terminal=True)
        stream.on_control = lambda body: command_input.resize(
            msgspec.json.decode(body, type=TerminalSize)
        )
        if stream.last_control:
            with suppress(ValueError):
                stream.on_control(stream.last_control)

        async def forward_keystrokes() -> None:
            if target.cursor is None:
                await _force_redraw(command_input)
            while data := await stream.read():
                await command_input.wait_for_capacity()
                with suppress(Failure):  # The command has ended, and its last output follows.
                    command_input.append(data)
            command_input.end()
            await stream.wait_for_failure()

        reader, sender = secrets.token_hex(8), self._operation.get_output_sender()
        sender.attached_terminal_count += 1
        try:
            await wait_for_first(
                self._send_terminal_output(stream, reader, target.cursor), forward_keystrokes()
            )
        finally:
            sender.attached_terminal_count -= 1
            self._operation.readers.release_lease(reader)

    async def _send_terminal_output(self, stream: Stream, reader: str, cursor: int | None) -> None:
        operation, sender = self._operation, self._operation.get_output_sender()
        position = sender.spool.end if cursor is None else cursor
        operation.readers.renew_lease(reader, position)
        if cursor is None:
            with closing(sender.spool.read_chunks(max(0, position - REPLAY_BYTES))) as chunks:
                recent = b"".join(chunk.data for chunk in iter(chunks.__next__, None) if chunk)
            if position > REPLAY_BYTES:  # The start may be inside an escape sequence.
                recent = recent[recent.find(b"\n") + 1 :]
            await stream.write(_TERMINAL_QUERY.sub(b"", recent))
        with closing(sender.spool.read_chunks(position)) as chunks:
            while await sender.wait_for_output(position):
                operation.readers.renew_lease(reader, position)
                chunk = next(chunks)
                if chunk is None or chunk.position != position:
                    raise build_stream_error("the terminal's output was not read, and was dropped")
                # The worker's own messages do not pass the terminal, which would add the CR.
                is_message = chunk.stream == STDERR
                await stream.write(chunk.data.replace(b"\n", b"\r\n") if is_message else chunk.data)
                position = chunk.end


async def _force_redraw(command_input: CommandInput) -> None:
    """Change the terminal's size briefly, which makes a full-screen program redraw."""
    await asyncio.sleep(REDRAW_DELAY_SECONDS)  # The client's own size arrives meanwhile.
    size = command_input.terminal_size
    assert size
    temporary_size = TerminalSize(size.columns, size.rows - 1 or 2)
    command_input.resize(temporary_size)
    try:
        await asyncio.sleep(REDRAW_DELAY_SECONDS)
    finally:
        if command_input.terminal_size is temporary_size:
            command_input.resize(size)

"""Prints an operation's progress and output, and converts its outcome to an exit status.

Output can be lost in two ways: the gateway did not retain it, or this process cannot write it.
Either way, stderr gives the number of bytes and the exit status is not 0.
"""

import errno
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import NamedTuple, Self

# Only the spinner needs rich, which is slow to import.
lazy from rich.console import Console
lazy from rich.status import Status
lazy from rich.text import Text

from workbridge import Chunk, NotStarted, Operation, OutcomeUnknown, StillRunning
from workbridge.cli.client_options import encode_json
from workbridge.cli.messages import escape_control_characters, format_notice
from workbridge.client.errors import GATEWAY_UNREACHABLE, WORKSPACE_REQUIRED, ArgumentError
from workbridge.client.operation import Stream
from workbridge.client.results import get_exit_status, get_result
from workbridge.protocol.api.documents import OperationDocument
from workbridge.protocol.results import CommandResult
lazy from workbridge.cli.workspace.tables import format_duration

EXIT_USAGE = 2  # as click
EXIT_OUTPUT_INCOMPLETE = 74  # EX_IOERR
EXIT_STILL_RUNNING = 75  # EX_TEMPFAIL
EXIT_TIMED_OUT = 124  # as timeout(1)
EXIT_NOT_STARTED = 125  # as docker run
EXIT_SIGNAL_BASE = 128  # plus the signal number, as a shell
EXIT_OUTCOME_UNKNOWN = 255  # as ssh


class OutputWriteError(Exception):
    """A write to stdout or stderr failed, for a reason other than a broken pipe."""

    def __init__(self, stream: Stream, cause: OSError, dropped_bytes: int) -> None:
        super().__init__(f"cannot write to {stream}: {cause.strerror}")
        self.dropped_bytes = dropped_bytes


class PrintedOutput(NamedTuple):
    document: OperationDocument
    """The last state received."""
    dropped_bytes: int = 0


class ProgressSpinner:
    """A spinner on stderr, if that is a terminal, while the operation has printed nothing."""

    last_document: OperationDocument

    def __init__(self, *, while_running: bool = False) -> None:
        self._states = ("queued", "running") if while_running else ("queued",)
        self._status: Status | None = None

    def update(self, document: OperationDocument) -> None:
        # The gateway reads the state before the output, so a queued command may have printed.
        page = document.output
        should_show = document.state in self._states and not (page and (page.stdout or page.stderr))
        if not should_show:
            self._stop()
        self.last_document = document
        if should_show and self._status is None and sys.stderr.isatty():
            self._status = Console(stderr=True).status(self)
            self._status.start()

    def __rich__(self) -> Text:
        document = self.last_document
        elapsed = format_duration(
            datetime.now(UTC) - (document.started_at or document.created_at), whole_seconds=True
        )
        if document.state == "queued":
            text = f"Queued in {document.workspace_id}"
            text += f", position {document.queue_position}" if document.queue_position else ""
            text += f", behind {document.blocked_by}" if document.blocked_by else ""
        else:
            text = f"Running in {document.workspace_id}: {document.summary[:40]}"
        return Text.assemble(escape_control_characters(text), (f"  {elapsed}", "dim"))

    def _stop(self) -> None:
        if self._status is not None:
            self._status.stop()
            self._status = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()


def relay_output(
    operation: Operation, *, follow: bool = True, as_json: bool = False
) -> PrintedOutput:
    """Copy the output of `operation` to stdout and stderr, or as JSON lines to stdout."""
    position = omitted_bytes = closed_stream_bytes = 0
    with ProgressSpinner() as spinner:
        for chunk in operation.stream(follow=follow, decode=as_json, on_status=spinner.update):
            omitted_bytes += chunk.omitted_bytes
            position += chunk.omitted_bytes + len(chunk.data)
            if chunk.omitted_bytes:
                _report_gap(chunk.omitted_bytes)
            stream = "stdout" if as_json else chunk.stream
            if _is_closed(stream):
                closed_stream_bytes += len(chunk.data)
                continue
            try:
                write_bytes(stream, _encode_chunk(chunk) if as_json else chunk.data)
            except OutputWriteError as error:
                if as_json:
                    error.dropped_bytes = len(chunk.data)
                error.dropped_bytes += max(_fetch_output_size(operation) - position, 0)
                raise
    if closed_stream_bytes:
        print_warning(f"{closed_stream_bytes} bytes of output were dropped: their stream is closed")
    return PrintedOutput(spinner.last_document, omitted_bytes + closed_stream_bytes)


def print_document(operation: Operation, document: OperationDocument) -> PrintedOutput:
    """Print `document`, the final state of `operation`, as JSON with all the retained output."""
    dropped_bytes = 0
    if isinstance(document.result, CommandResult) and document.result.truncated:
        dropped_bytes = _expand_result(operation, document.result)
    if dropped_bytes:
        _report_gap(dropped_bytes)
    write_bytes("stdout", encode_json(document) + b"\n")
    return PrintedOutput(document, dropped_bytes)


def _expand_result(operation: Operation, result: CommandResult) -> int:
    """Replace the excerpt in `result` by the retained output. Return the bytes still missing."""
    texts: dict[Stream, list[str]] = {"stdout": [], "stderr": []}
    retained_bytes = omitted_bytes = 0
    for chunk in operation.stream(follow=False):
        if chunk.omitted_bytes:
            texts[chunk.stream].append(f"\n[... {chunk.omitted_bytes} bytes omitted ...]\n")
        texts[chunk.stream].append(chunk.text)
        retained_bytes += len(chunk.data)
        omitted_bytes += chunk.omitted_bytes
    excerpt_bytes = len((result.stdout + result.stderr).encode())
    if omitted_bytes and retained_bytes < excerpt_bytes:
        # The gateway retains less than the excerpt. The count is too low by the excerpt's markers.
        return max(retained_bytes + omitted_bytes - excerpt_bytes, 1)
    result.stdout, result.stderr = "".join(texts["stdout"]), "".join(texts["stderr"])
    result.truncated = omitted_bytes > 0
    return omitted_bytes


def _encode_chunk(chunk: Chunk) -> bytes:
    fields = {"stream": chunk.stream, "text": chunk.text, "omittedBytes": chunk.omitted_bytes}
    return encode_json(fields, indent=0) + b"\n"


def _fetch_output_size(operation: Operation) -> int:
    """Return the number of bytes that `operation` has printed so far, on both streams."""
    stdout, stderr = operation.output("stdout"), operation.output("stderr")
    return len(stdout.data) + len(stderr.data) + stdout.omitted_bytes


def _report_gap(omitted_bytes: int) -> None:
    print_warning(
        f"{omitted_bytes} bytes of output exceeded the gateway's retention limit "
        "and are missing here"
    )


def _is_closed(stream: Stream) -> bool:
    """Whether `stream` was closed at start-up. The CLI then redirects it to /dev/null."""
    return getattr(sys, f"__{stream}__") is None


def write_bytes(stream: Stream, data: bytes) -> None:
    """Write all of `data` unbuffered, or raise `BrokenPipeError` or `OutputWriteError`."""
    if _is_closed(stream):
        raise OutputWriteError(stream, OSError(errno.EBADF, "it is closed"), len(data))
    descriptor, remaining = getattr(sys, stream).fileno(), memoryview(data)
    while remaining:
        try:
            remaining = remaining[os.write(descriptor, remaining) :]
        except BlockingIOError:  # Node.js, for example, gives its children non-blocking pipes
            select.select([], [descriptor], [])
        except BrokenPipeError:
            raise
        except OSError as error:
            raise OutputWriteError(stream, error, len(remaining)) from error


def print_warning(message: str) -> None:
    """Print `message` on stderr. A failure is ignored, so that the exit status is preserved."""
    with suppress(OutputWriteError, BrokenPipeError):
        write_bytes("stderr", f"{format_notice(message)}\n".encode())


def report_exit_status(output: PrintedOutput) -> int:
    """Return the exit status. One that is not the command's own is explained on stderr."""
    return _report_outcome(output.document) or (
        EXIT_OUTPUT_INCOMPLETE if output.dropped_bytes else 0
    )


def _report_outcome(document: OperationDocument) -> int:
    result = get_result(document)
    if not isinstance(result, CommandResult):
        return 0
    if result.timed_out:
        print_warning("the command timed out")
        return EXIT_TIMED_OUT
    if document.state == "cancelled":
        print_warning("the command was cancelled")
    elif result.signal:
        print_warning(f"the command was ended by {result.signal}")
    return get_exit_status(result)


@contextmanager
def exit_on_write_error() -> Iterator[None]:
    try:
        yield
    except OutputWriteError as error:
        print_warning(f"{error}; {error.dropped_bytes} bytes of output were dropped")
        sys.exit(EXIT_OUTPUT_INCOMPLETE)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with a distinct status for an error: 1 could be mistaken for the command's status."""
    try:
        with exit_on_write_error():
            yield
    except NotStarted as error:
        hint = " (with -w)" if error.code == WORKSPACE_REQUIRED else ""
        print_warning(f"not started: {error}{hint}")
        sys.exit(EXIT_NOT_STARTED)
    except ArgumentError as error:
        print_warning(str(error))
        sys.exit(EXIT_USAGE)
    except OutcomeUnknown as error:
        hint = ""
        if error.code == GATEWAY_UNREACHABLE and error.operation_id:
            hint = f" (reattach with `workbridge logs -f {error.operation_id}`)"
        print_warning(f"outcome unknown: {error}{hint}")
        sys.exit(EXIT_OUTCOME_UNKNOWN)
    except StillRunning as error:
        print_warning(str(error))
        sys.exit(EXIT_STILL_RUNNING)
    except BrokenPipeError:
        sys.exit(EXIT_SIGNAL_BASE + 13)  # SIGPIPE, which Windows does not define

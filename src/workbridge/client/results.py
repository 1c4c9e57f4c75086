"""The result of a finished operation, in the SDK's types."""

from typing import Any, Self
lazy import signal

from msgspec import Struct

from workbridge.client.errors import NotStarted, WorkbridgeError, build_error
from workbridge.protocol.api.documents import OperationDocument
from workbridge.protocol.record import convert_to_builtins
from workbridge.protocol.results import ChangeCounts, CommandResult, ToolResult


class RunResult(Struct, frozen=True, kw_only=True):
    """A command that ran. A non-zero exit, a signal and a timeout are results, not exceptions."""

    operation_id: str
    exit_code: int | None
    """None if a signal or the timeout ended it."""
    signal: str | None
    timed_out: bool
    stdout: str
    stderr: str
    truncated: bool
    """Whether the middle of the output is omitted. `Operation.output` returns more of it."""
    changes: ChangeCounts | None = None
    """What it changed, for `Workspace.diff` and `undo`. None if nothing, or without history."""

    @classmethod
    def from_result(
        cls, operation_id: str, result: CommandResult, changes: ChangeCounts | None
    ) -> Self:
        return cls(
            operation_id=operation_id,
            exit_code=result.exit_code,
            signal=result.signal,
            timed_out=result.timed_out,
            stdout=result.stdout,
            stderr=result.stderr,
            truncated=result.truncated,
            changes=changes,
        )

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def to_dict(self) -> dict[str, Any]:
        """Return every field under its name, as values that `json.dumps` accepts."""
        fields: dict[str, Any] = convert_to_builtins(self)
        return fields

    def check(self) -> Self:
        """Return this result if the command exited with 0, and raise `CommandFailed` if not."""
        if self.ok:
            return self
        if self.timed_out:
            exit_reason = "timed out"
        else:
            exit_reason = (
                f"was ended by {self.signal}" if self.signal else f"exited {self.exit_code}"
            )
        message = f"The command {exit_reason}\n{self.stderr[-1000:]}".rstrip()
        error = CommandFailed(message, operation_id=self.operation_id)
        error.result = self
        raise error


class CommandFailed(WorkbridgeError):
    """Raised by `RunResult.check`: the command ran and did not exit with 0."""

    result: RunResult


def get_exit_status(result: RunResult | CommandResult) -> int:
    """Return the exit code, or 128 plus the number of the signal, as a shell reports them."""
    if result.exit_code is not None:
        return result.exit_code
    name = result.signal or "SIGTERM"
    # A worker reports a real-time signal by its number, as in SIG40.
    return 128 + (int(name[3:]) if name[3:].isdecimal() else getattr(signal, name, 0))


def get_result(document: OperationDocument) -> ToolResult:
    """Return the result of the ended operation `document`, or raise its error."""
    if document.result is not None:
        return document.result
    if document.error is not None:
        raise build_error(document.error, document.operation_id)
    raise NotStarted("Cancelled before it started", "CANCELLED", operation_id=document.operation_id)

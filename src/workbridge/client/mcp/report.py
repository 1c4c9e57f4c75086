"""Builds a command's tool result: its state, an excerpt of its output, and the next step."""

from mcp.types import CallToolResult, TextContent
from pydantic import BaseModel, Field

from workbridge import WorkbridgeError
from workbridge.client.mcp.access import format_error
from workbridge.client.mcp.terminal_text import TerminalTextFilter
from workbridge.client.results import get_result
from workbridge.protocol.api.documents import OperationDocument, OutputPage, State
from workbridge.protocol.results import CommandResult

# Per stream and tool result. A model's context is limited, and errors are usually at the end.
HEAD_CHARACTERS = 4_000
TAIL_CHARACTERS = 16_000


class CommandReport(BaseModel):
    operation_id: str
    state: State
    status: str = Field(description="The command's status, and the tool to call next.")
    exit_code: int | None = None
    signal: str | None = None
    timed_out: bool = False
    stdout: str
    stderr: str
    cursor: str = Field(description="Pass it to `wait` to get only the output after this.")
    changed_files: list[str] = Field([], description="What it changed; see `diff` and `undo`.")


class OutputExcerpt:
    """The first and last characters of a stream of any length."""

    def __init__(self) -> None:
        self._text = ""
        self._omitted_characters = 0

    def append_text(self, text: str) -> None:
        self._text += text
        if (excess_count := len(self._text) - HEAD_CHARACTERS - TAIL_CHARACTERS) > 0:
            self._text = self._text[:HEAD_CHARACTERS] + self._text[-TAIL_CHARACTERS:]
            self._omitted_characters += excess_count

    def __str__(self) -> str:
        if not self._omitted_characters:
            return self._text
        gap_marker = f"\n[... {self._omitted_characters} characters omitted ...]\n"
        return self._text[:HEAD_CHARACTERS] + gap_marker + self._text[HEAD_CHARACTERS:]


class CommandReportBuilder:
    """Accumulates the state and the output that one tool call receives for an operation."""

    def __init__(self, operation_id: str, cursor: str) -> None:
        self.operation_id = operation_id
        self.cursor = cursor
        self.document: OperationDocument | None = None
        self.incomplete_reason = ""
        """Why the report is incomplete, if it is."""
        self.changed_files: list[str] = []
        self._stdout, self._stderr = OutputExcerpt(), OutputExcerpt()
        self._stdout_filter, self._stderr_filter = TerminalTextFilter(), TerminalTextFilter()
        self._omitted_bytes = 0

    def add_page(self, page: OutputPage) -> None:
        self._stdout.append_text(self._stdout_filter.filter_text(page.stdout))
        self._stderr.append_text(self._stderr_filter.filter_text(page.stderr))
        self._omitted_bytes += page.omitted_bytes
        self.cursor = page.cursor

    def build_result(self) -> CallToolResult:
        """Call this once, after the last page."""
        self._stdout.append_text(self._stdout_filter.render_pending_line())
        self._stderr.append_text(self._stderr_filter.render_pending_line())
        document = self.document
        report = CommandReport(
            operation_id=self.operation_id,
            state=document.state if document else "queued",
            status="",
            stdout=str(self._stdout),
            stderr=str(self._stderr),
            cursor=self.cursor,
            changed_files=self.changed_files,
        )
        if document and isinstance(document.result, CommandResult):
            report.exit_code = document.result.exit_code
            report.signal = document.result.signal
            report.timed_out = document.result.timed_out
        report.status = self._describe_status()
        if self._omitted_bytes:
            report.status += f" {self._omitted_bytes} more bytes of output were not retained."
        if self._stdout_filter.has_removed_text or self._stderr_filter.has_removed_text:
            report.status += " Text overwritten by CR or backspace (progress bars) is omitted."
        streams = {"stdout": report.stdout, "stderr": report.stderr}
        sections = [f"<{name}>\n{text}</{name}>" for name, text in streams.items() if text]
        if self.changed_files:
            file_list = "".join(f"{line}\n" for line in self.changed_files)
            sections.append(f'<changes operation_id="{self.operation_id}">\n{file_list}</changes>')
        return CallToolResult(
            content=[TextContent(type="text", text="\n".join([*sections, report.status]))],
            structured_content=report.model_dump(),
            is_error=report.state == "failed",
        )

    def _describe_status(self) -> str:
        document = self.document
        if document and document.ended and not self.incomplete_reason:
            return _describe_final_state(document)
        summary = self.incomplete_reason or _describe_active_state(document)
        return (
            f"{summary} Do not run it again. Call `wait` with "
            f'operation_id="{self.operation_id}" and cursor="{self.cursor}", or `cancel` it.'
        )


def _describe_active_state(document: OperationDocument | None) -> str:
    if document and document.state == "running":
        return "Being cancelled." if document.cancel_requested else "Still running."
    blocker = f" behind {document.blocked_by}" if document and document.blocked_by else ""
    return f"Queued{blocker}; it will start automatically."


def _describe_final_state(document: OperationDocument) -> str:
    try:
        result = get_result(document)
    except WorkbridgeError as error:
        return format_error(error)
    if not isinstance(result, CommandResult):
        return "Done."
    if result.timed_out:
        return "Timed out and was killed. A larger timeout_seconds would give it longer."
    if document.state == "cancelled":
        return "Cancelled."
    return f"Ended by {result.signal}." if result.signal else f"Exit code {result.exit_code}."

"""`Work`: the request of any operation, whichever route admitted it.

Programs and jobs extend `ExecuteCommand`. Only the gateway constructs them: no route accepts these
bodies.
"""

from msgspec import Struct

from workbridge.protocol.tools import ExecuteCommand, ImportSource, ToolRequest


class InputFile(Struct):
    name: str
    source: ImportSource
    size: int
    sha256: str


class RunProgram(ExecuteCommand, tag="run_program", kw_only=True):
    """A script that may call its caller's tools. `timeout_ms` applies to each round."""

    functions: dict[str, str]
    """Maps the name of each shell function to the tool that it calls."""
    inputs: list[InputFile]
    max_artifact_bytes: int

    def __post_init__(self) -> None:
        """Skip the size limit of `command`: the script reaches the shell as a file."""

    @property
    def operation(self) -> str:
        return "execute_command"


class RunJob(ExecuteCommand, tag="run_job", kw_only=True):
    launch: str
    """A key for the job's cwd and variables, which may contain secrets and stay on the worker."""

    @property
    def operation(self) -> str:
        return "execute_command"


Work = ToolRequest | RunProgram | RunJob

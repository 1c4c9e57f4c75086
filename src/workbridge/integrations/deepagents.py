"""A workspace as a sandbox backend of LangChain's deepagents."""

from pathlib import PurePosixPath

from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
)
from deepagents.backends.sandbox import BaseSandbox

from workbridge import Client, WorkbridgeError
from workbridge.client.results import get_exit_status
from workbridge.integrations import _shell

TIMEOUT_EXIT_STATUS = 124
_ERROR_CODES: dict[type[Exception], str] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    ValueError: "invalid_path",
}


class WorkbridgeSandbox(BaseSandbox):
    """Runs commands in `workspace_id`, by default the only workspace of `client`."""

    def __init__(self, client: Client, workspace_id: str | None = None) -> None:
        self._client = client
        self._workspace = client.workspace(workspace_id)

    @property
    def id(self) -> str:
        if self._workspace.id is None:
            self._workspace.list_files(max_results=1, depth=1)  # looks the id up
        return f"workbridge:{self._workspace.id}"

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        result = self._workspace.run(f"exec 2>&1; {command}", timeout=timeout or None)
        output, exit_status = result.stdout + result.stderr, get_exit_status(result)
        if result.timed_out:
            output, exit_status = f"{output}\n[The command timed out.]", TIMEOUT_EXIT_STATUS
        return ExecuteResponse(output=output, exit_code=exit_status, truncated=result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload_file(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download_file(path) for path in paths]

    def _upload_file(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            command = _shell.build_write_command(_parse_absolute_path(path))
            _shell.check_file_result(self._workspace.run(command, stdin=content), path)
        except (OSError, ValueError, WorkbridgeError) as error:
            return FileUploadResponse(path=path, error=_get_error_code(error))
        return FileUploadResponse(path=path)

    def _download_file(self, path: str) -> FileDownloadResponse:
        content = bytearray()
        try:
            while True:
                command = _shell.build_read_command(_parse_absolute_path(path), len(content))
                _shell.check_file_result(result := self._workspace.run(command), path)
                page = _shell.get_complete_data(
                    self._client.operation(result.operation_id).output()
                )
                content += page
                if len(page) < _shell.PAGE_BYTES:
                    return FileDownloadResponse(path=path, content=bytes(content))
        except (OSError, ValueError, WorkbridgeError) as error:
            return FileDownloadResponse(path=path, error=_get_error_code(error))


def _parse_absolute_path(path: str) -> PurePosixPath:
    if not path.startswith("/"):
        raise ValueError(f"`path` must be absolute, not {path!r}")
    return PurePosixPath(path)


def _get_error_code(error: Exception) -> str:
    return _ERROR_CODES.get(type(error), str(error))

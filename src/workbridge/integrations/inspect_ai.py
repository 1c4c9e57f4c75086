"""The sandbox `workbridge` of Inspect AI. Its optional configuration is a workspace id."""

import secrets
import shlex
from pathlib import PurePath, PurePosixPath
from typing import Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from workbridge import AsyncClient, RunResult
from workbridge.client.results import get_exit_status
from workbridge.integrations import _shell

# A longer command is passed in a file, because a gateway accepts at most 1 MiB.
MAX_INLINE_COMMAND_BYTES = 2**19
NOT_EXECUTABLE_EXIT_STATUS = 126


class WorkbridgeSandboxEnvironment(SandboxEnvironment):
    """One sample, whose working directory is a new directory in the sandbox's /tmp."""

    def __init__(self, client: AsyncClient, workspace_id: str | None) -> None:
        super().__init__()
        self._client = client
        self._workspace = client.workspace(workspace_id)
        self._directory = PurePosixPath(f"/tmp/inspect-{secrets.token_hex(8)}")
        self._user_names: list[str] = []

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(config, str | None):
            raise TypeError(f"`config` must be a workspace id, not {type(config).__name__}")
        # Inspect makes `config` an absolute path if the task's directory has a file of that name.
        environment = cls(AsyncClient(), config and PurePath(config).name)
        try:
            command = f"mkdir {environment._directory} && id -u && whoami"
            environment._user_names = (await environment._run(command)).check().stdout.split()
        except BaseException:
            await environment._client.close()
            raise
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            sample = environment.as_type(cls)
            async with sample._client:
                await sample._run(f"chmod -R u+rwX {sample._directory}; rm -rf {sample._directory}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run `cmd` once: `timeout_retry` is ignored, and the worker's slots limit concurrency."""
        self._check_user(user)
        directory = shlex.quote(str(self._directory / (cwd or ".")))
        command = f"cd {directory} && exec -- {shlex.join(cmd)}"
        if len(command.encode()) > MAX_INLINE_COMMAND_BYTES:
            script_path = f"{self._directory}/.command-{secrets.token_hex(8)}"
            await self.write_file(script_path, f"/bin/rm {script_path}; {command}")
            command = f"source {script_path}"
        result = await self._run(command, stdin=input, env=env, timeout=timeout)
        if result.timed_out:
            raise TimeoutError(f"The command timed out after {timeout or 3600} s")
        exit_status = get_exit_status(result)
        if exit_status == NOT_EXECUTABLE_EXIT_STATUS and (
            f"{cmd[0]}: Permission denied" in result.stderr
        ):
            raise PermissionError(result.stderr.strip())
        stdout, stderr = result.stdout, result.stderr
        if result.truncated:
            operation = self._client.operation(result.operation_id)
            outputs = [await operation.output("stdout"), await operation.output("stderr")]
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
            if any(output.omitted_bytes or len(output.data) > limit for output in outputs):
                limit_text = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
                raise OutputLimitExceededError(limit_text, stdout + stderr)
            stdout, stderr = (output.data.decode(errors="replace") for output in outputs)
        return ExecResult(exit_status == 0, exit_status, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        self._check_user(user)
        command = _shell.build_write_command(self._directory / file)
        _shell.check_file_result(await self._run(command, stdin=contents), file)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        self._check_user(user)
        content = bytearray()
        while True:
            result = await self._run(
                _shell.build_read_command(self._directory / file, len(content))
            )
            _shell.check_file_result(result, file)
            output = await self._client.operation(result.operation_id).output()
            content += _shell.get_complete_data(output)
            if len(content) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                limit_text = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
                raise OutputLimitExceededError(limit_text, None)
            if len(output.data) < _shell.PAGE_BYTES:
                return content.decode() if text else bytes(content)

    async def _run(
        self,
        command: str,
        *,
        stdin: str | bytes | None = None,
        env: dict[str, str] | None = None,
        timeout: int | None = None,
    ) -> RunResult:
        # Detached, so that samples do not wait for each other's workspace lock.
        return await self._workspace.run(
            command, stdin=stdin, env=env, timeout=timeout, detached=True
        )

    def _check_user(self, user: str | None) -> None:
        if user is not None and user not in self._user_names:
            raise SandboxUserUnsupportedError(f"Commands run as the worker's user, not as {user!r}")


sandboxenv(name="workbridge")(WorkbridgeSandboxEnvironment)

"""Runs the environments' setup commands in their workspaces, before the worker connects."""

from pathlib import Path

from workbridge import logs
from workbridge.state import SetupError, write_private_file
from workbridge.worker.execution.command import run_to_exit
from workbridge.worker.sandbox.interface import SandboxBrokenError, SandboxBusyError, Sandboxes
from workbridge.worker.workspaces.registry import WorkspaceRegistry


async def run_environment_setups(
    workspaces: WorkspaceRegistry, sandboxes: Sandboxes, output_file: Path
) -> None:
    """Run every setup command in order, and raise `SetupError` at the first that fails.

    That command's output goes to `output_file` and not to the log, because it may hold secrets.
    """
    workdirs = workspaces.workdirs
    for name, environment in workspaces.environments.items():
        if not (setup := environment.setup):
            continue
        logs.log_event("environment_setup", workspace=name)
        subject = f"The setup command of environment {name}"
        try:
            result = await run_to_exit(
                sandboxes, workdirs[name], setup.command, setup.timeout_ms / 1000
            )
        except (SandboxBrokenError, SandboxBusyError) as error:
            raise SetupError(f"{subject} cannot start: {error}") from None
        if result.exit_code != 0:
            write_private_file(output_file, result.stdout + result.stderr)
            exit_reason = (
                f"exceeded its `timeoutMs` ({setup.timeout_ms})"
                if result.timed_out
                else f"ended with {result.signal or f'status {result.exit_code}'}"
            )
            raise SetupError(f"{subject} {exit_reason}. Its output is in {output_file}")

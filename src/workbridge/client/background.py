"""Starts a `workbridge up` that outlives this process."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from workbridge import state
from workbridge.client.control import list_running_workers
from workbridge.client.errors import WorkbridgeError
from workbridge.protocol.control import ControlStatus, GetStatus

START_TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.05


def get_log_file() -> Path:
    return state.get_state_directory() / "up.log"


def start_up_in_background(
    arguments: Sequence[str], cwd: str, variables: Mapping[str, str]
) -> ControlStatus:
    """Start `workbridge up ARGUMENTS` in `cwd` with `variables` added, and wait for it."""
    if list_running_workers("up"):
        raise WorkbridgeError(
            "`workbridge up` is already running. Add a directory with `workbridge workspace add`, "
            "or stop it with `workbridge down`"
        )
    log_path = get_log_file()
    state.write_private_file(log_path, "")
    state_variable = {"WORKBRIDGE_STATE_DIR": str(state.get_state_directory())}
    with log_path.open("ab") as log_file:
        process = subprocess.Popen(
            # -P: Python must not import from a directory that commands can write to.
            [sys.executable, "-P", "-m", "workbridge", "up", *arguments],
            cwd=cwd,
            env={**os.environ, **state_variable, **variables},
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,  # MCP clients kill their server's whole process group
        )
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while (status := _get_status_if_ready(process.pid)) is None:
        if process.poll() is not None:
            reason = log_path.read_text(errors="replace").strip().removeprefix("workbridge: ")
            raise WorkbridgeError(f"`workbridge up` could not start: {reason[-2000:]}")
        if time.monotonic() > deadline:
            process.terminate()
            raise WorkbridgeError(
                f"`workbridge up` was not ready in {START_TIMEOUT_SECONDS} s: see {log_path}"
            )
        time.sleep(POLL_INTERVAL_SECONDS)
    return status


def _get_status_if_ready(pid: int) -> ControlStatus | None:
    for worker in list_running_workers("up"):
        with suppress(WorkbridgeError):  # It is exiting.
            status = worker.send_request(GetStatus(), ControlStatus)
            if status.pid == pid and status.is_ready:
                return status
    return None

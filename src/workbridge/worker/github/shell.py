"""Runs a shell script outside the sandbox: the token command, or git on a pushed pack."""

import asyncio
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


class ScriptFailedError(Exception):
    """The message is a predicate, such as "exited with status 1". It never quotes the output."""


async def run_script(
    script: str, cwd: Path, timeout: float, environment: Mapping[str, str] | None = None
) -> bytes:
    """Return the stdout of `script`. Its process group is killed after `timeout` seconds."""
    try:
        process = await asyncio.create_subprocess_shell(
            script,
            cwd=cwd,
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        raise ScriptFailedError(f"could not be started ({error.strerror})") from None
    try:
        async with asyncio.timeout(timeout):
            stdout, _ = await process.communicate()
    except TimeoutError:
        raise ScriptFailedError(f"did not exit within {timeout} s") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    if process.returncode:
        raise ScriptFailedError(f"exited with status {process.returncode}")
    return stdout

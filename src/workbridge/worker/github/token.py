"""Runs `--github-token-command`, and caches the token that it prints."""

import asyncio
import re
import time
from pathlib import Path

from workbridge.worker.github.shell import ScriptFailedError, run_script
from workbridge.worker.network.rejections import RequestRejectedError

_CACHE_TTL_S = 300  # A GitHub App's token is valid for an hour.
_COMMAND_TIMEOUT_S = 30


class TokenSource:
    def __init__(self, command: str) -> None:
        self._command = command
        self._refresh_task: asyncio.Task[str] | None = None
        self._token = ""
        self._expiry_time = 0.0

    async def get_token(self) -> str:
        """Concurrent callers share one run of the command, and its failure too."""
        # Wall-clock time, because the monotonic clock stops while the machine is suspended.
        if time.time() < self._expiry_time:
            return self._token
        if not self._refresh_task or self._refresh_task.done():
            self._refresh_task = asyncio.create_task(self._refresh_token())
            # Marks the exception as retrieved, in case every caller was cancelled.
            self._refresh_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([task := self._refresh_task])  # A cancellation does not reach `task`.
        return task.result()

    async def _refresh_token(self) -> str:
        self._token = await self._run_command()
        self._expiry_time = time.time() + _CACHE_TTL_S
        return self._token

    def invalidate_cache(self) -> None:
        self._expiry_time = 0.0

    async def _run_command(self) -> str:
        try:
            # Not in the worker's current directory, which may be a workspace.
            token = (await run_script(self._command, Path.home(), _COMMAND_TIMEOUT_S)).strip()
            if not re.fullmatch(rb"[!-~]+", token):
                raise ScriptFailedError("did not print exactly one token")
        except ScriptFailedError as error:
            raise RequestRejectedError(
                f"The worker's --github-token-command {error}. The machine's owner must fix it", 502
            ) from None
        return token.decode()

"""All of a worker's guards: one for each workspace and conversation worktree."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from workbridge import logs
from workbridge.threads import run_in_thread
from workbridge.worker.approvals import ApprovalRegistry
from workbridge.worker.sandbox.guard.guard import CheckoutGuard
from workbridge.worker.sandbox.guard.store import find_unfinished_checkout
from workbridge.worker.sandbox.interface import SandboxBusyError
from workbridge.worker.sandbox.storage import SandboxStorage, remove_tree
from workbridge.worker.workdir import Workdir

_MAX_IDLE_GUARDS = 8


class GuardRegistry:
    def __init__(self, storage: SandboxStorage, approvals: ApprovalRegistry) -> None:
        self._storage = storage
        self._approvals = approvals
        self._guards: dict[Path, CheckoutGuard] = {}

    def get_guard(self, workdir: Workdir) -> CheckoutGuard:
        """A lane has the guard of its workspace."""
        root = workdir.parent_checkout or workdir.root
        if not (guard := self._guards.get(root)):
            directory = self._storage.get_guard_directory(root)
            checkout = replace(workdir, root=root, parent_checkout=None)
            guard = self._guards[root] = CheckoutGuard(checkout, directory, self._approvals)
        elif not workdir.parent_checkout:
            guard.workdir = workdir
        return guard

    def check_write(self, workdir: Workdir, path: str, descriptor: int) -> None:
        """As `CheckoutGuard.check_write`, with `path` relative to the root of `workdir`."""
        guard = self._guards[workdir.parent_checkout or workdir.root]
        guard.check_write(workdir.root / path, descriptor)

    async def recover(self) -> None:
        """Review what a previous worker's operations left, and submit its pending requests."""
        for directory in self._storage.list_guard_directories():
            try:
                if workdir := find_unfinished_checkout(directory):
                    await self._storage.acquire_lock()  # its commands have exited after this
                    guard = self.get_guard(workdir)
                    await guard.update()
                    await guard.close()
            except (OSError, SandboxBusyError) as error:
                logs.log_event("quarantine_failed", logging.WARNING, cause=error)

    async def close_idle_guards(self, idle_timeout: float) -> None:
        """Release the watches of guards that are idle for `idle_timeout` seconds, or too many."""
        idle_guards = [guard for guard in self._guards.values() if guard.is_evictable]
        idle_guards.sort(key=lambda guard: guard.last_used_at, reverse=True)
        for index, guard in enumerate(idle_guards):
            has_expired = time.monotonic() - guard.last_used_at >= idle_timeout
            if (has_expired or index >= _MAX_IDLE_GUARDS) and guard.is_evictable:
                await guard.close()

    async def discard(self, root: Path) -> None:
        """Delete the record of the checkout `root`, which is being deleted."""
        if guard := self._guards.pop(root, None):
            await guard.close(is_forced=True)
            guard.withdraw_requests()
        with suppress(OSError):
            await run_in_thread(partial(remove_tree, self._storage.get_guard_directory(root)))

    async def close(self) -> None:
        for guard in list(self._guards.values()):
            await guard.close(is_forced=True)

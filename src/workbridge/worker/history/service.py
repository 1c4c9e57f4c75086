"""Connects the blocking `History` to the worker's event loop and to its workdirs."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from workbridge import logs
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.fields import MIB
from workbridge.state import SetupError
from workbridge.tasks import BackgroundTasks
from workbridge.threads import ThreadUnavailableError, run_in_thread
from workbridge.worker.history.engine import History
from workbridge.worker.history.models import (
    ChangeSummary,
    Checkout,
    EngineSettings,
    HistoryError,
    StorageError,
)
from workbridge.worker.history.settings import HistorySettings
from workbridge.worker.path_policy import get_path_policy
from workbridge.worker.sandbox.git.global_config import read_owner_ignore_rules
from workbridge.worker.sandbox.git.layout import find_external_git_directories
from workbridge.worker.workdir import Workdir

MAINTENANCE_INTERVAL_SECONDS = 60
# A shorter wait for a first scan is neither logged nor worth a suspension.
LONG_WAIT_SECONDS = 1.0
_NO_CHANGES = ChangeSummary()


@dataclass(slots=True)
class RegisteredCheckout:
    workdir: Workdir
    key: str
    """Its key in `History`."""
    preparation: asyncio.Task[str | None]
    """Registers and scans it. The result is why it could not be registered, or None."""
    full_scan_reason: str | None = None
    """The last reason that was logged."""
    is_removed: bool = False
    """Its removal has started, so the next use must register it again."""
    has_logged_wait: bool = False

    async def wait_until_scanned(self, on_long_wait: Callable[[], None] | None = None) -> None:
        """Wait for `preparation`, which a cancellation leaves running.

        After `LONG_WAIT_SECONDS`, tell the owner and call `on_long_wait`.
        """
        if not self.preparation.done():
            await asyncio.wait([self.preparation], timeout=LONG_WAIT_SECONDS)
        if self.preparation.done():
            return
        if not self.has_logged_wait:
            self.has_logged_wait = True
            reason = "commands and writes wait until history has scanned the checkout, for undo"
            logs.log_event("history_scanning", key=self.workdir.key, reason=reason)
        if on_long_wait:
            on_long_wait()
        await asyncio.wait([self.preparation])


class HistoryService:
    """The history of every workdir. Raises `SetupError` if its store cannot be opened."""

    def __init__(self, settings: HistorySettings, worker_directory: Path) -> None:
        engine_settings = EngineSettings(
            max_age_seconds=settings.history_days * 86400,
            max_total_bytes=settings.history_max_mb * MIB,
            max_file_bytes=settings.history_max_file_mb * MIB,
            global_ignore_rules=read_owner_ignore_rules(),
        )
        try:
            self.engine = History(worker_directory, engine_settings)
        except StorageError as error:
            raise SetupError(f"{error}. Fix that, or run with --no-history.") from None
        self._checkouts: dict[IsolationKey, RegisteredCheckout] = {}
        self._workspace_roots: dict[str, Path] = {}
        self._tasks = BackgroundTasks()

    def set_workspaces(self, workspaces: Iterable[Workdir]) -> None:
        """Start the first snapshot of each new one of `workspaces`, in the background."""
        self._workspace_roots = {}
        for workdir in workspaces:
            self._workspace_roots[workdir.key.workspace] = workdir.root
            self.register_checkout(workdir)

    async def open_checkout(self, workdir: Workdir) -> RegisteredCheckout:
        """Return the checkout of `workdir`, once its first scan has ended."""
        checkout = self.register_checkout(workdir)
        await checkout.wait_until_scanned()
        return checkout

    def log_scan_mode(self, checkout: RegisteredCheckout) -> None:
        """Log it if the operations of `checkout` have started to need full scans."""
        status = self.engine.get_status(checkout.key)
        if status and status.full_scan_reason != checkout.full_scan_reason:
            checkout.full_scan_reason = reason = status.full_scan_reason
            if reason:
                key = checkout.workdir.key
                logs.log_event("history_full_scans", logging.WARNING, key=key, cause=reason)

    async def run_maintenance_periodically(self) -> None:
        while True:
            await asyncio.sleep(MAINTENANCE_INTERVAL_SECONDS)
            await self.run_maintenance()

    async def run_maintenance(self) -> None:
        """Delete the history of deleted worktrees, close removed workspaces, apply retention."""
        try:
            for key, checkout in list(self._checkouts.items()):
                if not checkout.preparation.done():
                    continue
                if (key.instance or key.worktree) and not os.path.lexists(checkout.workdir.root):
                    self._unregister(checkout, self.engine.remove_checkout)
                elif key.workspace not in self._workspace_roots:
                    self._unregister(checkout, self.engine.close_checkout)
            await run_in_thread(self.engine.run_maintenance)
        except (HistoryError, ThreadUnavailableError) as error:
            logs.log_event("history_failed", logging.WARNING, cause=error)

    async def close(self) -> None:
        self.engine.abort_scans()
        await self._tasks.close()
        self.engine.close()

    def register_checkout(self, workdir: Workdir) -> RegisteredCheckout:
        """Return the checkout of `workdir`, and start its first scan if it is new."""
        checkout = self._checkouts.get(workdir.key)
        previous = checkout.preparation if checkout else None
        has_failed = previous and previous.done() and previous.result()
        if (
            not checkout
            or checkout.is_removed
            or has_failed
            or checkout.workdir.root != workdir.root
        ):
            key = f"{workdir.key.workspace}/{workdir.key.instance}/{workdir.key.worktree}"
            preparation = self._tasks.spawn(self._prepare(key, workdir, previous))
            checkout = self._checkouts[workdir.key] = RegisteredCheckout(workdir, key, preparation)
        return checkout

    async def _prepare(
        self, key: str, workdir: Workdir, previous: asyncio.Task[str | None] | None
    ) -> str | None:
        if previous:
            await asyncio.wait([previous])
        try:
            await run_in_thread(lambda: self.engine.add_checkout(_describe_checkout(key, workdir)))
        except (HistoryError, OSError) as error:
            logs.log_event("history_failed", logging.WARNING, key=workdir.key, cause=error)
            return str(error)
        start_time = time.monotonic()
        # The next operation scans again, and reports a failure on its stderr.
        with suppress(HistoryError, ThreadUnavailableError):
            await run_in_thread(partial(self.engine.prepare_checkout, key))
        checkout = self._checkouts[workdir.key]
        if checkout.has_logged_wait:
            scan_ms = round((time.monotonic() - start_time) * 1000)
            logs.log_event("history_scanned", key=workdir.key, scan_ms=scan_ms)
        self.log_scan_mode(checkout)
        return None

    def _unregister(self, checkout: RegisteredCheckout, remove: Callable[[str], None]) -> None:
        """Call `remove` in place of the preparation, so that a new registration follows it."""

        async def run_removal() -> None:
            with suppress(HistoryError, ThreadUnavailableError):  # Retention deletes it later.
                await run_in_thread(partial(remove, checkout.key))
            if self._checkouts.get(checkout.workdir.key) is checkout:
                del self._checkouts[checkout.workdir.key]

        checkout.is_removed = True
        checkout.preparation = self._tasks.spawn(run_removal())


class OperationRecording:
    """Records the changes of one operation. `finish` must be called once `begin` was."""

    def __init__(
        self,
        service: HistoryService,
        checkout: RegisteredCheckout,
        operation_id: str,
        principal: str,
        kind: str,
        summary: str,
    ) -> None:
        self.changes = _NO_CHANGES
        """Set by `finish`."""
        self._service = service
        self._checkout = checkout
        self._arguments = (checkout.key, operation_id, principal, kind, summary)
        self._is_active = False

    async def begin(self) -> None:
        """Call this immediately before the first effect. Raises `ThreadUnavailableError`."""
        engine = self._service.engine
        self._is_active = True
        if engine.try_begin(*self._arguments):
            return
        try:
            await run_in_thread(partial(engine.begin, *self._arguments))
        except HistoryError as error:
            preparation = self._checkout.preparation
            cause = (preparation.done() and preparation.result()) or error
            self.changes = ChangeSummary(warnings=(f"not recorded: {cause}",))
            self._is_active = False

    async def finish(self) -> ChangeSummary:
        """Call this after the last process has exited. A second call only returns the result."""
        if not self._is_active:
            return self.changes
        self._is_active = False
        engine, (key, operation_id, *_) = self._service.engine, self._arguments
        changes = engine.try_finish(key, operation_id)
        if changes is None:
            try:
                changes = await run_in_thread(partial(engine.finish, key, operation_id))
            except ThreadUnavailableError:  # Blocking the loop is better than losing the record.
                changes = engine.finish(key, operation_id)
            self._service.log_scan_mode(self._checkout)
        self.changes = changes
        return changes


def _describe_checkout(key: str, workdir: Workdir) -> Checkout:
    git_directory, common_directory = find_external_git_directories(workdir)
    # A hidden directory may hold the history itself.
    excluded_directories = tuple(get_path_policy(workdir).relative_hidden_paths)
    return Checkout(key, workdir.root, git_directory, common_directory, excluded_directories)

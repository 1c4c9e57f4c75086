"""Schedules the reviews of one checkout, and submits its quarantined changes for approval.

Whatever changes between `begin_operation` and `finish_operation` is attributed to an operation,
and everything else to the owner. Without a file system event, neither call does any work.
"""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from workbridge import logs
from workbridge.protocol.errors import Failure
from workbridge.state import release_reserve_if_full
from workbridge.tasks import BackgroundTasks
from workbridge.threads import run_in_thread, run_to_completion
from workbridge.worker.approvals import ApprovalRegistry, ApprovalRequest
from workbridge.worker.sandbox.guard.checkout import ChangeListing, GuardedCheckout
from workbridge.worker.sandbox.guard.files import MAX_FILE_BYTES, FileContent, get_tree_mode
from workbridge.worker.sandbox.guard.store import BUSY_MARKER
from workbridge.worker.workdir import Workdir

_EVENT_DELAY_SECONDS = 0.05
_POLL_SECONDS = 1.0
_MAX_DEFERRALS = 4
_MAX_MESSAGES = 20


@dataclass(eq=False)
class GuardedOperation:
    root: Path
    started_at: float = field(default_factory=time.monotonic)
    messages: dict[Path, str] = field(default_factory=dict)


class CheckoutGuard:
    def __init__(self, workdir: Workdir, directory: Path, approvals: ApprovalRegistry) -> None:
        """`workdir` is not a lane. `directory` holds the `GuardStore`. This does no I/O."""
        self.workdir, self._directory, self._approvals = workdir, directory, approvals
        self.shadowed_paths: dict[Path, tuple[int, int]] = {}
        """Replaced by another object whenever sandboxes must update their mounts."""
        self.borrowed_directories: frozenset[Path] = frozenset()
        """The value of `Workdir.borrowed_directories` as of the last review."""
        self.mount_listeners: set[Callable[[], Awaitable[None]]] = set()
        """One for each running sandbox. Each is awaited after such a replacement."""
        self.last_used_at = time.monotonic()
        self._checkout: GuardedCheckout | None = None
        self._operations: set[GuardedOperation] = set()
        self._lock = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._tasks = BackgroundTasks()
        self._timer: asyncio.TimerHandle | None = None
        self._tick_timer: asyncio.TimerHandle | None = None
        self._busy_marker = directory / BUSY_MARKER
        self._is_marked_busy = False
        self._has_unreviewed_operation = False
        self._deferral_count = 0
        self._is_poll_due = False
        self._submitted: dict[Path, ChangeListing] = {}

    @property
    def is_evictable(self) -> bool:
        is_in_use = self._operations or self.mount_listeners or self._lock.locked()
        return self._checkout is not None and not is_in_use

    async def update(self) -> None:
        """Review any change. Raises `OSError`, and then no operation may start."""
        if self._needs_review() or (self._checkout and self._checkout.lacks_mount_point):
            await self._review(may_defer=False)

    async def begin_operation(self, root: Path) -> GuardedOperation:
        """Call this before an operation in `root`, the checkout or a lane, can have an effect."""
        await self.update()
        # A review may have begun as that one ended.
        while not self._checkout or self._checkout.lacks_mount_point or self._lock.locked():
            async with self._lock:
                pass
            if not self._checkout or self._checkout.lacks_mount_point:
                await self.update()
        if not self._is_marked_busy:
            try:
                self._busy_marker.touch()
            except OSError:
                release_reserve_if_full()
                self._busy_marker.touch()
            self._is_marked_busy = True
        self._operations.add(operation := GuardedOperation(root))
        self._schedule_tick()
        return operation

    async def finish_operation(self, operation: GuardedOperation) -> list[str]:
        """Call this after its last effect. Return the lines for its stderr. It raises no error."""
        try:
            if self._needs_review(operation):
                await self._review(may_defer=False, finishing=operation)
        except OSError as error:
            self._has_unreviewed_operation = True
            logs.log_event("quarantine_failed", logging.WARNING, key=self.workdir.key, cause=error)
        finally:
            self._remove_operation(operation)
        lines = list(operation.messages.values())
        if len(lines) > _MAX_MESSAGES:
            lines[_MAX_MESSAGES:] = [f"{len(lines) - _MAX_MESSAGES} more files are quarantined"]
        return lines

    def cancel_operation(self, operation: GuardedOperation, *, has_started: bool) -> None:
        """End `operation`, whose processes, if it `has_started`, have not exited yet."""

        async def finish_later() -> None:
            await asyncio.sleep(_POLL_SECONDS)
            await self.finish_operation(operation)

        if has_started:
            self._tasks.spawn(finish_later())
        else:
            self._remove_operation(operation)

    @asynccontextmanager
    async def guard_writes(self, root: Path, report: Callable[[str], None]) -> AsyncIterator[None]:
        """Make the block an operation in `root`, and pass each of its messages to `report`."""
        operation = await self.begin_operation(root)
        try:
            yield
        finally:
            for message in await self.finish_operation(operation):
                report(message)

    @asynccontextmanager
    async def guard_undo(self, root: Path, report: Callable[[str], None]) -> AsyncIterator[None]:
        """As `guard_writes`, for a block that may also replace the shadowed config."""
        with ExitStack() as stack:
            async with self.guard_writes(root, report):
                if checkout := self._checkout:
                    checkout.undo_marks.add(mark := object())
                    stack.callback(checkout.undo_marks.discard, mark)
                yield

    def check_write(self, path: Path, descriptor: int) -> None:
        """Raise `Failure` if the file at `descriptor` is quarantined and must not become `path`.

        A file tool calls this on its thread, inside `guard_writes`.
        """
        if self._checkout and self._checkout.find_auto_run_name(path):
            status = os.fstat(descriptor)
            if status.st_size > MAX_FILE_BYTES:
                message = f"An auto-run file cannot exceed {MAX_FILE_BYTES} bytes"
                raise Failure("WRITE_LIMIT_EXCEEDED", message)
            content = FileContent(get_tree_mode(status), os.pread(descriptor, status.st_size, 0))
            coroutine = self._quarantine_write(path, content)
            asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _quarantine_write(self, path: Path, content: FileContent) -> None:
        async with self._lock:
            checkout = await self._open_checkout()
            change = await run_in_thread(partial(checkout.quarantine_write, path, content))
            self._submit_requests(checkout)
        if change:
            message = f"Nothing was written. That file {change.describe()}"
            raise Failure("INVALID_PATH", message)

    async def close(self, *, is_forced: bool = False) -> None:
        """Review for the last time and release the watches. A later call opens them again.

        Unless `is_forced`, nothing is released if an operation or a sandbox starts meanwhile.
        """
        if self._checkout:
            with suppress(OSError):
                await self.update()
        if is_forced:
            await self._tasks.close()
        async with self._lock:
            if not is_forced and (self._operations or self.mount_listeners):
                return
            self._operations.clear()
            for timer in filter(None, (self._timer, self._tick_timer)):
                timer.cancel()
            self._timer = self._tick_timer = None
            self._clear_busy_marker()
            if self._checkout:
                self._set_reader(is_enabled=False)
                self._checkout.tree.close()
                self._checkout = None

    def withdraw_requests(self) -> None:
        for path in self._submitted:
            self._approvals.withdraw("quarantined_change", self.workdir.key.workspace, str(path))

    def _needs_review(self, finishing: GuardedOperation | None = None) -> bool:
        checkout = self._checkout
        if not checkout or self._lock.locked() or self._has_unreviewed_operation:
            return True
        checkout.tree.read_events()
        if checkout.needs_idle_review and self._operations <= {finishing}:
            return True
        return checkout.tree.needs_review or checkout.is_incomplete

    def _remove_operation(self, operation: GuardedOperation) -> None:
        self._operations.discard(operation)
        self.last_used_at = time.monotonic()
        self._schedule_tick()

    def _schedule_tick(self) -> None:
        if not self._tick_timer:
            self._tick_timer = self._loop.call_later(_POLL_SECONDS, self._handle_tick)

    def _handle_tick(self) -> None:
        """Clear the marker late, so that consecutive commands share it, and poll during a job."""
        self._tick_timer = None
        self._clear_busy_marker()
        if self._has_unreviewed_operation and self._checkout:
            self._schedule_review(0)
            self._schedule_tick()
        if self._operations and self._checkout:
            self._schedule_tick()
            # A write through a memory mapping causes no event until the file is closed.
            if any(time.monotonic() - op.started_at > _POLL_SECONDS for op in self._operations):
                self._is_poll_due = True
                self._schedule_review(0)

    def _clear_busy_marker(self) -> None:
        is_reviewed = self._checkout and not self._checkout.is_incomplete
        if is_reviewed and not (self._operations or self._has_unreviewed_operation):
            with suppress(OSError):
                self._busy_marker.unlink(missing_ok=True)
                self._is_marked_busy = False

    async def _open_checkout(self) -> GuardedCheckout:
        if not self._checkout:
            self._checkout = await run_in_thread(
                partial(GuardedCheckout, self.workdir, self._directory)
            )
            self._has_unreviewed_operation |= self._busy_marker.exists()
        return self._checkout

    async def _review(self, *, may_defer: bool, finishing: GuardedOperation | None = None) -> None:
        async def review_with_lock() -> None:
            async with self._lock:
                checkout = await self._open_checkout()
                is_suspect = bool(self._operations) or self._has_unreviewed_operation
                is_idle = self._operations <= {finishing}
                self._set_reader(is_enabled=False)
                try:
                    messages = await run_in_thread(
                        partial(
                            checkout.review,
                            is_suspect=is_suspect,
                            is_idle=is_idle,
                            may_defer=may_defer,
                        )
                    )
                finally:
                    self._set_reader(is_enabled=True)
                self._has_unreviewed_operation = False
                self._submit_requests(checkout)
                for path, message in messages:
                    self._report_message(path, message)
                self.borrowed_directories = checkout.borrowed_directories
                if checkout.mounts != self.shadowed_paths and not checkout.lacks_mount_point:
                    self.shadowed_paths = dict(checkout.mounts)
                    for listener in list(self.mount_listeners):
                        with suppress(EOFError, OSError):  # it has exited, or retries by itself
                            await listener()
                if finishing:
                    self._remove_operation(finishing)
                elif is_suspect or self._is_marked_busy:
                    self._schedule_tick()

        # A review that was cancelled halfway would race with the next one.
        await run_to_completion(asyncio.create_task(review_with_lock()))

    def _set_reader(self, *, is_enabled: bool) -> None:
        if self._checkout and (watcher := self._checkout.tree.watcher):
            if is_enabled:
                self._loop.add_reader(watcher.fileno(), self._handle_readable)
            else:
                self._loop.remove_reader(watcher.fileno())

    def _handle_readable(self) -> None:
        self._set_reader(is_enabled=False)
        self._schedule_review(_EVENT_DELAY_SECONDS)

    def _schedule_review(self, delay_seconds: float) -> None:
        if not self._timer:
            self._timer = self._loop.call_later(
                delay_seconds, lambda: self._tasks.spawn(self._review_in_background())
            )

    async def _review_in_background(self) -> None:
        self._timer = None
        if not (checkout := self._checkout):
            return
        if self._is_poll_due and not self._lock.locked():
            self._is_poll_due, checkout.tree.has_changes = False, True
        if not self._needs_review():
            self._set_reader(is_enabled=True)
            return
        with suppress(OSError):  # the end of the operation reports an error that persists
            await self._review(may_defer=self._deferral_count < _MAX_DEFERRALS)
        is_deferred = checkout.is_incomplete and self._deferral_count < _MAX_DEFERRALS
        self._deferral_count = self._deferral_count + 1 if is_deferred else 0
        if is_deferred:
            self._schedule_review(_EVENT_DELAY_SECONDS)

    def _report_message(self, path: Path, message: str) -> None:
        logs.log_event(
            "git_guarded", logging.WARNING, key=self.workdir.key, note=f"{path} {message}"
        )
        operations = [op for op in self._operations if path.is_relative_to(op.root)]
        for operation in operations or self._operations:
            name = path.relative_to(operation.root) if operations else path
            operation.messages[path] = f"{name} {message}"

    def _submit_requests(self, checkout: GuardedCheckout) -> None:
        for path, listing in checkout.listings.items():
            if self._submitted.get(path) != listing:
                resolve = partial(self._resolve_change, path, listing.digest)
                self._approvals.submit(
                    ApprovalRequest(
                        kind="quarantined_change",
                        workspace=self.workdir.key.workspace,
                        target=str(path),
                        diff=listing.diff,
                        revision=listing.digest,
                        on_allow=partial(resolve, is_allowed=True),
                        on_deny=partial(resolve, is_allowed=False),
                    )
                )
        self._submitted = checkout.listings

    async def _resolve_change(self, path: Path, digest: str, *, is_allowed: bool) -> None:
        async with self._lock:
            checkout = await self._open_checkout()
            await run_in_thread(
                partial(checkout.resolve_change, path, digest, is_allowed=is_allowed)
            )
            self._submit_requests(checkout)

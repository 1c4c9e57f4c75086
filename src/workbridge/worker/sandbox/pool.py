"""Implements `Sandboxes`: starts sandboxes on demand, and stops those that stay idle."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.errors import Failure
from workbridge.tasks import wait_for_event
from workbridge.threads import run_in_thread
from workbridge.worker.approvals import ApprovalRegistry
from workbridge.worker.sandbox import failures
from workbridge.worker.sandbox.backends import create_backend
from workbridge.worker.sandbox.guard.registry import GuardRegistry
from workbridge.worker.sandbox.inside.wire import MAX_ERROR_BYTES
from workbridge.worker.sandbox.interface import (
    Executor,
    ProcessSpec,
    SandboxBrokenError,
    SandboxBusyError,
    SandboxExtension,
)
from workbridge.worker.sandbox.sandbox import START_TIMEOUT_SECONDS, Sandbox, SandboxOutdatedError
from workbridge.worker.sandbox.settings import SandboxSettings
from workbridge.worker.sandbox.sockets.loopback import Loopback
from workbridge.worker.sandbox.sockets.ports import SandboxPorts
from workbridge.worker.sandbox.storage import SandboxStorage, remove_tree
from workbridge.worker.workdir import Workdir, describe_locked_directory

IDLE_TIMEOUT_SECONDS = 300.0
MAX_IDLE_SANDBOXES = 32
_PROBE_STATUS = 7


class SandboxPool:
    def __init__(
        self,
        settings: SandboxSettings,
        directory: Path,
        extensions: Sequence[SandboxExtension],
        idle_timeout: float = IDLE_TIMEOUT_SECONDS,
        approvals: ApprovalRegistry | None = None,
    ) -> None:
        self._settings = settings
        self._settings_by_workspace: Mapping[str, SandboxSettings] = {}
        self._backend = create_backend(settings)
        self._storage = SandboxStorage(directory)
        self.guards = GuardRegistry(self._storage, approvals or ApprovalRegistry())
        self._extensions = extensions
        self._idle_timeout = idle_timeout
        self._sandboxes: dict[IsolationKey, Sandbox] = {}
        self._retired: list[Sandbox] = []
        """Sandboxes with outdated settings. They take no command, and stop once they are idle."""
        self._locks: WeakValueDictionary[IsolationKey, asyncio.Lock] = WeakValueDictionary()
        self._eviction_task: asyncio.Task[None] | None = None
        self._closed = asyncio.Event()

    def set_settings(
        self, settings: SandboxSettings, by_workspace: Mapping[str, SandboxSettings]
    ) -> None:
        self._settings, self._settings_by_workspace = settings, by_workspace

    async def probe(self) -> None:
        # No workspace id contains a slash.
        workdir = Workdir(IsolationKey("/probe"), self._storage.directory / "probe", home="/probe")
        try:
            workdir.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise failures.classify_exception(error) from error
        spec = ProcessSpec(f"exit {_PROBE_STATUS}")
        try:
            with closing(await self.acquire(workdir, lambda: spec)) as executor:
                await self._run_probe(executor)
        finally:
            await self.discard(workdir)
            await self.guards.discard(workdir.root)

    async def acquire(self, workdir: Workdir, build_spec: Callable[[], ProcessSpec]) -> Executor:
        async with self._get_lock(workdir.key):
            try:
                return await self._acquire_executor(workdir, build_spec)
            except SandboxBusyError, Failure:
                raise
            except Exception as error:
                directories = self._storage.get_directories(workdir)
                git_directory = (workdir.parent_checkout or workdir.root) / ".git"
                if cause := describe_locked_directory(
                    workdir.root, git_directory, directories.home, directories.tmp, directories.shm
                ):
                    raise SandboxBrokenError(cause) from None
                if not os.path.isdir(workdir.root):
                    message = "The workspace's directory is gone"
                    raise Failure("REGISTRATION_INVALID", message) from None
                if isinstance(error, SandboxBrokenError):
                    raise
                raise failures.classify_exception(error) from error

    def get_ports(self, key: IsolationKey) -> SandboxPorts | None:
        sandboxes = self._sandboxes.get(key), *reversed(self._list_retired(key))
        return next(
            (sandbox.ports for sandbox in sandboxes if sandbox and not sandbox.is_idle), None
        )

    async def discard(self, workdir: Workdir) -> None:
        async with self._get_lock(workdir.key):
            await self._stop_sandbox(workdir.key)
            await self._stop_retired(workdir.key, only_idle=False)
            private_directory = self._storage.get_directories(workdir).private
            with suppress(OSError):  # no thread is available, or a path exceeds PATH_MAX
                await run_in_thread(partial(remove_tree, private_directory))
            if workdir.key.instance and not workdir.writable:  # a conversation worktree
                await self.guards.discard(workdir.root)
            else:
                await self.guards.get_guard(workdir).close()

    async def close(self) -> None:
        self._closed.set()
        if self._eviction_task:
            await self._eviction_task
        await asyncio.gather(*map(self._lock_and_stop_sandbox, {*self._sandboxes, *self._locks}))
        await self.guards.close()
        self._storage.release_lock()

    async def _run_probe(self, executor: Executor) -> None:
        executor.start()
        try:
            async with asyncio.timeout(START_TIMEOUT_SECONDS):
                exit_status = await executor.wait()
        except TimeoutError:
            raise SandboxBrokenError(
                f"bash did not exit within {START_TIMEOUT_SECONDS} s"
            ) from None
        if exit_status.status == _PROBE_STATUS:
            return
        if exit_status.status == -signal.SIGKILL and not exit_status.notes:
            raise failures.build_killed_error()
        lines = [f"bash exited with status {exit_status.status}", *exit_status.notes]
        with suppress(BlockingIOError):  # it wrote nothing, and the pipe is still open
            lines.append(os.read(executor.stderr, MAX_ERROR_BYTES // 2).decode(errors="replace"))
        raise failures.classify_process_error("\n".join(lines), self._backend.suggest_fix)

    def _get_lock(self, key: IsolationKey) -> asyncio.Lock:
        """Return the lock to hold while `key`'s sandbox starts, stops or prepares a command."""
        sandbox = self._sandboxes.get(key)
        return sandbox.lock if sandbox else self._locks.setdefault(key, asyncio.Lock())

    async def _acquire_executor(
        self, workdir: Workdir, build_spec: Callable[[], ProcessSpec]
    ) -> Executor:
        sandbox = self._sandboxes.get(workdir.key)
        settings = self._settings_by_workspace.get(workdir.key.workspace, self._settings)
        is_intact = sandbox is not None and sandbox.is_intact()
        if not (sandbox and is_intact and sandbox.is_current_for(workdir, settings)):
            if sandbox and is_intact and not sandbox.is_idle:
                self._retired.append(self._sandboxes.pop(workdir.key))
            await self._stop_sandbox(workdir.key)
            await self._stop_retired(workdir.key, only_idle=True)
            sandbox = await self._start_sandbox(workdir, settings)
        try:
            return await sandbox.acquire_executor(build_spec())
        except SandboxOutdatedError:
            return await self._acquire_executor(workdir, build_spec)
        except Exception:
            # The next attempt needs a new sandbox: this one may have inherited a resource limit
            # that the worker no longer has.
            if not sandbox.executor_count:
                await self._stop_sandbox(workdir.key)
                await self._close_guard_if_unused(workdir)
            raise

    async def _start_sandbox(self, workdir: Workdir, settings: SandboxSettings) -> Sandbox:
        if self._closed.is_set():
            raise SandboxBusyError("the worker is stopping")
        lock_descriptor = await self._storage.acquire_lock()
        retired = self._list_retired(workdir.key)
        if workdir.parent_checkout and not retired:
            await run_in_thread(partial(self._storage.prepare_lane, workdir))
        run_index = max((sandbox.directories.run_index + 1 for sandbox in retired), default=0)
        directories = replace(self._storage.get_directories(workdir), run_index=run_index)
        # If the workspace id now names another directory, the two must not reach each other.
        loopbacks = [
            sandbox.loopback for sandbox in retired if sandbox.workdir.root == workdir.root
        ]
        guard = self.guards.get_guard(workdir) if settings.sandbox != "none" else None
        sandbox = Sandbox(
            settings,
            create_backend(settings),
            workdir,
            self._get_lock(workdir.key),
            guard,
            loopbacks[-1] if loopbacks else Loopback(),
        )
        try:
            await sandbox.start(directories, self._extensions, lock_descriptor)
        except BaseException:
            await sandbox.stop()
            await self._close_guard_if_unused(workdir)
            raise
        self._sandboxes[workdir.key] = sandbox
        self._eviction_task = self._eviction_task or asyncio.create_task(self._evict_until_closed())
        return sandbox

    async def _stop_sandbox(self, key: IsolationKey) -> None:
        if sandbox := self._sandboxes.pop(key, None):
            await sandbox.stop()

    async def _close_guard_if_unused(self, workdir: Workdir) -> None:
        if not self._list_retired(workdir.key):
            await self.guards.get_guard(workdir).close()

    def _list_retired(self, key: IsolationKey) -> list[Sandbox]:
        return [sandbox for sandbox in self._retired if sandbox.workdir.key == key]

    async def _stop_retired(self, key: IsolationKey, *, only_idle: bool) -> None:
        for sandbox in self._list_retired(key):
            if sandbox.is_idle or not only_idle:
                self._retired.remove(sandbox)
                await sandbox.stop()

    async def _lock_and_stop_sandbox(self, key: IsolationKey) -> None:
        async with self._get_lock(key):
            await self._stop_sandbox(key)
            await self._stop_retired(key, only_idle=False)

    async def _evict_until_closed(self) -> None:
        while not await wait_for_event(self._closed, self._idle_timeout / 30):
            for key in {sandbox.workdir.key for sandbox in self._retired if sandbox.is_idle}:
                async with self._get_lock(key):
                    await self._stop_retired(key, only_idle=True)
            while sandbox := self._find_sandbox_to_evict():
                await self._lock_and_stop_sandbox(sandbox.workdir.key)
            await self.guards.close_idle_guards(self._idle_timeout)

    def _find_sandbox_to_evict(self) -> Sandbox | None:
        """Return the least recently used idle sandbox, if it has expired or too many are idle."""
        idle_sandboxes = [
            sandbox
            for sandbox in self._sandboxes.values()
            if sandbox.is_idle
            and not sandbox.lock.locked()
            and not self._list_retired(sandbox.workdir.key)
        ]
        oldest = min(idle_sandboxes, key=lambda sandbox: sandbox.last_used_at, default=None)
        has_expired = oldest and time.monotonic() - oldest.last_used_at > self._idle_timeout
        return oldest if has_expired or len(idle_sandboxes) > MAX_IDLE_SANDBOXES else None

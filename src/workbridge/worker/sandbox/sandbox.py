"""The sandbox of one isolation key: its zygote, supervisors, listeners and protective mounts."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from workbridge import logs
from workbridge.state import release_reserve_if_full
from workbridge.threads import run_in_thread, run_to_completion
from workbridge.worker.sandbox import failures
from workbridge.worker.sandbox.backends.interface import Backend
from workbridge.worker.sandbox.cgroups import Cgroup, get_delegated_cgroup
from workbridge.worker.sandbox.executor import SupervisedExecutor, SupervisorLink
from workbridge.worker.sandbox.file_view import MountAccess, get_file_identity
from workbridge.worker.sandbox.git import layout
from workbridge.worker.sandbox.guard.guard import CheckoutGuard, GuardedOperation
from workbridge.worker.sandbox.host.view_monitor import ViewMonitor
from workbridge.worker.sandbox.inside.wire import (
    REFUSAL_MONITOR_PORT,
    ExitReason,
    ProcessSpec,
    ProtectiveMountType,
)
from workbridge.worker.sandbox.interface import (
    Executor,
    SandboxBrokenError,
    SandboxExtension,
    SandboxExtensionConfig,
)
from workbridge.worker.sandbox.masks import prepare_mask_mounts
from workbridge.worker.sandbox.plan import SandboxPlan
from workbridge.worker.sandbox.settings import SandboxSettings
from workbridge.worker.sandbox.sockets.listeners import SandboxListeners
from workbridge.worker.sandbox.sockets.loopback import Loopback
from workbridge.worker.sandbox.sockets.ports import SandboxPorts
from workbridge.worker.sandbox.storage import SandboxDirectories
from workbridge.worker.sandbox.zygote_link import ZygoteLink
from workbridge.worker.workdir import Workdir

START_TIMEOUT_SECONDS = 30
_MAX_IDLE_SUPERVISORS = 2


class SandboxOutdatedError(Exception):
    """The guard's review before a command has shown that the command needs a new sandbox."""


class Sandbox:
    """The caller holds `lock` during `start`, `acquire_executor` and `stop`."""

    directories: SandboxDirectories
    _plan: SandboxPlan
    _zygote: ZygoteLink
    _run_path: Path

    def __init__(
        self,
        settings: SandboxSettings,
        backend: Backend,
        workdir: Workdir,
        lock: asyncio.Lock,
        guard: CheckoutGuard | None,
        loopback: Loopback,
    ) -> None:
        """`guard` is None if the backend does not confine commands."""
        self.workdir = workdir
        self.lock = lock
        self.loopback = loopback
        self.executor_count = 0
        """The number of executors that have been acquired and not closed."""
        self.last_used_at = time.monotonic()
        self.ports: SandboxPorts | None = None
        """None if its commands use the host's network."""
        self._settings = settings
        self._backend = backend
        self._parent_cgroup = get_delegated_cgroup()
        self._cgroups_to_remove: list[Cgroup] = []
        self._extensions: list[SandboxExtensionConfig] = []
        self._idle_supervisors: list[SupervisorLink] = []
        self._cleanup = AsyncExitStack()
        self._is_stopped = False
        self._stop_messages: list[str] = []
        self._has_unavailable_port = False
        """Whether a server in an earlier sandbox held a port that an extension listens on."""
        self._applied_masks: Mapping[Path, bytes] | None = None
        self._view_monitor: ViewMonitor | None = None
        self._guard = guard
        self._borrowed_directories: frozenset[Path] = frozenset()
        self._operations: dict[SupervisorLink, GuardedOperation] = {}
        self._mount_lock = asyncio.Lock()
        self._mounted_shadows: object = None
        """The value of the guard's `shadowed_paths` that the zygote has applied."""

    async def start(
        self,
        directories: SandboxDirectories,
        extensions: Sequence[SandboxExtension],
        lock_descriptor: int,
    ) -> None:
        """Start the zygote, which inherits `lock_descriptor`. Call `stop` even if this fails."""
        backend, workdir = self._backend, self.workdir
        release_reserve_if_full()
        if self._guard:
            await self._guard.update()
            self._borrowed_directories = self._guard.borrowed_directories
            workdir = replace(workdir, borrowed_directories=self._borrowed_directories)
        self.directories = directories
        run_directory = self._cleanup.enter_context(backend.open_run_directory(directories))
        configs = [extension(workdir, run_directory.sandbox_path) for extension in extensions]
        self._extensions = configs
        listeners = SandboxListeners()
        self._cleanup.push_async_callback(listeners.close)
        handlers = {**config.listeners for config in configs}
        for address, handler in handlers.items():
            if isinstance(address, socket.socket):
                listeners.serve_socket(address, handler)
        self._plan = await run_in_thread(
            partial(backend.build_plan, workdir, directories, run_directory, configs)
        )
        self._view_monitor = ViewMonitor(self._plan.view) if self._plan.view else None
        self._run_path = run_directory.host_path
        for address, handler in handlers.items():
            if isinstance(address, str):
                listeners.serve_path(run_directory.host_path / address, handler)
        self.loopback.attach(configs)
        self._cleanup.push_async_callback(self.loopback.detach)
        if self._plan.setup["private_network"]:
            self._plan.setup["ports"] = self.loopback.list_missing_ports()
        with self.loopback.open_namespaces() as namespaces:
            self._zygote = ZygoteLink(self._plan, lock_descriptor, namespaces)
            self._cleanup.push_async_callback(self._zygote.close)
            await self._initialize_zygote()
        if self._plan.setup["private_network"]:
            self.ports = SandboxPorts(self._zygote, self.loopback)
        self._has_unavailable_port = self._plan.setup["private_network"] and any(
            port != REFUSAL_MONITOR_PORT for port in self.loopback.list_missing_ports()
        )

    async def _initialize_zygote(self) -> None:
        backend = self._backend
        try:
            async with asyncio.timeout(START_TIMEOUT_SECONDS):
                await self._zygote.initialize(self.loopback.add_socket)
                if self._guard:
                    self._guard.mount_listeners.add(self._update_mounts)
                    await self._update_mounts()
        except EOFError, ConnectionError:
            error = await self._zygote.diagnose_exit(backend.suggest_fix, is_initialized=False)
            raise error from None
        except TimeoutError:
            raise SandboxBrokenError(
                f"The sandbox did not start within {START_TIMEOUT_SECONDS} s. "
                "Run `workbridge doctor`."
            ) from None

    def is_current_for(self, workdir: Workdir, settings: SandboxSettings) -> bool:
        """Whether a new sandbox of `workdir` with `settings` would be equivalent to this one."""
        return (
            (workdir is self.workdir or workdir == self.workdir)
            and (settings is self._settings or settings == self._settings)
            and not any(extension.is_outdated() for extension in self._extensions)
            and not (self._view_monitor and self._view_monitor.is_outdated())
            and not (self._guard and self._guard.borrowed_directories != self._borrowed_directories)
            and not (self._has_unavailable_port and self.loopback.is_exclusive and self.is_idle)
        )

    @property
    def is_idle(self) -> bool:
        return not self.executor_count

    def is_intact(self) -> bool:
        """False if the zygote has died, or a mounted directory was replaced."""
        if self._find_replaced_directory():
            return False
        idle = self._idle_supervisors
        has_supervisor = bool(idle) and not idle[0].is_disconnected  # this saves a system call
        return has_supervisor or self._zygote.is_alive

    def _find_replaced_directory(self) -> str | None:
        for path, expected_identity in self._plan.setup["identities"].items():
            try:
                if get_file_identity(os.lstat(path)) != expected_identity:
                    return path
            except FileNotFoundError, NotADirectoryError:
                return path
        return None

    async def acquire_executor(self, spec: ProcessSpec) -> Executor:
        """Raises `SandboxBusyError`, `SandboxBrokenError`, `SandboxOutdatedError` or `OSError`.

        After an error, stop the sandbox if `executor_count` is 0.
        """
        suggest_fix = self._backend.suggest_fix
        try:
            if self._applied_masks is not self.workdir.masked_files.masks:
                await run_to_completion(asyncio.create_task(self._apply_masks()))
            supervisor = await self._acquire_guarded_supervisor()
        except failures.SupervisorFailedError as error:
            cause = failures.classify_process_error(str(error), suggest_fix, error.error_number)
            raise cause from None
        except EOFError, ConnectionError:
            if self.executor_count:  # a diagnosis would kill the running commands
                raise failures.build_killed_error() from None
            raise await self._zygote.diagnose_exit(suggest_fix, is_initialized=True) from None
        self.executor_count += 1
        self.loopback.count_commands(1)
        return SupervisedExecutor(supervisor, self, spec)

    async def collect_exit_messages(
        self, supervisor: SupervisorLink, exit_reason: int, started_at: float
    ) -> list[str]:
        messages = []
        if self._guard and (operation := self._operations.pop(supervisor, None)):
            messages = await self._guard.finish_operation(operation)
        setup = self._plan.setup
        if exit_reason == ExitReason.MEMORY_LIMIT:
            limit = f"{setup['max_memory'] >> 20} MiB of memory"
            messages.append(_format_limit_message(limit, "--max-memory-mb"))
        elif exit_reason == ExitReason.PROCESS_LIMIT:
            limit = f"{setup['max_processes']} processes and threads"
            messages.append(_format_limit_message(limit, "--max-processes"))
        lines = [f"workbridge: {message}" for message in (*messages, *self._stop_messages)]
        for extension in self._extensions:
            if extension.notes:
                lines += extension.notes(started_at)
        return lines

    def release_supervisor(self, supervisor: SupervisorLink, *, is_reusable: bool) -> None:
        self.executor_count -= 1
        self.loopback.count_commands(-1)
        if self._guard and (operation := self._operations.pop(supervisor, None)):
            self._guard.cancel_operation(operation, has_started=not is_reusable)
        self.last_used_at = time.monotonic()
        has_capacity = len(self._idle_supervisors) < _MAX_IDLE_SUPERVISORS
        if is_reusable and has_capacity and not self._is_stopped:
            self._idle_supervisors.append(supervisor)
        else:
            self._close_supervisor(supervisor)

    async def stop(self) -> None:
        """Return after every process has exited."""
        self._is_stopped = True
        with suppress(OSError):
            if self.executor_count and (path := self._find_replaced_directory()):
                self._stop_messages = [f"the command was ended: {path} was replaced or removed"]
        if self._guard:
            self._guard.mount_listeners.discard(self._update_mounts)
        while self._idle_supervisors:
            self._close_supervisor(self._idle_supervisors.pop())
        async with self._mount_lock:
            await self._cleanup.aclose()
        self._remove_empty_cgroups()

    async def _acquire_guarded_supervisor(self) -> SupervisorLink:
        if not (guard := self._guard):
            return await self._acquire_supervisor()
        operation = await guard.begin_operation(self.workdir.root)
        try:
            if guard.borrowed_directories != self._borrowed_directories:
                raise SandboxOutdatedError
            if self._mounted_shadows is not guard.shadowed_paths:
                await self._update_mounts()
            supervisor = await self._acquire_supervisor()
        except BaseException:
            guard.cancel_operation(operation, has_started=False)
            raise
        self._operations[supervisor] = operation
        return supervisor

    async def _apply_masks(self) -> None:
        workdir = self.workdir
        masks = workdir.masked_files.masks
        if self._plan.view and (masks or self._applied_masks or workdir.mask_rules.denied_globs):
            prepare = partial(prepare_mask_mounts, workdir, self._plan.view, self._run_path)
            async with self._mount_lock:
                await self._zygote.set_masks(await run_in_thread(prepare))
        self._applied_masks = masks

    async def _acquire_supervisor(self) -> SupervisorLink:
        idle = self._idle_supervisors
        # If one died for a permanent reason, its replacement reports that reason.
        while idle and idle[0].is_disconnected:
            self._close_supervisor(idle.pop(0))
        supervisor = idle.pop(0) if idle else self._fork_supervisor()
        try:
            await supervisor.wait_until_ready()
        except BaseException:
            self._close_supervisor(supervisor)
            raise
        return supervisor

    def _fork_supervisor(self) -> SupervisorLink:
        cgroup = None
        if self._parent_cgroup:
            try:
                cgroup = Cgroup(self._parent_cgroup, self._settings)
            except OSError as error:
                logs.log_event("no_cgroup", logging.WARNING, cause=error)
        try:
            return self._zygote.fork_supervisor(cgroup)
        except OSError:
            if cgroup:
                cgroup.try_remove()
            raise

    def _close_supervisor(self, supervisor: SupervisorLink) -> None:
        supervisor.close()
        if supervisor.cgroup:
            self._cgroups_to_remove.append(supervisor.cgroup)
        self._remove_empty_cgroups()

    def _remove_empty_cgroups(self) -> None:
        self._cgroups_to_remove = [
            cgroup for cgroup in self._cgroups_to_remove if not cgroup.try_remove()
        ]

    async def _update_mounts(self) -> None:
        """Send the protective mounts, with those of the guard's present shadows, to the zygote."""
        # The response to a request that was cancelled would be taken for the next one's.
        await run_to_completion(asyncio.create_task(self._send_mounts()))

    async def _send_mounts(self) -> None:
        async with self._mount_lock:
            guard, view = self._guard, self._plan.view
            if not (guard and view) or self._is_stopped:
                return
            shadows, mounts = guard.shadowed_paths, set(self._plan.protective_mounts)
            for path in layout.list_read_only_files(self.workdir):
                if view.get_access(path) is MountAccess.WRITE:
                    mounts.update(view.get_protective_mounts(path, ProtectiveMountType.READ_ONLY))
            for path in shadows:
                if view.get_access(path) is not MountAccess.HIDDEN:
                    mounts.update(view.get_protective_mounts(path, ProtectiveMountType.SHADOWED))
            await self._zygote.set_protective_mounts(
                [(str(path), mount_type) for path, mount_type in sorted(mounts)]
            )
            self._mounted_shadows = shadows


def _format_limit_message(limit: str, flag: str) -> str:
    return f"the command was ended for using more than {limit}; the worker's {flag} sets the limit"

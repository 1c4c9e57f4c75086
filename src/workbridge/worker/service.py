"""Wires a worker's components together, and handles its reload and shutdown."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path

import msgspec

from workbridge import logs
from workbridge.disk import lock_exclusively
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.ports import PortListTarget, PortTarget
from workbridge.protocol.link.transfers import TransferTarget
from workbridge.settings import build_struct, flatten_settings, list_settings
from workbridge.state import SetupError, make_private_directory
from workbridge.tasks import BackgroundTasks, wait_for_event, wait_for_first
from workbridge.worker.approvals import ApprovalRegistry
from workbridge.worker.channel.server import ChannelServer
from workbridge.worker.files import FileTools
from workbridge.worker.files.search.extension import provide_ripgrep
from workbridge.worker.github import GitHubExtension
from workbridge.worker.history.service import HistoryService
from workbridge.worker.history.settings import HistorySettings
from workbridge.worker.link.connection import GatewayConnection
from workbridge.worker.link.identity import Identity
from workbridge.worker.link.streams import StreamServer
from workbridge.worker.machine import add_machine_info
from workbridge.worker.masking.service import MaskingService
from workbridge.worker.network import NetworkExtension
from workbridge.worker.operations.forwarding import PortService
from workbridge.worker.operations.registry import OperationRegistry
from workbridge.worker.operations.runner import OperationRunner
from workbridge.worker.operations.transfers import TransferService
from workbridge.worker.sandbox import open_sandboxes
from workbridge.worker.sandbox.backends import create_backend
from workbridge.worker.sandbox.interface import SandboxBrokenError, SandboxBusyError
from workbridge.worker.settings import WorkerSettings
from workbridge.worker.workspaces.environment_setup import run_environment_setups
from workbridge.worker.workspaces.registry import WorkspaceRegistry
from workbridge.worker.workspaces.roots import build_workspace_workdirs
from workbridge.worker.worktrees import WorktreeResolver

OFFER_POLL_SECONDS = 1.0
# How long a draining worker waits for cancelled operations to end and for the last `ResultsAck`.
FINAL_ACK_TIMEOUT_SECONDS = 5.0
_RESTART_SETTING_NAMES = ("sandbox", "network", *list_settings(HistorySettings))


class Worker:
    """Created by `run_worker`. Its components register their cleanup with `exit_stack`."""

    def __init__(
        self,
        settings: WorkerSettings,
        identity: Identity,
        worker_directory: Path,
        secret_files: Sequence[Path],
        exit_stack: AsyncExitStack,
    ) -> None:
        self.settings = settings
        self.sandbox_error: str | None = None
        """Why no command can run, if `check_sandbox` found a permanent fault."""
        self.approvals = ApprovalRegistry()
        self._worker_id = identity.worker_id
        self._secret_files = secret_files
        self._setup_output_file = worker_directory / "setup.log"
        sandbox_settings = settings.sandbox_settings
        private = create_backend(sandbox_settings).has_private_network
        self._network = NetworkExtension(
            settings.network_settings, private=private, approvals=self.approvals
        )
        self._github = GitHubExtension(settings.github, self._network)
        self.streams = StreamServer()
        exit_stack.push_async_callback(self.streams.close)
        channel_server = ChannelServer(has_private_network=private)
        extensions = [
            self._network.configure_sandbox,
            self._github.configure_sandbox,
            channel_server.configure_sandbox,
            provide_ripgrep,
        ]
        self._sandboxes = open_sandboxes(
            sandbox_settings,
            make_private_directory(worker_directory / "sandboxes"),
            extensions,
            self.approvals,
        )
        self._masking = MaskingService(
            make_private_directory(worker_directory / "masks"), self.approvals
        )
        exit_stack.callback(self._masking.close_unused, {})
        self._worktrees = WorktreeResolver(self._sandboxes)
        self.workspaces = WorkspaceRegistry(self._worktrees)
        exit_stack.callback(self.workspaces.close)
        self.history: HistoryService | None = None
        if settings.history_settings.history:
            self.history = HistoryService(settings.history_settings, worker_directory)
            exit_stack.push_async_callback(self.history.close)
        exit_stack.push_async_callback(self._sandboxes.close)
        self._apply_settings(settings)
        file_tools = FileTools(
            make_private_directory(worker_directory / "staging"), self._sandboxes.guards.check_write
        )
        exit_stack.callback(file_tools.close)
        transfers = TransferService(self.workspaces, file_tools.staging)
        exit_stack.callback(transfers.close)
        self._ports = PortService(self.workspaces, self._sandboxes, has_private_network=private)
        self.streams.register(TransferTarget, transfers.serve_stream)
        self.streams.register(PortTarget, self._ports.serve_connection)
        self.streams.register(PortListTarget, self._ports.serve_list)
        runner = OperationRunner(
            self.workspaces,
            self._sandboxes,
            file_tools,
            channel_server,
            self.history,
            self._masking,
            transfers,
            self.streams,
        )
        self.operations = OperationRegistry(worker_directory, runner.run_operation)
        exit_stack.push_async_callback(self.operations.close)
        self.connection = GatewayConnection(
            identity,
            self.operations,
            lambda: add_machine_info(
                self._ports.add_ports(self.workspaces.offer), worker_directory
            ),
            self.streams,
        )

    def _apply_settings(
        self, settings: WorkerSettings, before_commit: Callable[[], None] = lambda: None
    ) -> None:
        """Apply `settings` to every component, or raise `SetupError` and change nothing.

        Every step that can fail is in a `prepare_update`, and all of those precede any commit.
        """
        try:
            workdirs = build_workspace_workdirs(settings, self._worker_id, self._secret_files)
            workdirs = {
                name: self._masking.attach_rules(
                    workdir, settings.get_workspace_settings(name).sandbox_settings
                )
                for name, workdir in workdirs.items()
            }
            with ExitStack() as rollback:
                commits = [
                    self.workspaces.prepare_update(settings, workdirs, rollback),
                    self._worktrees.prepare_update(settings.worktrees, workdirs.values(), rollback),
                    self._network.prepare_update(
                        settings.network_settings,
                        {name: own.network_settings for name, own in settings.by_workspace.items()},
                    ),
                    self._github.prepare_update(settings.github, workdirs.values()),
                ]
                before_commit()
                rollback.pop_all()
        except (ValueError, OSError) as error:
            raise SetupError(str(error)) from None
        for commit in commits:
            commit()
        if self.history:
            self.history.set_workspaces(workdirs.values())
        self._masking.close_unused(workdirs)
        self._sandboxes.set_settings(
            settings.sandbox_settings,
            {name: own.sandbox_settings for name, own in settings.by_workspace.items()},
        )
        for pending in self.approvals.list_requests():
            # A quarantined change needs no setting, so it can be decided without its workspace.
            request = pending.request
            if request.workspace not in workdirs and request.kind != "quarantined_change":
                self.approvals.close_request(pending)
        self.settings = settings

    def reload(
        self, settings: WorkerSettings, before_commit: Callable[[], None] = lambda: None
    ) -> list[str]:
        """Apply `settings`, or raise `SetupError` and change nothing. No operation is affected.

        `before_commit` is called once they are known to be valid, and may raise too. Return the
        flags that changed but keep their value until a restart.
        """
        current_values, values = flatten_settings(self.settings), flatten_settings(settings)
        kept_values = {
            name: current_values[name]
            for name in _RESTART_SETTING_NAMES
            if values[name] != current_values[name]
        }
        self._apply_settings(_replace_values(settings, kept_values), before_commit)
        restart_flags = [f"--{name.replace('_', '-')}" for name in kept_values]
        if restart_flags:
            cause = f"{', '.join(restart_flags)} changed"
            logs.log_event("restart_needed", logging.WARNING, cause=cause)
        self.connection.send_offer_if_changed()
        return restart_flags

    async def recover_checkouts(self) -> None:
        """Quarantine what the operations of a worker that was killed have left."""
        await self._sandboxes.guards.recover()

    async def check_sandbox(self) -> None:
        """Run a probe command. This also waits for a previous worker's commands to exit."""
        try:
            await self._sandboxes.probe()
        except SandboxBrokenError as error:
            self.sandbox_error = str(error)
        except SandboxBusyError as error:
            logs.log_event("sandbox_busy", logging.WARNING, cause=error)

    async def set_up_environments(self) -> None:
        """Run the environments' setup commands, or raise `SetupError`. Call before connecting."""
        async with AsyncExitStack() as stack:
            for workdir in self.workspaces.workdirs.values():
                # This also finds the secrets that `up` lists.
                tracker = self._masking.track_operation(workdir, can_write=True)
                try:
                    await stack.enter_async_context(tracker)
                except Failure as error:
                    raise SetupError(f"{workdir.root}: {error}") from None
            await run_environment_setups(self.workspaces, self._sandboxes, self._setup_output_file)

    async def run_background_tasks(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._worktrees.prune_periodically())
            tasks.create_task(self._poll_offer())
            if self.history:
                tasks.create_task(self.history.run_maintenance_periodically())

    async def _poll_offer(self) -> None:
        while True:
            await asyncio.sleep(OFFER_POLL_SECONDS)
            with suppress(OSError):  # Out of descriptors or threads: the next poll retries.
                await self.workspaces.refresh_instructions()
            await self._ports.refresh_ports()
            self.connection.send_offer_if_changed()

    async def drain(self, force_stop: asyncio.Event, end_detached: asyncio.Event) -> None:
        """Decline new operations, and wait for the running ones to finish.

        They are cancelled after `drain_timeout_ms`, or once `force_stop` is set. Detached commands
        and jobs are cancelled once `end_detached` is set.
        """
        operations = self.operations

        async def wait_until_idle() -> None:
            await wait_for_first(end_detached.wait(), operations.wait_until_idle())
            operations.cancel_detached()
            await operations.wait_until_idle()

        operations.start_draining()
        logs.log_event("worker_draining", running=operations.running_count)
        timeout_seconds = self.settings.drain_timeout_ms / 1000
        await wait_for_first(wait_until_idle(), wait_for_event(force_stop, timeout_seconds))
        operations.cancel_all()
        with suppress(TimeoutError):
            async with asyncio.timeout(FINAL_ACK_TIMEOUT_SECONDS):
                await operations.wait_until_idle()
                await operations.wait_until_acknowledged()


def _replace_values(settings: WorkerSettings, values: dict[str, object]) -> WorkerSettings:
    """Return `settings` with `values`, by setting name, for every workspace."""
    replaced = build_struct(WorkerSettings, flatten_settings(settings) | values)
    by_workspace = {
        name: _replace_values(own, values) for name, own in settings.by_workspace.items()
    }
    return msgspec.structs.replace(replaced, by_workspace=by_workspace)


@asynccontextmanager
async def run_worker(
    settings: WorkerSettings,
    identity: Identity,
    worker_directory: Path,
    secret_files: Sequence[Path],
) -> AsyncIterator[Worker]:
    """Yield a worker that is ready to connect, or raise `SetupError`.

    `worker_directory` holds its journal, spool and sandboxes. Agents cannot read `secret_files`.
    """
    async with AsyncExitStack() as exit_stack:
        lock_file = make_private_directory(worker_directory) / "lock"
        error_message = f"Worker {identity.worker_id} is already running on this machine."
        exit_stack.enter_context(lock_exclusively(lock_file, error_message))
        try:
            worker = Worker(settings, identity, worker_directory, secret_files, exit_stack)
        except ValueError as error:
            raise SetupError(str(error)) from None
        await worker.recover_checkouts()
        if settings.allow_workspace_commands:
            await worker.check_sandbox()
        background_tasks = BackgroundTasks()
        exit_stack.push_async_callback(background_tasks.close)
        background_tasks.spawn(worker.run_background_tasks())
        yield worker

"""Creates, tracks the use of, and prunes conversation worktrees: one clone per conversation.

Reads take no lock at the gateway, so a worktree's first uses race, and any of them may be
cancelled. Creating, inspecting or deleting a worktree therefore runs in a separate task, at most
one per directory. Operations wait for that task, but cannot cancel it.
"""

import asyncio
import hashlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from workbridge import logs
from workbridge.disk import lock_exclusively
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.errors import Failure
from workbridge.state import SetupError
from workbridge.threads import ReservedThread, ThreadUnavailableError, run_in_thread
from workbridge.worker.execution.command import run_to_exit
from workbridge.worker.sandbox.interface import SandboxBrokenError, SandboxBusyError, Sandboxes
from workbridge.worker.workdir import Workdir
from workbridge.worker.worktrees import scripts
from workbridge.worker.worktrees.directories import WorktreeDirectory
from workbridge.worker.worktrees.settings import WorktreeSettings

# A worktree that was used more recently is never evicted: its conversation may only have paused.
MIN_EVICTION_IDLE_SECONDS = 3600
INSPECTION_TIMEOUT_SECONDS = 120


class SetupCommand(NamedTuple):
    command: str
    timeout_seconds: float


class ConversationWorktrees:
    """The worktrees beneath `root`, which is `--conversation-worktree-root`."""

    def __init__(
        self,
        root: Path,
        settings: WorktreeSettings,
        sandboxes: Sandboxes,
        get_environment_setup: Callable[[str], SetupCommand | None],
    ) -> None:
        self._get_environment_setup = get_environment_setup
        self.root = root
        self.settings = settings
        self._sandboxes = sandboxes
        self._use_counts: Counter[WorktreeDirectory] = Counter()
        self._tasks: dict[WorktreeDirectory, asyncio.Task[None]] = {}
        self._quota_lock = asyncio.Lock()
        self._root_lock: IO[bytes] | None = None

    @property
    def is_root_locked(self) -> bool:
        return self._root_lock is not None

    @asynccontextmanager
    async def use_worktree(
        self, workspace: Workdir, key: IsolationKey, principal: str, on_wait: Callable[[], None]
    ) -> AsyncIterator[Workdir]:
        """Yield the worktree of `key`, creating it if necessary. It is not pruned meanwhile.

        `on_wait` is called before every wait for the worktree's creation or inspection.
        """
        directory = WorktreeDirectory(
            self.root / _hash_values(str(workspace.root), key.workspace, key.instance)
        )
        home = f"conversations-{_hash_values(workspace.home, principal)}"
        workdir = replace(
            workspace, key=key, root=directory.checkout, home=home, source_checkout=workspace.root
        )
        self._use_counts[directory] += 1
        try:
            self._lock_root()
            while directory in self._tasks or not directory.is_ready():
                if directory not in self._tasks:
                    self._start_task(directory, self._create(directory, workspace, workdir))
                on_wait()
                await asyncio.shield(self._tasks[directory])
            directory.mark_used()
            try:
                yield workdir
            finally:
                directory.mark_used()
        finally:
            self._use_counts -= Counter([directory])

    async def prune(self) -> None:
        """Delete incomplete worktrees, and idle ones that hold no unsaved work."""
        if not self.root.exists():
            return
        self._lock_root()
        for directory in self._list_directories():
            if directory.deletion_marker.exists() and directory not in self._tasks:
                await asyncio.shield(self._start_task(directory, self._delete(directory)))
        for directory in self._list_longest_idle_first():
            idle_hours = self.settings.conversation_worktree_idle_hours
            await self._evict_if_idle(directory, idle_hours * 3600)

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._root_lock:
            self._root_lock.close()
            self._root_lock = None

    def _lock_root(self) -> None:
        """Exclude other workers, which do not know the use counts and so might prune wrongly."""
        if self._root_lock:
            return
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            error_message = "another worker uses this --conversation-worktree-root"
            self._root_lock = lock_exclusively(self.root / ".lock", error_message)
        except (OSError, SetupError) as error:
            raise _build_unavailable_error(error) from None

    def _start_task(
        self, directory: WorktreeDirectory, coroutine: Coroutine[Any, Any, None]
    ) -> asyncio.Task[None]:
        def remove_task(task: asyncio.Task[None]) -> None:
            del self._tasks[directory]
            if not task.cancelled() and (error := task.exception()):
                _log_warning("worktree_failed", directory, error)

        task = self._tasks[directory] = asyncio.create_task(coroutine)
        task.add_done_callback(remove_task)
        return task

    def _list_directories(self) -> list[WorktreeDirectory]:
        return [
            directory
            for directory in map(WorktreeDirectory, self.root.glob("[0-9a-f]" * 32))
            if directory.is_ready() or directory.deletion_marker.exists()
        ]

    def _list_longest_idle_first(self) -> list[WorktreeDirectory]:
        directories = self._list_directories()
        return sorted(directories, key=WorktreeDirectory.get_idle_seconds, reverse=True)

    async def _create(
        self, directory: WorktreeDirectory, workspace: Workdir, workdir: Workdir
    ) -> None:
        try:
            # The thread is reserved first, so that a finished setup is not lost for lack of one.
            with ReservedThread() as thread:
                async with self._quota_lock:
                    await self._enforce_quota(directory)
                    # A sandbox remains if the owner deleted the previous worktree by hand.
                    await self._sandboxes.discard(workdir)
                    await thread.run(partial(directory.create_empty_checkout, workdir))
                try:
                    await self._clone_and_set_up(workspace, workdir)
                except Exception:
                    await self._sandboxes.discard(workdir)
                    await self._delete(directory)
                    raise
                await thread.run(directory.mark_ready)
        except ThreadUnavailableError:
            raise  # It is transient, so the waiting operations are declined and retried.
        except OSError as error:
            raise _build_unavailable_error(error) from None
        logs.log_event("worktree_made", key=workdir.key, folder=workdir.root)

    async def _enforce_quota(self, new_directory: WorktreeDirectory) -> None:
        """Evict worktrees until the quota allows `new_directory`, or raise `Failure`."""
        quota = self.settings.conversation_worktree_max

        def is_quota_reached() -> bool:
            return len(set(self._list_directories()) - {new_directory}) >= quota

        for directory in self._list_longest_idle_first():
            if not is_quota_reached():
                return
            await self._evict_if_idle(directory, MIN_EVICTION_IDLE_SECONDS)
        if is_quota_reached():
            raise _build_unavailable_error(
                f"there are {quota} already, each used within the hour or holding uncommitted or "
                "unpushed work. The machine's owner can raise --conversation-worktree-max"
            )

    async def _clone_and_set_up(self, workspace: Workdir, workdir: Workdir) -> None:
        key = workdir.key
        # `git clone` runs in a separate sandbox of the workspace that can write the new checkout.
        clone_workdir = replace(
            workspace,
            key=IsolationKey(key.workspace, f"clone-{key.instance}"),
            home=workdir.home,
            writable=(workdir.root,),
        )
        script = scripts.build_clone_script(workdir.root, f"workbridge/{key.instance[:12]}")
        try:
            await self._run_setup_step(clone_workdir, script, "Cloning the workspace")
        finally:
            await self._sandboxes.discard(clone_workdir)
        if setup := self._get_environment_setup(key.workspace):
            step_name = "The environment's setup command"
            await self._run_setup_step(workdir, setup.command, step_name, setup.timeout_seconds)
        if commands := self.settings.get_setup_commands(key.workspace):
            for command in *commands, scripts.MARK_SETUP_FINISHED:
                await self._run_setup_step(workdir, command, "The workspace's --setup command")

    async def _run_setup_step(
        self, workdir: Workdir, command: str, step_name: str, timeout_seconds: float | None = None
    ) -> None:
        """Run `command`. If it fails, raise a `Failure` with the end of its output."""
        limit_name = "its timeout in seconds" if timeout_seconds else "--setup-timeout-s"
        timeout_seconds = timeout_seconds or self.settings.setup_timeout_s
        result = await run_to_exit(self._sandboxes, workdir, command, timeout_seconds)
        if result.exit_code == 0:
            return
        if result.timed_out:
            exit_reason = f"exceeded {limit_name} ({timeout_seconds})"
        else:
            exit_reason = f"ended with {result.signal or f'status {result.exit_code}'}"
        raise Failure(
            "INVALID_REQUEST",
            f"{step_name} {exit_reason}, so this conversation has no worktree yet; the next call "
            f"tries again. Its last output:\n{result.stdout[-500:]}{result.stderr[-1000:]}",
        )

    async def _evict_if_idle(self, directory: WorktreeDirectory, min_idle_seconds: float) -> None:
        if (
            directory.get_idle_seconds() >= min_idle_seconds
            and directory not in self._use_counts
            and directory not in self._tasks
        ):
            await asyncio.shield(self._start_task(directory, self._delete_if_clean(directory)))

    async def _delete_if_clean(self, directory: WorktreeDirectory) -> None:
        """Delete the worktree if an inspection proves that it holds no unsaved work."""
        try:
            workdir = directory.load_workdir()
            result = await run_to_exit(
                self._sandboxes, workdir, scripts.CHECK_UNSAVED_WORK, INSPECTION_TIMEOUT_SECONDS
            )
            is_clean = result.exit_code == 0 and result.stdout.strip() == scripts.NO_UNSAVED_WORK
            # An operation may have arrived during the inspection.
            if is_clean and directory not in self._use_counts:
                await self._sandboxes.discard(workdir)
                await run_in_thread(directory.mark_for_deletion)
                await self._delete(directory)
                logs.log_event("worktree_deleted", key=workdir.key)
        except (
            OSError,
            Failure,
            SandboxBusyError,
            SandboxBrokenError,
            msgspec.DecodeError,
        ) as error:
            _log_warning("worktree_not_inspected", directory, error)

    async def _delete(self, directory: WorktreeDirectory) -> None:
        try:
            await run_in_thread(directory.delete_if_marked)
        except (OSError, RecursionError) as error:
            _log_warning("worktree_not_deleted", directory, error)


def _hash_values(*values: str) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def _log_warning(event: str, directory: WorktreeDirectory, error: BaseException) -> None:
    """Log the first line of `error`. The rest is a setup command's output, and may hold secrets."""
    cause = str(error).partition("\n")[0]
    logs.log_event(event, logging.WARNING, folder=directory.path, cause=cause)


def _build_unavailable_error(cause: object) -> Failure:
    return Failure("WRITE_UNAVAILABLE", f"Cannot create a conversation worktree: {cause}")

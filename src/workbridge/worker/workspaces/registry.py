"""The workspaces that a worker currently serves, and the offer that describes them."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack
from functools import partial
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.offer import (
    ENVIRONMENT_ACTIONS_FEATURE,
    Instructions,
    Offer,
    WorkspaceOffer,
)
from workbridge.protocol.operation_types import (
    HISTORY_FEATURE,
    SEARCH_OPTIONS_FEATURE,
    find_missing_permission,
)
from workbridge.threads import run_in_thread
from workbridge.worker.files.instructions import describe_instructions
from workbridge.worker.settings import WorkerSettings
from workbridge.worker.workdir import Workdir
from workbridge.worker.workspaces.environments import Environment, build_environments
from workbridge.worker.workspaces.root_lock import RootLock
from workbridge.worker.workspaces.roots import list_safe_import_paths
from workbridge.worker.worktrees import WorktreeResolver
from workbridge.worker.worktrees.conversations import SetupCommand
from workbridge.worker.worktrees.resolver import detect_worktree_support


class WorkspaceRegistry:
    """It has no workspace and no `offer` before its first update is committed."""

    offer: Offer

    def __init__(self, worktrees: WorktreeResolver) -> None:
        self.workdirs: dict[str, Workdir] = {}
        """Every workspace's workdir, by workspace id."""
        self.environments: dict[str, Environment] = {}
        """The environment of each workspace that has one, by workspace id."""
        self._worktrees = worktrees
        self._read_only_offers: dict[str, Offer] = {}
        """What `offer` amounts to in each read-only workspace, by workspace id."""
        self._root_locks: dict[Path, RootLock] = {}

    def prepare_update(
        self, settings: WorkerSettings, workdirs: dict[str, Workdir], rollback: ExitStack
    ) -> Callable[[], None]:
        """Return a function that serves `workdirs` under `settings`, and cannot fail.

        The only effect is to lock the new roots, which `rollback` undoes. Raises `SetupError` if
        one is locked already.
        """
        root_locks: dict[Path, RootLock] = {}
        for root in (workdir.root for workdir in workdirs.values()):
            root_locks[root] = self._root_locks.get(root) or RootLock(root)
            if root not in self._root_locks:
                rollback.callback(root_locks[root].close)
        environments = build_environments(settings.environment, workdirs)
        offer = _build_offer(settings, workdirs, environments)
        import_paths = list_safe_import_paths(root_locks)

        def commit() -> None:
            for root in self._root_locks.keys() - root_locks.keys():
                self._root_locks[root].close()
            self.workdirs, self._root_locks, self.offer = workdirs, root_locks, offer
            self.environments = environments
            self._worktrees.set_environment_setups(
                {
                    name: SetupCommand(setup.command, setup.timeout_ms / 1000)
                    for name, environment in environments.items()
                    if (setup := environment.setup)
                }
            )
            self._read_only_offers = {
                workspace_id: replace(offer, writes=False, commands=False)
                for workspace_id, own in settings.by_workspace.items()
                if not (own.allow_workspace_writes or own.allow_workspace_commands)
            }
            sys.path[:] = import_paths

        return commit

    async def refresh_instructions(self) -> None:
        """Update `offer` from every workspace's AGENTS.md or CLAUDE.md. Raises OSError."""
        offer = self.offer
        instructions = await run_in_thread(
            partial(_read_instructions, self.workdirs), abandon_on_cancel=True
        )
        if self.offer is offer:  # Otherwise a reload has just read them.
            workspaces = tuple(
                replace(workspace, instructions=instructions[workspace.id])
                for workspace in offer.workspaces
            )
            self.offer = replace(offer, workspaces=workspaces)

    def check_allowed(self, operation_type: str, workspace_id: str) -> None:
        """Raise `Failure` unless the owner's settings permit `operation_type`.

        The gateway checks this too, but the worker does not trust it to.
        """
        offer = self._read_only_offers.get(workspace_id, self.offer)
        if permission := find_missing_permission(operation_type, offer):
            code = "COMMAND_DISABLED" if permission == "commands" else "WRITE_DISABLED"
            scope = "" if offer is self.offer else f" in the read-only workspace {workspace_id}"
            raise Failure(code, f"This worker does not allow {operation_type}{scope}.")

    def use_workdir(
        self, key: IsolationKey, principal: str, on_wait: Callable[[], None]
    ) -> AbstractAsyncContextManager[Workdir]:
        """Return a context manager that yields the workdir of `key`. Raises `Failure`.

        `on_wait` is called if that is a conversation worktree which is not ready.
        """
        if key.workspace not in self.workdirs:
            raise Failure("WORKER_MISMATCH", f"The worker no longer serves {key.workspace}.")
        return self._worktrees.use_workdir(self.workdirs[key.workspace], key, principal, on_wait)

    def close(self) -> None:
        for root_lock in self._root_locks.values():
            root_lock.close()


def _build_offer(
    settings: WorkerSettings,
    workdirs: Mapping[str, Workdir],
    environments: Mapping[str, Environment],
) -> Offer:
    instructions = _read_instructions(workdirs)
    workspaces = tuple(
        WorkspaceOffer(
            workspace_id,
            _get_display_name(workdir),
            instructions[workspace_id],
            *detect_worktree_support(settings.worktrees, workdir),
            environments[workspace_id].build_offer(settings.allow_workspace_commands)
            if workspace_id in environments
            else UNSET,
            root=os.fsencode(workdir.root).decode(errors="replace"),
        )
        for workspace_id, workdir in workdirs.items()
    )
    return Offer(
        workspaces,
        settings.slots,
        settings.detached_slots,
        settings.allow_workspace_writes,
        settings.allow_workspace_commands,
        settings.sandbox_settings.sandbox,
        (
            SEARCH_OPTIONS_FEATURE,
            ENVIRONMENT_ACTIONS_FEATURE,
            *[HISTORY_FEATURE] * settings.history_settings.history,
        ),
    )


def _read_instructions(workdirs: Mapping[str, Workdir]) -> dict[str, Instructions | None]:
    return {
        workspace_id: describe_instructions(workdir) for workspace_id, workdir in workdirs.items()
    }


def _get_display_name(workdir: Workdir) -> str:
    printable = "".join(character for character in workdir.root.name if character.isprintable())
    return printable.strip()[:64] or workdir.key.workspace[:64]

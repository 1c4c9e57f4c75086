"""The worker's settings. A field is a flag and a TOML key, or a struct that groups such fields."""

from typing import Annotated

from msgspec import Meta, Struct

from workbridge.settings import define_setting
from workbridge.worker.github.settings import GitHubSettings
from workbridge.worker.history.settings import HistorySettings
from workbridge.worker.network.settings import NetworkSettings
from workbridge.worker.sandbox.settings import SandboxSettings
from workbridge.worker.worktrees.settings import WorktreeSettings

WORKSPACE_SETTING_NAMES = (
    *("allow_domain", "deny_domain", "allow_registries", "allow_address", "allow_host_port"),
    *("allow_read", "allow_write", "deny_read", "env"),
)
"""The settings that a `[workspace.ID]` table can extend."""


class WorkerSettings(Struct, frozen=True, kw_only=True):
    worker_id: Annotated[
        str | None,
        define_setting(
            "The id under which it was paired; needed only if there are several",
            "WORKBRIDGE_WORKER_ID",
            "LIBRECHAT_CODE_WORKER_ID",
            metavar="ID",
        ),
    ] = None
    workspace: Annotated[
        tuple[str, ...],
        define_setting("Serve a directory; the id defaults to its name", metavar="ID=DIR"),
    ] = ()
    worker_dir: Annotated[
        str | None, define_setting("Serve a directory under the id `primary`", metavar="DIR")
    ] = None
    default_workspace: Annotated[
        bool, define_setting("Serve an empty, worker-created directory under the id `primary`")
    ] = False
    environment: Annotated[
        tuple[str, ...],
        define_setting(
            "Serve the workspace that a YAML file defines, with its setup command and actions",
            metavar="FILE",
        ),
    ] = ()
    allow_workspace_writes: Annotated[bool, define_setting("Let agents write and edit files")] = (
        False
    )
    allow_workspace_commands: Annotated[bool, define_setting("Let agents run commands")] = False
    slots: Annotated[int, Meta(ge=1, le=1024), define_setting("Commands that run at once")] = 4
    detached_slots: Annotated[
        int, Meta(ge=0, le=1024), define_setting("Detached commands and jobs that run at once")
    ] = 16
    drain_timeout_ms: Annotated[
        int, Meta(ge=0), define_setting("How long to finish open work after SIGTERM")
    ] = 300_000
    sandbox_settings: SandboxSettings = SandboxSettings()
    network_settings: NetworkSettings = NetworkSettings()
    history_settings: HistorySettings = HistorySettings()
    github: GitHubSettings = GitHubSettings()
    worktrees: WorktreeSettings = WorktreeSettings()
    by_workspace: dict[str, WorkerSettings] = {}
    """The effective settings of each workspace that has some of its own, by workspace id."""

    def get_workspace_settings(self, workspace_id: str | None) -> WorkerSettings:
        """Return the settings that apply to `workspace_id`, or with None to every workspace."""
        return self.by_workspace.get(workspace_id, self) if workspace_id else self

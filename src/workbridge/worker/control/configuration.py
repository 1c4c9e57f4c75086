"""Derives a worker's settings from its flags, its settings file and the owner's unsaved changes."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from workbridge import logs, state
from workbridge.settings import (
    build_struct,
    flatten_settings,
    load_settings,
    merge_values,
    split_named_path,
)
from workbridge.state import SetupError
from workbridge.worker.control.settings_file import SettingsFile
from workbridge.worker.sandbox.file_view import find_symlinks
from workbridge.worker.settings import WORKSPACE_SETTING_NAMES, WorkerSettings
from workbridge.worker.workspaces.environments import Environment, load_environment
from workbridge.worker.workspaces.roots import resolve_roots

PATH_SETTING_NAMES = ("allow_read", "allow_write")


class ListEntry(NamedTuple):
    """One value of a list setting."""

    scope: str | None
    """A workspace's id, or None for every workspace."""
    name: str
    value: str | int


@dataclass
class UnsavedChanges:
    """The changes that last until the worker stops."""

    entries: dict[ListEntry, bool] = field(default_factory=dict)
    """True adds the entry to its setting, and False removes it."""
    added_workspaces: list[str] = field(default_factory=list)
    removed_roots: set[Path] = field(default_factory=set)

    def apply_to(self, values: Mapping[str, Any], scope: str | None) -> dict[str, Any]:
        """Return the `values` of `scope` with its changes. A global removal covers every scope."""
        changed = dict(values)
        for entry, is_added in self.entries.items():
            if entry.scope == scope or (entry.scope is None and not is_added):
                kept = [
                    value
                    for value in changed.get(entry.name, ())
                    if normalize_entry(entry.name, value) != entry.value
                ]
                changed[entry.name] = (*kept, entry.value) if is_added else tuple(kept)
        return changed


@dataclass(frozen=True, kw_only=True)
class WorkerConfiguration:
    """The sources of a worker's settings. Methods raise `SetupError`."""

    settings_path: Path
    is_file_required: bool
    flags: Mapping[str, Any]
    defaults: Mapping[str, Any]
    worker_id: str
    directories: Sequence[str] = ()
    """The `DIR` and `ID=DIR` arguments of `up`."""
    current_directory: str | None = None
    """Served if neither the command line nor `[worker]` names a workspace."""

    def read_file(self) -> SettingsFile:
        return SettingsFile(self.settings_path, is_required=self.is_file_required)

    def load_global_settings(self, file: SettingsFile) -> WorkerSettings:
        """Return the settings without any `[workspace.ID]` table or unsaved change."""
        return load_settings(WorkerSettings, {**self.defaults, **file.get_values(None)}, self.flags)

    def build_settings(
        self, file: SettingsFile, changes: UnsavedChanges, served_roots: Iterable[Path] = ()
    ) -> WorkerSettings:
        """Return the effective settings. Any of `served_roots` that was deleted is left out."""
        loaded = self.load_global_settings(file)
        deleted_roots = {root for root in served_roots if not root.is_dir()}
        environments = {path: load_environment(path) for path in loaded.environment}
        excluded_roots = changes.removed_roots | deleted_roots
        roots = self._resolve_roots(loaded, environments.values(), file, changes, excluded_roots)
        environment_files = {
            environment.name: path
            for path, environment in environments.items()
            if roots.get(environment.name) == Path(environment.root)
        }
        values = changes.apply_to(flatten_settings(loaded), None) | {
            "workspace": tuple(
                f"{name}={root}" for name, root in roots.items() if name not in environment_files
            ),
            "environment": tuple(environment_files.values()),
            "worker_dir": None,
            "default_workspace": False,
        }
        values |= _drop_missing_paths(values)
        by_workspace = {}
        for workspace_id, root in roots.items():
            table = file.get_values(workspace_id) if file.has_table_for(workspace_id, root) else {}
            if table := changes.apply_to(table, workspace_id):
                by_workspace[workspace_id] = _build_workspace_settings(values, table)
        settings = replace(build_struct(WorkerSettings, values), by_workspace=by_workspace)
        self._check_file_is_protected(settings, roots.values())
        return settings

    def _resolve_roots(
        self,
        loaded: WorkerSettings,
        environments: Iterable[Environment],
        file: SettingsFile,
        changes: UnsavedChanges,
        excluded_roots: set[Path],
    ) -> dict[str, Path]:
        command_line = [*self.flags.get("workspace", ()), *self.directories]
        overridden_roots = set(map(resolve_argument, command_line))
        required = [
            argument
            for argument in file.get_values(None).get("workspace", ())
            if resolve_argument(argument) not in overridden_roots
        ] + command_line
        required += [f"{environment.name}={environment.root}" for environment in environments]
        primary = WorkerSettings(
            worker_dir=loaded.worker_dir, default_workspace=loaded.default_workspace
        )
        if primary.worker_dir or primary.default_workspace:
            required.insert(0, f"primary={resolve_roots(primary, self.worker_id)['primary']}")
        optional = [*self._list_saved_workspaces(file), *changes.added_workspaces]
        if self.current_directory and not required:
            (optional if optional else required).append(self.current_directory)

        accepted = [entry for entry in required if resolve_argument(entry) not in excluded_roots]
        for argument in optional:
            if resolve_argument(argument) in {*excluded_roots, *map(resolve_argument, accepted)}:
                continue
            # A saved directory that is gone, or conflicts with another, must not prevent a start.
            try:
                self.resolve_arguments([*accepted, argument])
            except SetupError as error:
                logs.log_event("workspace_skipped", logging.WARNING, cause=error)
            else:
                accepted.append(argument)
        return self.resolve_arguments(accepted)

    def resolve_arguments(self, arguments: Iterable[str]) -> dict[str, Path]:
        """Validate the `DIR` and `ID=DIR` `arguments` together, and return their roots by id."""
        return resolve_roots(WorkerSettings(workspace=tuple(arguments)), self.worker_id)

    def _list_saved_workspaces(self, file: SettingsFile) -> list[str]:
        return [
            f"{workspace_id}={table['directory']}"
            for workspace_id in file.list_workspace_ids()
            if "directory" in (table := file.get_values(workspace_id))
            and self.worker_id in table.get("served_by", ())
        ]

    def _check_file_is_protected(self, settings: WorkerSettings, roots: Iterable[Path]) -> None:
        """Refuse the layouts in which hiding the file would not keep agents from replacing it."""
        writable_paths = [*roots] + [
            Path(path).expanduser().resolve()
            for scope_settings in (settings, *settings.by_workspace.values())
            for path in scope_settings.sandbox_settings.allow_write
        ]
        default_file = state.get_default_settings_file()
        links = [
            link for path in {self.settings_path, default_file} for link, _ in find_symlinks(path)
        ]
        for writable_path in writable_paths:
            if writable_path.is_relative_to(default_file.parent.resolve()):
                raise SetupError(f"{writable_path} holds Workbridge's settings; choose another.")
            for link in links:
                if link.is_relative_to(writable_path):
                    raise SetupError(
                        f"The settings file is reached through the symlink {link}, which agents "
                        f"could replace in {writable_path}. Use the file's real path."
                    )


def resolve_argument(argument: str) -> Path:
    """Return the real path in a `DIR` or `ID=DIR` argument."""
    return Path(os.path.expanduser(split_named_path(argument)[1])).resolve()


def normalize_entry(name: str, value: Any) -> Any:
    """Return `value`, an entry of the setting `name`, as `workbridge allow` would write it."""
    return os.path.abspath(os.path.expanduser(value)) if name in PATH_SETTING_NAMES else value


def _drop_missing_paths(values: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """An approved path that is deleted later must not make every other setting invalid."""
    return {
        name: tuple(path for path in values[name] if os.path.exists(os.path.expanduser(path)))
        for name in PATH_SETTING_NAMES
        if name in values
    }


def _build_workspace_settings(
    global_values: Mapping[str, Any], table: Mapping[str, Any]
) -> WorkerSettings:
    own_values = {name: table[name] for name in WORKSPACE_SETTING_NAMES if name in table}
    values = merge_values(global_values, own_values | _drop_missing_paths(own_values))
    if table.get("read_only"):
        values |= {"allow_workspace_writes": False, "allow_workspace_commands": False}
    return build_struct(WorkerSettings, values)

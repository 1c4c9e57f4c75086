"""Resolves and validates the workspace directories that the settings name."""

import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.fields import WorkspaceId
from workbridge.protocol.link.offer import MAX_WORKSPACES
from workbridge.settings import split_named_path
from workbridge.state import SetupError, get_state_directory
from workbridge.worker.settings import WorkerSettings
from workbridge.worker.workdir import Workdir
from workbridge.worker.workspaces.environments import load_environment, resolve_environment_files


def build_workspace_workdirs(
    settings: WorkerSettings, worker_id: str, secret_files: Sequence[Path]
) -> dict[str, Workdir]:
    """Return every workspace's workdir by workspace id. Raises `SetupError`.

    A workdir hides the state directory, `secret_files`, environment files and other workspaces.
    """
    roots = resolve_roots(settings, worker_id)
    writable_paths = {
        Path(path).expanduser().resolve()
        for own in settings.by_workspace.values()
        for path in own.sandbox_settings.allow_write
    }
    environment_files = resolve_environment_files(settings.environment, roots.values())
    return {
        workspace_id: Workdir(
            IsolationKey(workspace_id),
            root,
            home=workspace_id,
            hidden=(
                get_state_directory(),
                *secret_files,
                *environment_files,
                *(other_root for other_root in roots.values() if other_root != root),
            ),
            read_only=_find_worker_code(root),
            writable_elsewhere=tuple(sorted(writable_paths)),
        )
        for workspace_id, root in roots.items()
    }


def resolve_roots(settings: WorkerSettings, worker_id: str) -> dict[str, Path]:
    """Return every workspace's resolved root by workspace id. Raises `SetupError`."""
    named_paths = [split_named_path(argument) for argument in settings.workspace]
    for environment in map(load_environment, settings.environment):
        named_paths.append((environment.name, environment.root))
    if settings.worker_dir:
        named_paths.insert(0, ("primary", settings.worker_dir))
    if settings.default_workspace:
        named_paths.insert(0, ("primary", str(_create_default_workspace(worker_id))))
    if not named_paths:
        raise SetupError(
            "Name a directory: --workspace ID=DIR, --worker-dir or --default-workspace."
        )
    if len(named_paths) > MAX_WORKSPACES:
        raise SetupError(
            f"{len(named_paths)} workspaces are too many; LibreChat accepts {MAX_WORKSPACES}."
        )
    roots: dict[str, Path] = {}
    for name, path in named_paths:
        root = _resolve_root(path)
        workspace_id = _derive_workspace_id(root) if name is None else _validate_workspace_id(name)
        if workspace_id in roots:
            raise SetupError(f"Two workspaces have the id {workspace_id}; name them, as ID=DIR.")
        for other_root in roots.values():
            if root.is_relative_to(other_root) or other_root.is_relative_to(root):
                raise SetupError(
                    f"Workspaces must not be the same or nested: {other_root} and {root}."
                )
        roots[workspace_id] = root
    return roots


def list_safe_import_paths(roots: Collection[Path]) -> list[str]:
    """Return `sys.path` without `roots`, in which a command could plant a module."""
    return [entry for entry in sys.path if Path(entry).resolve() not in roots]


def _create_default_workspace(worker_id: str) -> Path:
    state_directory = get_state_directory()
    root = state_directory.with_name(f"{state_directory.name}-workspaces") / worker_id
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root


def _resolve_root(path: str) -> Path:
    root = Path(os.path.expanduser(path)).resolve()
    if not path or not root.is_dir():
        raise SetupError(f"{path!r} is not a directory.")
    if Path.home().resolve().is_relative_to(root):
        raise SetupError(f"{root} contains your home directory; serve a project inside it instead.")
    if root.is_relative_to(get_state_directory()):
        raise SetupError(f"{root} is inside Workbridge's state directory; serve another.")
    return root


def _derive_workspace_id(root: Path) -> str:
    return re.sub(r"[^A-Za-z0-9._:-]+", "-", root.name).lstrip("._:-")[:128] or "workspace"


def _validate_workspace_id(name: str) -> str:
    try:
        return str(msgspec.convert(name, WorkspaceId))
    except msgspec.ValidationError:
        raise SetupError(
            f"{name!r} is not a workspace id: start with a letter or digit, then use those or ._:-"
        ) from None


def _find_worker_code(root: Path) -> tuple[Path, ...]:
    """Return the outermost paths beneath `root` from which this process imports or runs code."""
    entries = [*sys.modules["workbridge"].__path__, sys.prefix, sys.base_prefix, *sys.path]
    paths = {path for entry in entries if root in (path := Path(entry).resolve()).parents}
    return tuple(sorted(path for path in paths if path.exists() and paths.isdisjoint(path.parents)))

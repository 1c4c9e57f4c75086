"""Environment files, which define a workspace with its labels, setup command and named actions."""

import hashlib
import os
import stat
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import (
    KIB,
    ActionName,
    RefLabel,
    RepositoryLabel,
    check_size,
    count_utf16_units,
)
from workbridge.protocol.link.offer import MAX_ACTIONS, EnvironmentOffer
from workbridge.protocol.tools import DEFAULT_TIMEOUT_MS, MAX_COMMAND_BYTES, ExecuteCommand
from workbridge.state import SetupError
from workbridge.worker.github.origin import find_github_repository
from workbridge.worker.workdir import Workdir

MAX_FILE_BYTES = 64 * KIB
MAX_TIMEOUT_MS = 300_000
MAX_LABEL_LENGTH = 256

TimeoutMs = Annotated[int, Meta(ge=1, le=MAX_TIMEOUT_MS)]


class StoredCommand(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    command: Annotated[str, Meta(max_length=16_384)]
    timeout_ms: TimeoutMs = MAX_TIMEOUT_MS

    def __post_init__(self) -> None:
        check_size("command", self.command, MAX_COMMAND_BYTES)
        if not self.command.strip() or "\0" in self.command:
            raise ValueError("`command` must not be blank or contain a NUL")


class Action(StoredCommand, frozen=True, kw_only=True):
    name: ActionName
    timeout_ms: TimeoutMs = DEFAULT_TIMEOUT_MS


class Environment(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: ActionName
    root: Annotated[str, Meta(pattern=r"^[^\x00]+$")]
    repo: RepositoryLabel | UnsetType = UNSET
    ref: RefLabel | UnsetType = UNSET
    setup: StoredCommand | UnsetType = UNSET
    actions: Annotated[tuple[Action, ...], Meta(max_length=MAX_ACTIONS)] = ()

    def __post_init__(self) -> None:
        if len({action.name for action in self.actions}) < len(self.actions):
            raise ValueError("two `actions` have the same name")
        if self.ref and count_utf16_units(self.ref) > MAX_LABEL_LENGTH:
            raise ValueError(f"`ref` is longer than {MAX_LABEL_LENGTH} UTF-16 code units")

    def compute_fingerprint(self) -> str:
        # JSON cannot encode a `root` that is not valid Unicode.
        definition = msgspec.to_builtins(self)
        return hashlib.sha256(ascii(definition).encode()).hexdigest()

    def build_offer(self, allows_commands: bool) -> EnvironmentOffer:
        names = tuple(action.name for action in self.actions) if allows_commands else ()
        return EnvironmentOffer(self.compute_fingerprint(), names, self.repo, self.ref)


def load_environment(file: str) -> Environment:
    """Return the definition in `file`, with `root` resolved. Raises `SetupError`."""
    path = _get_absolute_path(file)
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise ValueError("it is not a regular file")
        if status.st_mode & 0o022 or status.st_uid not in (0, os.getuid()):
            raise ValueError("another user can write it; own it, and run chmod go-w on it")
        if status.st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES} bytes")
        environment = msgspec.yaml.decode(path.read_bytes(), type=Environment)
        root = path.resolve().parent / os.path.expanduser(environment.root)
        return replace(environment, root=str(root.resolve()))
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"Cannot use --environment {path}: {error}") from None


def build_environments(
    files: Iterable[str], workdirs: Mapping[str, Workdir]
) -> dict[str, Environment]:
    """Return the environments of `workdirs`, by workspace id. Raises `SetupError`.

    `repo` defaults to a GitHub origin, and a workspace that has one needs no entry in `files`.
    """
    environments = {}
    for environment in map(load_environment, files):
        workdir = workdirs.get(environment.name)
        if workdir is None or str(workdir.root) != environment.root:
            raise SetupError(f"Environment {environment.name} changed while it was being read.")
        environments[environment.name] = environment
    for name, workdir in workdirs.items():
        environment = environments.get(name) or Environment(name=name, root=str(workdir.root))
        repository = environment.repo or find_github_repository(workdir.root)
        if repository and len(repository) <= MAX_LABEL_LENGTH:
            environments[name] = replace(environment, repo=repository)
    return environments


def resolve_environment_files(files: Iterable[str], roots: Collection[Path]) -> list[Path]:
    """Return the resolved `files`. Raises `SetupError` if an agent in `roots` can replace one."""
    paths = [_get_absolute_path(file) for file in files]
    for path in paths:
        for component in (path, *path.parents):
            if any(component.resolve().is_relative_to(root) for root in roots):
                raise SetupError(
                    f"--environment {path} is inside a workspace, where an agent could change it."
                )
    return [path.resolve() for path in paths]


def resolve_action(
    environment: Environment | None, work: ExecuteCommand, timeout_ms: int
) -> tuple[ExecuteCommand, int]:
    """Return the command that `work.environment_action` names, and the lower of the timeouts.

    Raises `Failure`.
    """
    requested = work.environment_action
    assert requested
    if work.cwd or work.worktree:
        raise Failure("INVALID_REQUEST", "An action runs at the root: omit `cwd` and `worktree`.")
    if not environment or environment.compute_fingerprint() != requested.fingerprint:
        raise Failure("INVALID_REQUEST", "The environment has changed; fetch the status again.")
    for action in environment.actions:
        if action.name == requested.name:
            resolved_work = replace(work, command=action.command, environment_action=UNSET)
            return resolved_work, min(timeout_ms, action.timeout_ms)
    raise Failure("INVALID_REQUEST", f"The environment has no action {requested.name}.")


def _get_absolute_path(file: str) -> Path:
    # Not `absolute`: in `workspace/../file`, the workspace is no ancestor of the file.
    return Path(os.path.abspath(os.path.expanduser(file)))

"""A sandbox's plan: its command line, its setup message and its protective mounts.

All decisions about a sandbox are made here and in its backend, before any of its processes exists.
The zygote only applies the result, because it cannot see the owner's home directory, environment
or git configuration. A plan is therefore plain data, and a changed setting needs a new sandbox.

Each start builds a new plan from the disk, where earlier commands may have changed the workspace,
HOME and /tmp. Nothing read from those may widen access (see `file_view`), and the run directory is
emptied and rewritten so that it holds only what the present extensions provide.

This module has the steps that every backend shares; `Backend.build_plan` adds the confinement.
They read many directories and run git, so the caller runs them in a thread.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from workbridge.worker.sandbox import environment, toolchains
from workbridge.worker.sandbox.descriptor_limit import get_inherited_descriptor_limit
from workbridge.worker.sandbox.file_view import FileView
from workbridge.worker.sandbox.git import global_config
from workbridge.worker.sandbox.inside.protective_mounts import MASK_DIRECTORY
from workbridge.worker.sandbox.inside.wire import SandboxSetup
from workbridge.worker.sandbox.interface import SandboxExtensionConfig
from workbridge.worker.sandbox.settings import SandboxSettings
from workbridge.worker.sandbox.storage import RunDirectory, SandboxDirectories, remove_tree
from workbridge.worker.workdir import Workdir

INSIDE_PACKAGE = Path(__file__).resolve().with_name("inside")

_ZYGOTE_SCRIPT = "import sys; sys.path += sys.argv[1:]; from inside.zygote import main; main()"


@dataclass(frozen=True)
class SandboxPlan:
    command: list[str]
    setup: SandboxSetup
    view: FileView | None = None
    """None if the backend does not restrict file access."""
    protective_mounts: Sequence[tuple[Path, int]] = ()
    """Pairs of a path and a `ProtectiveMountType`. The sandbox adds those of git."""
    mapped_users: Collection[tuple[int, int]] = ()
    """(user id, group id) pairs that the worker maps into the user namespace besides root."""
    idmapped_directories: Mapping[str, list[str]] = frozendict()
    """The result of `plan_idmapped_directories`."""


def prepare_sandbox(
    settings: SandboxSettings,
    workdir: Workdir,
    directories: SandboxDirectories,
    run_directory: RunDirectory,
    extensions: Sequence[SandboxExtensionConfig],
    user_variables: Mapping[str, str],
    view: FileView | None = None,
) -> SandboxSetup:
    """Create `directories`, fill `run_directory`, and return a setup without any confinement.

    `user_variables` are HOME, TMPDIR and the user's name, which depend on the backend.
    """
    shell = environment.find_shell()
    run_path = run_directory.sandbox_path
    git_entries = [entry for extension in extensions for entry in extension.git_config]
    files = global_config.build_git_files(workdir, run_path, git_entries)
    variables = environment.build_base_variables(shell, run_path, view)
    if workdir.parent_checkout:
        variables |= global_config.NO_MAINTENANCE_ENVIRONMENT
    for extension in extensions:
        files |= extension.files
        variables |= extension.environment
    variables |= {**user_variables, **environment.resolve_env_setting(settings)}
    # First even if `--env` sets PATH, so that no other program can shadow `job`.
    variables["PATH"] = os.pathsep.join(filter(None, (str(run_path / "bin"), variables["PATH"])))

    remove_tree(directories.run)
    for directory in directories.home, directories.tmp, directories.shm, directories.run:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_files(run_directory.host_path, files)
    return SandboxSetup(
        confined=False,
        root=str(workdir.root),
        shell=shell,
        environment=variables,
        private_network=False,
        ports=[],
        user=None,
        identities={},
        mount_identities={},
        private_directories=[],
        socket_paths=[],
        max_memory=settings.max_memory,
        max_processes=settings.max_processes,
        descriptor_limit=get_inherited_descriptor_limit(),
    )


def build_zygote_command(code_directory: Path) -> list[str]:
    """`code_directory` contains the package `inside`, at a path that is valid in the sandbox."""
    return [
        str(toolchains.get_interpreter()),
        "-I",
        "-S",
        "-c",
        _ZYGOTE_SCRIPT,
        str(code_directory),
    ]


def write_mask(run_directory: Path, path: Path, content: bytes) -> None:
    """Write the `content` that commands read at `path` once it has a `MASKED` mount."""
    write_files(run_directory, {f"{Path(MASK_DIRECTORY).name}{path}": content})


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` so that any user can read them. A parent of `directory` must be private."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o755 if name.startswith("bin/") else 0o644)
        path.parent.chmod(0o755)

"""Checks that commands can run on this machine, and describes their access and limits."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path

from workbridge.state import get_state_directory, make_private_directory
from workbridge.worker.execution.command import run_to_exit
from workbridge.worker.sandbox import open_sandboxes
from workbridge.worker.sandbox.backends.checks import (
    CHECK_TIMEOUT_SECONDS,
    Finding,
    run_check_command,
)
from workbridge.worker.sandbox.backends.interface import Backend
from workbridge.worker.sandbox.cgroups import get_delegated_cgroup
from workbridge.worker.sandbox.file_view import SYSTEM_DIRECTORIES, MountAccess, find_host_secrets
from workbridge.worker.sandbox.interface import SandboxBrokenError, SandboxBusyError, Sandboxes
from workbridge.worker.sandbox.settings import SandboxSettings
from workbridge.worker.sandbox.toolchains import get_interpreter
from workbridge.worker.settings import WorkerSettings
from workbridge.worker.workdir import Workdir, describe_locked_directory

_MIN_GIT_VERSION = (2, 32)  # the first to read GIT_CONFIG_SYSTEM
_NO_GIT_IDENTITY_STATUS = 3
_NO_PYTHON_STATUS = 4
_WORKSPACE_SCRIPT = f"""
test -w . || {{ echo "$(id -un) may not write there; check its owner and mode" >&2; exit 1; }}
{shlex.quote(str(get_interpreter()))} -IS -c 'import socket' || exit {_NO_PYTHON_STATUS}
test -e .git && command -v git >/dev/null || exit 0
git rev-parse || exit 1
git -c user.useConfigOnly=true var GIT_AUTHOR_IDENT || exit {_NO_GIT_IDENTITY_STATUS}
"""


def check_git() -> Finding:
    if not (program := shutil.which("git")):
        return Finding("failed", "git", "`git` is not on PATH. Install it: `sudo apt install git`.")
    version = run_check_command(program, "--version").stdout.strip()
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _MIN_GIT_VERSION:
        return Finding("failed", "git", f"{version or program}: upgrade to git 2.32 or later.")
    return Finding("ok", "git", version)


async def check_commands(
    settings: SandboxSettings, workdirs: list[Workdir]
) -> AsyncIterator[Finding]:
    """Run a command in a temporary directory, and then one in each of `workdirs`."""
    with tempfile.TemporaryDirectory(
        prefix="doctor-", dir=make_private_directory(get_state_directory())
    ) as directory:
        sandboxes = open_sandboxes(settings, Path(directory))
        try:
            await sandboxes.probe()
            yield Finding("ok", "command", "bash ran in a temporary directory")
            for workdir in workdirs:
                yield await _check_workspace(sandboxes, workdir)
        except (SandboxBrokenError, SandboxBusyError) as error:
            yield Finding("failed", "command", str(error))
        finally:
            await sandboxes.close()


async def _check_workspace(sandboxes: Sandboxes, workdir: Workdir) -> Finding:
    topic = f"workspace {workdir.key.workspace}"
    if cause := describe_locked_directory(workdir.root, workdir.root / ".git"):
        return Finding("failed", topic, cause)
    result = await run_to_exit(sandboxes, workdir, _WORKSPACE_SCRIPT, CHECK_TIMEOUT_SECONDS)
    if result.exit_code == 0:
        author = result.stdout.rpartition(">")[0]
        commit_text = f", and commit as {author}>" if author else ""
        return Finding("ok", topic, f"commands can write to {workdir.root}{commit_text}")
    if result.exit_code == _NO_GIT_IDENTITY_STATUS:
        fix = "Set `git config --global user.name` and `user.email`."
        return Finding("warning", topic, f"Commands cannot commit in {workdir.root}. {fix}")
    if result.exit_code == _NO_PYTHON_STATUS:
        fix = (
            f"Programs need {get_interpreter()}. "
            "Let the workspace's owner read that installation, or run the worker as that user."
        )
    else:
        fix = "If its git directory is elsewhere, pass that with `--allow-write`."
    return Finding("failed", topic, f"{workdir.root}: {result.stderr.strip()}\n{fix}")


def describe_file_access(backend: Backend, workdirs: list[Workdir]) -> Iterator[Finding]:
    system_directories = {Path(directory).resolve() for directory in SYSTEM_DIRECTORIES}
    for workdir in workdirs:
        if not (view := backend.build_file_view(workdir)):
            continue
        paths = {
            access: [path for path, path_access in view.rules.items() if path_access is access]
            for access in MountAccess
        }
        read_only = {
            path
            for path in paths[MountAccess.READ]
            if view.get_access(path.parent) is MountAccess.HIDDEN
        }
        read_only = {*read_only, *workdir.read_only} - system_directories
        hidden = _format_paths([*paths[MountAccess.HIDDEN], *find_host_secrets()])
        lines = [
            f"writable: {_format_paths(paths[MountAccess.WRITE])}, a private HOME and /tmp",
            f"read-only: {_format_paths(read_only, 'system directories')}",
            f"hidden: the rest of {Path.home()}, the worker's environment, {hidden}",
        ]
        yield Finding("note", f"files in {workdir.key.workspace}", "\n".join(lines))


def describe_network(backend: Backend, settings: WorkerSettings) -> Finding:
    if not backend.has_private_network:
        return Finding("note", "network", "all of this machine's")
    proxy = settings.network_settings
    destinations = ["a private loopback", *proxy.allow_domain]
    destinations += [f"host port {port}" for port in proxy.allow_host_port]
    destinations += ["package registries"] if proxy.allow_registries else []
    return Finding("note", "network", ", ".join(destinations))


def describe_limits(backend: Backend, settings: SandboxSettings) -> Finding:
    """Call this before starting any process, as `get_delegated_cgroup` requires."""
    if sys.platform != "linux":
        return Finding("note", "limits", "none: they need Linux")
    limits = f"{settings.max_memory >> 20} MiB and {settings.max_processes} processes per command"
    cgroup = get_delegated_cgroup()
    kernel_limits = [f"cgroup {name}" for name in cgroup.controllers] if cgroup else []
    if backend.sets_process_rlimit and os.geteuid() != 0:  # the kernel exempts root
        kernel_limits.append("RLIMIT_NPROC")
    kernel_text = f"kernel limits: {', '.join(kernel_limits) or 'none'}"
    if "cgroup memory" not in kernel_limits:
        kernel_text += ". With cgroup v2, `workbridge service` gets one on memory too"
    return Finding("note", "limits", f"{limits}, measured while it runs\n{kernel_text}")


def _format_paths(paths: Iterable[Path], *leading_items: str) -> str:
    return ", ".join([*leading_items, *map(str, sorted(paths))])

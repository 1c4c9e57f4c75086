"""The default backend: Linux namespaces, created by bubblewrap."""

import os
import pwd
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from workbridge.worker.path_policy import get_path_policy
from workbridge.worker.sandbox import environment, failures, plan, toolchains
from workbridge.worker.sandbox.backends import bubblewrap_arguments, bubblewrap_fixes
from workbridge.worker.sandbox.backends.bubblewrap_arguments import CODE_DIRECTORY, RUN_DIRECTORY
from workbridge.worker.sandbox.backends.checks import Finding, run_check_command
from workbridge.worker.sandbox.backends.home import build_home_setup, find_home_mount_point
from workbridge.worker.sandbox.file_view import (
    SYSTEM_DIRECTORIES,
    FileView,
    MountAccess,
    find_host_secrets,
    find_symlinks,
)
from workbridge.worker.sandbox.git import alternates, global_config, layout, monorepo
from workbridge.worker.sandbox.host.config_files import build_config_files, find_pnpm_store
from workbridge.worker.sandbox.host.private_files import find_private_files
from workbridge.worker.sandbox.host.sockets import find_exposed_sockets, list_allowed_socket_paths
from workbridge.worker.sandbox.host.system_mounts import plan_idmapped_directories
from workbridge.worker.sandbox.inside.private_directories import PRIVATE_HOME, TEMPORARY_DIRECTORIES
from workbridge.worker.sandbox.inside.protective_mounts import (
    BLANK_DIRECTORY,
    BLANK_FILE,
    PIN_DIRECTORY,
    SHADOW_DIRECTORY,
    SHADOW_FILE_NAMES,
    SHADOW_LINK_DIRECTORY,
    SHADOW_MOUNT_NAME,
)
from workbridge.worker.sandbox.inside.wire import ProtectiveMountType
from workbridge.worker.sandbox.interface import SandboxBrokenError, SandboxExtensionConfig
from workbridge.worker.sandbox.settings import SandboxSettings, expand_paths
from workbridge.worker.sandbox.storage import RunDirectory, SandboxDirectories
from workbridge.worker.workdir import Workdir

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")


class BubblewrapBackend:
    sets_process_rlimit = True

    def __init__(self, settings: SandboxSettings) -> None:
        self._settings = settings
        self.has_private_network = settings.network == "private"

    def open_run_directory(
        self, directories: SandboxDirectories
    ) -> AbstractContextManager[RunDirectory]:
        return nullcontext(RunDirectory(host_path=directories.run, sandbox_path=RUN_DIRECTORY))

    def build_plan(
        self,
        workdir: Workdir,
        directories: SandboxDirectories,
        run_directory: RunDirectory,
        extensions: Sequence[SandboxExtensionConfig],
    ) -> plan.SandboxPlan:
        if not (program := shutil.which("bwrap")):
            raise SandboxBrokenError(bubblewrap_fixes.describe_missing_program())
        command_user = _get_command_user(workdir)
        user_id, group_id = command_user or (os.geteuid(), os.getegid())
        view = self.build_file_view(
            workdir, [path for extension in extensions for path in extension.read_only]
        )
        home_mount_point = find_home_mount_point(view)
        home = Path.home() if home_mount_point else Path(PRIVATE_HOME)
        user_variables = environment.build_user_variables(user_id, home, Path("/tmp"))
        pnpm_store, is_store_mounted = _choose_pnpm_store(view, workdir, home)
        # The caches in HOME are on another mount than the workspace, so hard links fail.
        user_variables |= {"UV_LINK_MODE": "copy", "pnpm_config_store_dir": str(pnpm_store)}
        setup = plan.prepare_sandbox(
            self._settings, workdir, directories, run_directory, extensions, user_variables, view
        )
        setup["confined"] = True
        setup["user"] = command_user
        setup["identities"] = view.identities
        setup["mount_identities"] = view.list_mount_identities()
        setup["socket_paths"] = [PRIVATE_HOME, str(RUN_DIRECTORY)]
        setup["socket_paths"] += (
            path for path in TEMPORARY_DIRECTORIES if Path(path) not in view.rules
        )
        setup["socket_paths"] += map(str, list_allowed_socket_paths(view))
        if home_mount_point:
            config_files = build_config_files(view, pnpm_store)
            home_setup = build_home_setup(home_mount_point, view, workdir, config_files)
            setup["private_directories"].append(home_setup)
        extra_directories = {pnpm_store: directories.pnpm_store} if is_store_mounted else {}
        extra_directories[Path(SHADOW_DIRECTORY)] = directories.git_shadow
        for directory in extra_directories.values():
            directory.mkdir(exist_ok=True)
        setup["private_network"] = self.has_private_network
        if os.geteuid() == 0:
            private_directories = directories.home, directories.tmp, directories.shm
            for directory in *private_directories, *extra_directories.values(), *workdir.writable:
                os.chown(directory, user_id, group_id)
        passwd = _build_passwd(user_id, group_id, home, setup["shell"])
        plan.write_files(directories.run, toolchains.build_chromium_wrappers() | {"passwd": passwd})
        (directories.run / Path(BLANK_FILE).name).touch(0)
        (directories.run / Path(BLANK_DIRECTORY).name).mkdir(0)
        (link_directory := directories.run / Path(SHADOW_LINK_DIRECTORY).name).mkdir()
        for name in SHADOW_FILE_NAMES:
            (link_directory / name).symlink_to(Path(SHADOW_DIRECTORY, name))
            (link_directory / f"relative-{name}").symlink_to(Path(SHADOW_MOUNT_NAME, name))
        (directories.run / Path(PIN_DIRECTORY).name).mkdir()
        arguments, temporary_setups = bubblewrap_arguments.build_arguments(
            view, directories, home_mount_point, extra_directories
        )
        setup["private_directories"] += temporary_setups
        allowed_paths = [path.resolve() for path in expand_paths(self._settings.allow_read)]
        toolchain_masks = _mask_toolchains(view, directories, allowed_paths)
        return plan.SandboxPlan(
            [program, *arguments, *plan.build_zygote_command(CODE_DIRECTORY)],
            setup,
            view,
            [*_list_protective_mounts(view, workdir), *toolchain_masks],
            _list_mapped_users(command_user),
            plan_idmapped_directories(view, allowed_paths, extra_directories)
            if user_id == 0
            else {},
        )

    def build_file_view(self, workdir: Workdir, extra_readable: Sequence[Path] = ()) -> FileView:
        readable, writable = map(
            expand_paths, (self._settings.allow_read, self._settings.allow_write)
        )
        policy = get_path_policy(workdir)
        tainted = [
            workdir.parent_checkout or workdir.root,
            *policy.hidden_paths,
            *map(Path.resolve, writable),
            *workdir.writable_elsewhere,
        ]
        view = FileView(policy.hidden_paths, tainted)
        view.add_paths(map(Path, SYSTEM_DIRECTORIES))
        home = Path.home().resolve()
        if view.get_access(home) is MountAccess.READ and home not in view.rules:
            view.rules[home] = MountAccess.HIDDEN
        view.links |= find_symlinks(Path.home())
        if not self.has_private_network:
            readable = [*readable, Path("/etc/resolv.conf")]  # often a symlink into /run
        hook_directories = [
            path for path in global_config.list_hook_directories() if not view.is_tainted(path)
        ]
        for path in *readable, *writable, *extra_readable, *hook_directories:
            view.watch_path(path)
        toolchains.add_toolchains(view)
        view.add_paths([*toolchains.list_interpreter_paths(), *extra_readable, *readable])
        view.add_paths(writable, MountAccess.WRITE)
        for directory in workdir.root, *workdir.writable:
            view.add_real_directory(directory, MountAccess.WRITE)
        layout.add_git_directories(view, workdir)
        view.add_paths(hook_directories)
        alternates.add_object_directories(view, workdir.borrowed_directories)
        if package := monorepo.find_package(workdir):
            monorepo.add_repository(view, package)
            alternates.add_alternates(view, package.common_directory / "objects")
        return view

    def suggest_fix(self, error_message: str) -> str:
        return bubblewrap_fixes.suggest_fix(shutil.which("bwrap") or "bwrap", error_message)

    def check_requirements(self) -> Iterator[Finding]:
        if not (program := shutil.which("bwrap")):
            yield Finding("failed", "bubblewrap", bubblewrap_fixes.describe_missing_program())
            return
        version = run_check_command(program, "--version").stdout
        yield Finding("ok", "bubblewrap", f"{program} {version}".strip())
        arguments = ["--unshare-user", "--ro-bind", "/", "/", "/bin/sh", "-c", ":"]
        process = run_check_command(program, *arguments)
        if process.returncode == 0:
            yield Finding("ok", "user namespaces", "bubblewrap can create one")
        else:
            stderr_text = process.stderr or f"bwrap exited with status {process.returncode}"
            error = failures.classify_process_error(stderr_text, self.suggest_fix)
            yield Finding("failed", "user namespaces", str(error))


def _mask_toolchains(
    view: FileView, directories: SandboxDirectories, allowed_paths: list[Path]
) -> Iterator[tuple[Path, int]]:
    """Yield the protective mounts that cover the credentials in mounted installations."""
    for path, content in find_private_files(view.toolchain_directories).items():
        is_required = any(rule.is_relative_to(path) for rule in view.rules)
        is_allowed = any(map(path.is_relative_to, allowed_paths))
        if is_required or is_allowed or view.get_access(path) is not MountAccess.READ:
            continue
        if content is None:
            yield path, ProtectiveMountType.HIDDEN
        else:
            plan.write_mask(directories.run, path, content)
            yield path, ProtectiveMountType.MASKED


def _choose_pnpm_store(view: FileView, workdir: Workdir, home: Path) -> tuple[Path, bool]:
    """Return the path of pnpm's store, and whether a private directory must be mounted there."""
    store = find_pnpm_store(workdir.root)
    if home in store.parents or view.get_access(store) is MountAccess.WRITE:
        return store, False
    if (
        store.name.endswith("store")
        and os.path.isdir(store)
        and store.resolve() == store
        and view.get_access(store) is MountAccess.HIDDEN
        and not any(path.is_relative_to(store) for path in (home, *view.rules))
    ):
        return store, True
    return home / ".local/share/pnpm/store", False


def _get_command_user(workdir: Workdir) -> tuple[int, int] | None:
    """Return the user id and group id of commands, if they differ from the worker's.

    Without capabilities, root could not write to another user's repository.
    """
    status = workdir.root.stat()
    return (status.st_uid, status.st_gid) if os.geteuid() == 0 and status.st_uid != 0 else None


def _list_mapped_users(command_user: tuple[int, int] | None) -> set[tuple[int, int]]:
    """Return the (user id, group id) pairs that the user namespace needs besides root's.

    Root's capabilities there apply only to files whose owner is mapped. Bubblewrap needs them to
    reach a Python that is installed in another user's private directory.
    """
    users = {command_user} if command_user else set()
    if os.geteuid() == 0:
        for path in toolchains.get_interpreter(), plan.INSIDE_PACKAGE:
            for status in map(os.stat, (path, *path.parents)):
                if status.st_uid != 0 and not status.st_mode & stat.S_IXOTH:
                    users.add((status.st_uid, status.st_gid))
    return users


def _list_protective_mounts(view: FileView, workdir: Workdir) -> list[tuple[Path, int]]:
    # Root owns these devices, and needs no capability to change their modes for the whole machine.
    mounts = [(Path("/dev", name), ProtectiveMountType.READ_ONLY) for name in _DEVICES]
    mounts += [
        (path, ProtectiveMountType.HIDDEN) for path in find_host_secrets() if path not in view.rules
    ]
    mounts += [(path, ProtectiveMountType.HIDDEN) for path in find_exposed_sockets(view)]
    return [*mounts, *view.get_policy_mounts(get_path_policy(workdir))]


def _build_passwd(user_id: int, group_id: int, home: Path, shell: str) -> bytes:
    """Java and ssh read the home directory from /etc/passwd, not from $HOME."""
    user_name = environment.get_user_name(user_id)
    lines = [f"{user_name}:x:{user_id}:{group_id}::{home}:{shell}"]
    lines += [":".join(map(str, entry)) for entry in pwd.getpwall() if entry.pw_uid != user_id]
    return os.fsencode("\n".join(lines) + "\n")

"""The namespaces, mounts and privilege drops that the zygote and the supervisors apply.

They use the capabilities that bubblewrap grants, which are valid only in the sandbox's user
namespace. A command has none: the bounding, inheritable and ambient sets are empty before bash
starts, so not even user 0 gains any from `execve`.
"""

import errno
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

from . import command_input, linux, private_directories, socket_rules, syscall_filter
from .priority import CommandPriority
from .wire import SandboxSetup

_INITIAL_NAMESPACE_UID_COUNT = "4294967295"


def confine_zygote(setup: SandboxSetup, network_namespace: int | None = None) -> None:
    """Fork, and return in a child that is PID 1 of a new namespace.

    The parent exits with the child's status, after every process in that namespace has exited.
    `network_namespace` is the descriptor of a private network to join, instead of creating one.
    """
    uid_counts = Path("/proc/self/uid_map").read_text().split()[2:]
    if os.getpid() != 1 or uid_counts == [_INITIAL_NAMESPACE_UID_COUNT]:
        raise OSError("not running in a private PID namespace and user namespace")
    for directory, expected_identity in setup["identities"].items():
        status = os.stat(directory)
        if (status.st_dev, status.st_ino) != expected_identity:
            raise _build_replaced_error(directory)
    for path, expected_identity in setup["mount_identities"].items():
        if not _is_mounted_at(path, expected_identity):
            raise _build_replaced_error(path)
    # Bubblewrap's namespaces may belong to an outer user namespace, where these capabilities fail.
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWPID)
    if network_namespace is not None:
        linux.setns(network_namespace)
        os.close(network_namespace)
    elif setup["private_network"]:
        linux.unshare(linux.CLONE_NEWNET)
        linux.enable_loopback()
    if child_pid := os.fork():
        exit_status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        os._exit(128 - exit_status if exit_status < 0 else exit_status)  # as bubblewrap does
    for directory_setup in setup["private_directories"]:
        # Python may be installed there, where a command can replace its parent directories.
        sys.meta_path.clear()
        private_directories.mount_private_directory(directory_setup, setup["user"])
    command_input.mount_terminal_directory()
    linux.mount("/", linux.MS_RECURSIVE_SHARED)
    linux.mount("/proc", linux.MS_NOSUID_NODEV_NOEXEC, b"proc")
    # In a user namespace of its own, a command would have capabilities again.
    Path("/proc/sys/user/max_user_namespaces").write_text("0")
    for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
        linux.prctl(linux.PR_CAPBSET_DROP, capability)
    if program := syscall_filter.build_filter(os.uname().machine):
        linux.install_seccomp_filter(program)


def _is_mounted_at(path: str, identity: tuple[int, int]) -> bool:
    """Whether bubblewrap has mounted the file `identity` at `path`, and so followed no symlink."""
    with (
        suppress(FileNotFoundError, NotADirectoryError),
        linux.open_real_path(path) as target,
        linux.open_real_path(os.path.dirname(path)) as parent,
    ):
        status = os.fstat(target)
        is_mount_point = linux.read_mount_id(target) != linux.read_mount_id(parent)
        return is_mount_point and (status.st_dev, status.st_ino) == identity
    return False


def _build_replaced_error(path: str) -> OSError:
    """`path` was replaced after the worker examined it. A new plan will succeed."""
    return OSError(errno.EAGAIN, os.strerror(errno.EAGAIN), path)


def cover_directory(path: str, kept_paths: list[str], tree: int) -> None:
    """Attach the detached mount `tree` at `path`. What is at `kept_paths` stays visible."""
    with linux.open_real_path(path) as covered_directory:
        linux.attach_tree(tree, covered_directory)
        for kept_path in kept_paths:
            with suppress(FileNotFoundError):  # a hidden path need not exist
                name = kept_path.removeprefix(f"{path}/")
                source = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=covered_directory)
                with linux.open_real_path(kept_path) as target:
                    linux.bind_mount(source, target, read_only=False)
                os.close(source)


def fork_into_namespace() -> int:
    """Like `os.fork`, but the child is PID 1 of a new namespace."""
    parent_namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
    child_pid = -1
    try:
        linux.unshare(linux.CLONE_NEWPID)
        child_pid = os.fork()
    finally:
        if child_pid != 0:
            linux.setns(parent_namespace)
        os.close(parent_namespace)
    return child_pid


def confine_supervisor(setup: SandboxSetup) -> CommandPriority:
    """Give this process a private /proc, switch to `setup["user"]` and drop capabilities."""
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("/", linux.MS_RECURSIVE_SLAVE)
    linux.mount("/proc", linux.MS_NOSUID_NODEV_NOEXEC, b"proc")
    # If the machine runs out of memory despite the limits, the OOM killer picks a command first.
    Path("/proc/self/oom_score_adj").write_text("1000")
    priority = CommandPriority()
    # User 0 needs no capability to write /proc/sys/kernel/core_pattern.
    linux.mount("/proc", linux.MS_REMOUNT_BIND | linux.MS_RDONLY | linux.MS_NOSUID_NODEV_NOEXEC)
    if os.path.exists("/proc/keys"):  # it names the keys of the owner's login session
        linux.bind_path(os.devnull, "/proc/keys")
    _limit_processes(setup["max_processes"])
    if socket_rules.has_socket_rules():
        socket_rules.restrict_sockets(setup["socket_paths"])
    if setup["user"]:
        # That user may be unable to read the standard library, so nothing is imported after this.
        user_id, group_id = setup["user"]
        linux.prctl(linux.PR_SET_KEEPCAPS, 1)
        os.setgroups([])
        os.setresgid(group_id, group_id, group_id)
        os.setresuid(user_id, user_id, user_id)
    # CAP_SYS_PTRACE lets the supervisor measure any command's memory. Holding a capability that
    # commands lack also stops them from tracing it, or changing the priority that they inherit.
    linux.keep_only_capability(linux.CAP_SYS_PTRACE)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    return priority


def _limit_processes(max_per_command: int) -> None:
    """Set RLIMIT_NPROC, which stops forks between limit checks. It counts the whole sandbox."""
    limit = 2 * max_per_command + 64
    if limit < resource.getrlimit(resource.RLIMIT_NPROC)[0]:
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))

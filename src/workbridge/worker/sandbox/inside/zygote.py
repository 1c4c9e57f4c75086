"""The first process of a sandbox. It forks supervisors and maintains the protective mounts.

It exits when its socket to the worker closes, so commands end however the worker ends.
"""

import errno
import os
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from . import confinement, network
from .process_tree import NamespaceProcessTree, create_unconfined_process_tree
from .protective_mounts import ProtectiveMounts
from .supervisor import CommandSupervisor, open_sigchld_pipe
from .wire import (
    REFUSAL_MONITOR_PORT,
    RequestType,
    ResponseType,
    SandboxSetup,
    receive_request,
    send_failure,
    send_response,
)

_SUPERVISOR_CHANNEL_DESCRIPTOR = 3


class Zygote:
    def __init__(self, channel: socket.socket, setup: SandboxSetup) -> None:
        """`channel` is the socket to the worker."""
        self._channel = channel
        self._setup = setup
        self._sigchld_pipe = open_sigchld_pipe()
        self._mounts = ProtectiveMounts() if setup["confined"] else None
        # A supervisor's socket stays open here until the supervisor is reaped. End of file
        # therefore tells the worker that all of that supervisor's processes have exited.
        self._supervisor_channels: dict[int, socket.socket] = {}

    def serve_forever(self) -> None:
        """Raises `EOFError` or `ConnectionError` when the worker disconnects or dies."""
        descriptors = [self._channel.fileno(), self._sigchld_pipe]
        if self._mounts and self._mounts.inotify_descriptor is not None:
            descriptors.append(self._mounts.inotify_descriptor)
        while True:
            readable = select.select(descriptors, (), ())[0]
            if self._mounts and self._mounts.inotify_descriptor in readable:
                self._mounts.remount_replaced_paths()
            if self._sigchld_pipe in readable:
                os.read(self._sigchld_pipe, 4096)
                self._reap_supervisors()
            if self._channel.fileno() in readable:
                self._handle_request()

    def stop_supervisors(self) -> None:
        """Disconnect every supervisor, and wait until it has killed its command and exited."""
        for pid, channel in self._supervisor_channels.items():
            with suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR)
            os.waitpid(pid, 0)

    def _reap_supervisors(self) -> None:
        while self._supervisor_channels:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            status = os.waitstatus_to_exitcode(wait_status)
            with self._supervisor_channels.pop(pid) as channel, suppress(OSError):
                # A supervisor that crashed could not report it. SIGKILL is not a crash.
                if status not in (0, -signal.SIGKILL):
                    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                    send_failure(channel, 0, f"the supervisor terminated: {cause}")

    def _handle_request(self) -> None:
        request, descriptors = receive_request(self._channel)
        if request[0] == RequestType.SET_MOUNTS:
            assert self._mounts
            self._mounts.set_mounts(request[1])
            send_response(self._channel, ResponseType.DONE)
        elif request[0] == RequestType.SET_MASKS:
            assert self._mounts
            self._mounts.set_masks(request[1])
            send_response(self._channel, ResponseType.DONE)
        elif request[0] == RequestType.COVER_DIRECTORY:
            confinement.cover_directory(request[1], request[2], descriptors[0])
            os.close(descriptors[0])
            send_response(self._channel, ResponseType.DONE)
        elif request[0] == RequestType.OPEN_LOOPBACK:
            for descriptor in descriptors:
                network.send_resource(descriptor, request[1])
        elif descriptors:
            channel_descriptor, *cgroup_procs_files = descriptors
            self._fork_supervisor(socket.socket(fileno=channel_descriptor), cgroup_procs_files)
            for descriptor in cgroup_procs_files:
                os.close(descriptor)

    def _fork_supervisor(self, channel: socket.socket, cgroup_procs_files: list[int]) -> None:
        try:
            pid = confinement.fork_into_namespace() if self._setup["confined"] else os.fork()
        except Exception as error:
            with channel:
                _report_exception(channel, error)
            return
        if pid == 0:
            self._run_supervisor(channel, cgroup_procs_files)
        self._supervisor_channels[pid] = channel

    def _run_supervisor(self, channel: socket.socket, cgroup_procs_files: list[int]) -> NoReturn:
        """The main function of the forked child."""
        try:
            for descriptor in cgroup_procs_files:
                with suppress(OSError):  # without a cgroup, the supervisor still enforces limits
                    os.write(descriptor, b"0")
            signal.set_wakeup_fd(-1)
            os.dup2(channel.detach(), _SUPERVISOR_CHANNEL_DESCRIPTOR, inheritable=False)
            channel = socket.socket(fileno=_SUPERVISOR_CHANNEL_DESCRIPTOR)
            _close_descriptors_above(_SUPERVISOR_CHANNEL_DESCRIPTOR)
            if (descriptor_limit := self._setup["descriptor_limit"]) is not None:
                _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
                limits = min(descriptor_limit, hard_limit), hard_limit
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            process_tree = (
                NamespaceProcessTree(self._setup, confinement.confine_supervisor(self._setup))
                if self._setup["confined"]
                else create_unconfined_process_tree(self._setup)
            )
            CommandSupervisor(channel, self._setup, process_tree).serve_forever()
        except EOFError, ConnectionError:
            pass
        except BaseException as error:
            _report_exception(channel, error)
        finally:
            os._exit(0)


def _close_descriptors_above(last_kept: int) -> None:
    # In builds without close_range(2), such as conda's, `os.closerange` makes one system call for
    # every number, and RLIMIT_NOFILE may be a billion. So the range ends at the highest open one.
    os.closerange(last_kept + 1, max(map(int, os.listdir("/dev/fd"))) + 1)


def _report_exception(channel: socket.socket, error: BaseException) -> None:
    error_number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError):
        error_number = errno.ENOMEM
    with suppress(OSError):
        send_failure(channel, error_number or 0, f"{type(error).__name__}: {error}")


def _reset_signals() -> None:
    """Restore default dispositions and an empty mask, which every command inherits.

    This also removes Python's SIGINT handler: PID 1 receives no signal from its own namespace
    unless it has a handler for it. `subprocess` restores SIGPIPE and SIGXFSZ in each child.
    """
    unchanged = {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}
    for signal_number in signal.valid_signals() - unchanged:
        signal.signal(signal_number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _send_port_socket(channel: socket.socket, port: int) -> None:
    """Send the loopback socket for `port`, or the error number if it is unavailable."""
    try:
        if port == REFUSAL_MONITOR_PORT:
            port_socket = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
        else:
            port_socket = socket.create_server(("127.0.0.1", port), backlog=1024)
    except OSError as error:
        # A server in an earlier sandbox may hold the port, and a policy may forbid raw sockets.
        if error.errno != errno.EADDRINUSE and port != REFUSAL_MONITOR_PORT:
            raise
        send_response(channel, ResponseType.DONE, error.errno or errno.EIO)
        return
    with port_socket:
        send_response(channel, ResponseType.DONE, descriptors=[port_socket.fileno()])


def main() -> None:
    """Stdin is the socket to the worker, and stdout is the lock file of the worker's sandboxes.

    The worker reads stderr and the exit status to diagnose a failure.
    """
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _reset_signals()
    try:
        setup: SandboxSetup
        setup, network_namespaces = receive_request(channel)
        if setup["confined"]:
            confinement.confine_zygote(setup, *network_namespaces)
        for port in setup["ports"]:
            _send_port_socket(channel, port)
        zygote = Zygote(channel, setup)
        send_response(channel, ResponseType.DONE)
        try:
            zygote.serve_forever()
        finally:
            if not setup["confined"]:  # otherwise the kernel kills them when this PID 1 exits
                zygote.stop_supervisors()
    except EOFError, ConnectionError:
        pass
    except OSError as error:
        print(f"zygote: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)

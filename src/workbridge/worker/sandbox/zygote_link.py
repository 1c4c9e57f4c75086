"""Starts a sandbox's zygote process, sends it requests, and diagnoses its exit."""

import asyncio
import errno
import json
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from workbridge.tasks import wait_readable
from workbridge.worker.sandbox import failures
from workbridge.worker.sandbox.cgroups import Cgroup
from workbridge.worker.sandbox.executor import SupervisorLink
from workbridge.worker.sandbox.host.system_mounts import open_idmapped_tree
from workbridge.worker.sandbox.inside.wire import (
    RequestType,
    SandboxResponse,
    receive_response,
    send_request,
)
from workbridge.worker.sandbox.interface import SandboxBrokenError, SandboxBusyError
from workbridge.worker.sandbox.plan import SandboxPlan
from workbridge.worker.sandbox.sockets.loopback import Namespaces

_EXIT_TIMEOUT_SECONDS = 5
# Bubblewrap exits with 128 plus the number of the signal that terminated its child.
_SIGKILL_STATUSES = (-signal.SIGKILL, 128 + signal.SIGKILL)


class ZygoteLink:
    """Requests raise `EOFError` or `ConnectionError` once the zygote has exited."""

    def __init__(
        self, plan: SandboxPlan, lock_descriptor: int, namespaces: Namespaces | None
    ) -> None:
        """Start `plan.command`, which inherits `lock_descriptor` and holds it until it exits.

        The sandbox joins `namespaces`, which must stay open until `initialize` has returned.
        """
        self._plan = plan
        self._namespaces = namespaces
        self._call_lock = asyncio.Lock()
        self._channel, zygote_end = socket.socketpair()
        command, child_sockets = list(plan.command), [zygote_end]
        self._id_map_channel: socket.socket | None = None
        try:
            if namespaces:
                index = command.index("--unshare-user")
                command[index : index + 1] = ["--userns", str(namespaces.user)]
            elif plan.mapped_users:
                # Bubblewrap maps only one user. With these options it waits for the worker's maps.
                self._id_map_channel, bubblewrap_end = socket.socketpair()
                child_sockets.append(bubblewrap_end)
                child_sockets.append(bubblewrap_end.dup())
                info_fd, block_fd = (str(end.fileno()) for end in child_sockets[1:])
                command[1:1] = ["--info-fd", info_fd, "--userns-block-fd", block_fd]
            # Not asyncio's subprocess: uvloop's forks the whole worker, where this uses vfork.
            self._process = subprocess.Popen(
                command,
                pass_fds=[end.fileno() for end in child_sockets[1:]]
                + ([namespaces.user] if namespaces else []),
                stdin=zygote_end.fileno(),
                stdout=lock_descriptor,
                stderr=subprocess.PIPE,
                cwd="/",
                env={"LC_ALL": "C.UTF-8"},
                start_new_session=True,  # Ctrl-C is for the worker, which lets commands finish
            )
        except BaseException:
            self._close_sockets()
            raise
        finally:
            for end in child_sockets:
                end.close()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def initialize(self, on_listener: Callable[[int, socket.socket], None]) -> None:
        """Send the setup and wait until it is applied. `on_listener` gets each port's socket."""
        if self._id_map_channel:
            await _write_id_maps(self._id_map_channel, self._plan.mapped_users)
        network_namespaces = [self._namespaces.network] if self._namespaces else []
        send_request(self._channel, self._plan.setup, network_namespaces)
        for port in self._plan.setup["ports"]:
            response = await self._receive_response()
            if response.descriptors:
                on_listener(port, socket.socket(fileno=response.descriptors[0]))
            elif not response.value:  # Otherwise the port is unavailable.
                raise failures.build_os_error(errno.EMFILE)
        await self._receive_response()
        for directory, kept_paths in self._plan.idmapped_directories.items():
            if (tree := open_idmapped_tree(directory)) is not None:
                try:
                    request = RequestType.COVER_DIRECTORY, directory, kept_paths
                    send_request(self._channel, request, [tree])
                finally:
                    os.close(tree)
                await self._receive_response()

    async def set_protective_mounts(self, mounts: list[tuple[str, int]]) -> None:
        await self._call((RequestType.SET_MOUNTS, mounts))

    async def set_masks(self, mounts: list[tuple[str, int]]) -> None:
        await self._call((RequestType.SET_MASKS, mounts))

    async def _call(self, request: tuple[object, ...]) -> None:
        async with self._call_lock:
            send_request(self._channel, request)
            await self._receive_response()

    def request_loopback_resource(self, resource: int, response_channel: socket.socket) -> None:
        """Have the zygote send a `LoopbackResource` on `response_channel`, or else close that."""
        request = RequestType.OPEN_LOOPBACK, resource
        send_request(self._channel, request, [response_channel.fileno()])

    def fork_supervisor(self, cgroup: Cgroup | None) -> SupervisorLink:
        """Request a supervisor in `cgroup`. A failure to fork is reported on the returned link."""
        with ExitStack() as stack:
            cgroup_procs_files = [cgroup.open_procs_file()] if cgroup else []
            for descriptor in cgroup_procs_files:
                stack.callback(os.close, descriptor)
            worker_end, supervisor_end = map(stack.enter_context, socket.socketpair())
            descriptors = [supervisor_end.fileno(), *cgroup_procs_files]
            send_request(self._channel, (RequestType.FORK_SUPERVISOR,), descriptors)
            return SupervisorLink(socket.socket(fileno=worker_end.detach()), cgroup)

    async def diagnose_exit(
        self, suggest_fix: Callable[[str], str], *, is_initialized: bool
    ) -> SandboxBusyError | SandboxBrokenError:
        """Stop the zygote after an unexpected disconnect, and return the error that explains it."""
        status = await self._stop_process()
        # A zygote that exits normally when asked was healthy: only a supervisor was killed.
        if status in _SIGKILL_STATUSES or (is_initialized and status == 0):
            return failures.build_killed_error()
        assert self._process.stderr
        os.set_blocking(self._process.stderr.fileno(), False)
        stderr_text = (self._process.stderr.read() or b"").decode(errors="replace").strip()
        program = self._plan.command[0]
        error_message = stderr_text or f"{program} exited with status {status} and no message"
        return failures.classify_process_error(error_message, suggest_fix)

    async def close(self) -> None:
        """Return after every process of the sandbox has exited."""
        await self._stop_process()
        assert self._process.stderr
        self._process.stderr.close()
        self._close_sockets()

    def _close_sockets(self) -> None:
        self._channel.close()
        if self._id_map_channel:
            self._id_map_channel.close()

    async def _stop_process(self) -> int:
        """Disconnect, wait for the process to exit, and return its exit status."""
        if self._id_map_channel:
            self._id_map_channel.close()
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        elapsed, interval = 0.0, 0.001
        # Polled, because a pidfd needs a descriptor and there may be none left.
        while (status := self._process.poll()) is None:
            if elapsed > _EXIT_TIMEOUT_SECONDS:
                self._process.kill()
            await asyncio.sleep(interval)
            elapsed, interval = elapsed + interval, min(interval * 1.5, 0.05)
        return status

    async def _receive_response(self) -> SandboxResponse:
        while True:
            try:
                return receive_response(self._channel)
            except BlockingIOError:
                await wait_readable(self._channel.fileno())


async def _write_id_maps(bubblewrap: socket.socket, users: Collection[tuple[int, int]]) -> None:
    """Map root and `users` to the same ids in bubblewrap's user namespace, then let it continue."""
    info_json = b""
    while b"}" not in info_json:
        await wait_readable(bubblewrap.fileno())
        if not (chunk := bubblewrap.recv(4096)):
            raise EOFError
        info_json += chunk
    proc_directory = Path("/proc", str(json.loads(info_json)["child-pid"]))
    user_ids, group_ids = zip((0, 0), *users, strict=True)
    for name, ids in ("uid_map", user_ids), ("gid_map", group_ids):
        (proc_directory / name).write_text("".join(f"{id_} {id_} 1\n" for id_ in set(ids)))
    bubblewrap.send(b"\n")

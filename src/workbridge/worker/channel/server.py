"""Adds the channel to each sandbox, and routes each connection to its operation's handlers."""

import asyncio
import os
import shlex
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.errors import Failure
from workbridge.worker.channel import inside
from workbridge.worker.channel.peer import ChannelPeer
from workbridge.worker.channel.shell_peer import (
    TOOL_MARKER_DESCRIPTOR,
    ShellPeer,
    build_client_script,
)
from workbridge.worker.network.settings import CHANNEL_PORT
from workbridge.worker.sandbox.environment import find_shell
from workbridge.worker.sandbox.interface import SandboxExtensionConfig
from workbridge.worker.sandbox.sockets.listeners import reclaimable_timeout
from workbridge.worker.sandbox.toolchains import get_interpreter
from workbridge.worker.workdir import Workdir

type VerbHandlers[Peer] = Mapping[bytes, Callable[[Peer], Awaitable[None]]]
"""The function that serves a connection, by the client's verb."""

_FILE_CLIENT_NAME = "workbridge-channel.py"
_SHELL_CLIENT_NAME = "workbridge-channel.bash"
_SOCKET_NAME = "channel"
_REQUEST_TIMEOUT_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class _ChannelConfig(SandboxExtensionConfig):
    run_directory: Path


class ChannelServer:
    def __init__(self, *, has_private_network: bool) -> None:
        """Without a private network, each sandbox gets a port of the host's loopback."""
        self._has_private_network = has_private_network
        self._registrations: dict[bytes, ChannelRegistration] = {}
        """By secret."""
        self._configs = WeakValueDictionary[IsolationKey, _ChannelConfig]()
        """The configuration of each workdir's latest sandbox, which holds the only reference."""
        self._file_client_source = Path(inside.__file__).read_bytes()

    def configure_sandbox(self, workdir: Workdir, run_directory: Path) -> SandboxExtensionConfig:
        """Return the listeners, the clients and their commands for a new sandbox of `workdir`."""
        shell_listener: int | socket.socket
        if self._has_private_network:
            shell_listener = port = CHANNEL_PORT
        else:
            # Every user of the machine can connect, but has no secret. Sandboxes share no port,
            # because one that reached the listener's connection limit would block the others.
            shell_listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
            port = shell_listener.getsockname()[1]
        prefix = f"#!{find_shell()}\n. {shlex.quote(str(run_directory / _SHELL_CLIENT_NAME))}"
        config = self._configs[workdir.key] = _ChannelConfig(
            run_directory=run_directory,
            listeners={
                _SOCKET_NAME: partial(self._serve_file_client, workdir.key),
                shell_listener: partial(self._serve_shell_client, workdir.key),
            },
            files={
                _FILE_CLIENT_NAME: self._file_client_source,
                _SHELL_CLIENT_NAME: build_client_script(port),
                "bin/job": os.fsencode(f'{prefix} job "$@"\n'),
                "bin/changes": os.fsencode(f'{prefix} changes "$@"\n'),
            },
        )
        return config

    def get_client_command(self, workdir: Workdir) -> str:
        """Return the shell command that starts `inside` in the current sandbox of `workdir`."""
        run_directory = self._configs[workdir.key].run_directory
        paths = run_directory / _FILE_CLIENT_NAME, run_directory / _SOCKET_NAME
        return shlex.join(map(str, (get_interpreter(), "-IS", *paths)))

    def build_tool_function(self, workdir: Workdir, name: str) -> str:
        """Return the definition of the shell function `name`, which calls the tool of that name."""
        client = shlex.quote(str(self._configs[workdir.key].run_directory / _SHELL_CLIENT_NAME))
        call = f'( . {client} tool {name} "${{1-}}" ) {TOOL_MARKER_DESCRIPTOR}</dev/null'
        return f"function {name} {{ {call}; }}; "

    def register_handlers(
        self,
        workdir: Workdir,
        shell_handlers: VerbHandlers[ShellPeer],
        file_handlers: VerbHandlers[ChannelPeer],
    ) -> ChannelRegistration:
        """Return a context manager that serves the verbs of both clients to one command."""
        return ChannelRegistration(self._registrations, workdir.key, shell_handlers, file_handlers)

    async def _serve_shell_client(self, key: IsolationKey, connection: socket.socket) -> None:
        await self._serve_peer(key, ShellPeer(connection), lambda entry: entry.shell_handlers)

    async def _serve_file_client(self, key: IsolationKey, connection: socket.socket) -> None:
        await self._serve_peer(key, ChannelPeer(connection), lambda entry: entry.file_handlers)

    async def _serve_peer[Peer: (ShellPeer, ChannelPeer)](
        self,
        key: IsolationKey,
        peer: Peer,
        get_handlers: Callable[[ChannelRegistration], VerbHandlers[Peer]],
    ) -> None:
        """`key` is that of the sandbox whose listener `peer` connected to."""
        try:
            try:
                async with reclaimable_timeout(_REQUEST_TIMEOUT_SECONDS):
                    secret, verb = await peer.receive_request()
            except TimeoutError:
                return
            registration = self._registrations.get(secret)
            handler = registration and get_handlers(registration).get(verb)
            if not (registration and handler) or registration.key != key:
                message = f"{inside.SECRET_VARIABLE} is not that of a running command."
                raise Failure("FORBIDDEN", message)
            await registration.run_handler(handler(peer))
        except Failure as failure:
            await peer.print_stderr(f"workbridge: {failure}")
            await peer.send_exit(inside.FAILURE_STATUS)


class ChannelRegistration:
    """Serves its handlers within a `with` block, and cancels the running ones when it exits.

    Entering returns the environment variables with which the command authenticates.
    """

    def __init__(
        self,
        registrations: dict[bytes, ChannelRegistration],
        key: IsolationKey,
        shell_handlers: VerbHandlers[ShellPeer],
        file_handlers: VerbHandlers[ChannelPeer],
    ) -> None:
        self.key = key
        self.shell_handlers = shell_handlers
        self.file_handlers = file_handlers
        self._registrations = registrations
        self._secret = os.urandom(16).hex()
        self._handler_tasks: set[asyncio.Task[object]] = set()

    def __enter__(self) -> dict[str, str]:
        self._registrations[self._secret.encode()] = self
        return {inside.SECRET_VARIABLE: self._secret}

    def __exit__(self, *_: object) -> None:
        del self._registrations[self._secret.encode()]
        for task in self._handler_tasks:
            task.cancel()

    async def run_handler(self, handler: Awaitable[None]) -> None:
        task = asyncio.current_task()
        assert task
        self._handler_tasks.add(task)
        try:
            await handler
        finally:
            self._handler_tasks.discard(task)

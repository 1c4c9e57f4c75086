"""Serves the streams to sandboxes' ports, and tracks the ports that the worker's offer lists."""

import msgspec

from workbridge.link.stream import Stream
from workbridge.link.tcp_relay import relay_connection
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.offer import MAX_LISTED_PORTS, Offer
from workbridge.protocol.link.ports import PortList, PortListTarget, PortTarget
from workbridge.worker.link.streams import StreamCaller
from workbridge.worker.sandbox.interface import Sandboxes
from workbridge.worker.workspaces.registry import WorkspaceRegistry


class PortService:
    def __init__(
        self, workspaces: WorkspaceRegistry, sandboxes: Sandboxes, has_private_network: bool
    ) -> None:
        self._workspaces = workspaces
        self._sandboxes = sandboxes
        self._has_private_network = has_private_network
        self._ports_by_workspace: dict[str, tuple[int, ...]] = {}

    async def serve_connection(
        self, stream: Stream, target: PortTarget, _caller: StreamCaller
    ) -> None:
        self._check_allowed(target.key)
        try:
            if not (ports := self._sandboxes.get_ports(target.key)):
                raise ConnectionRefusedError
            connection = await ports.connect(target.port)
        except OSError:
            message = f"No command in {target.key} accepts connections on port {target.port}."
            raise Failure("UNKNOWN_RESOURCE", message) from None
        with connection:
            await relay_connection(stream, connection)

    async def serve_list(
        self, stream: Stream, target: PortListTarget, _caller: StreamCaller
    ) -> None:
        self._check_allowed(target.key)
        await stream.read()
        await stream.write(msgspec.json.encode(PortList(ports=await self._list_ports(target.key))))

    async def refresh_ports(self) -> None:
        """Update what `add_ports` adds: the ports of workspaces, and not of their worktrees."""
        self._ports_by_workspace = {
            workspace_id: tuple(ports)
            for workspace_id in list(self._workspaces.workdirs)
            if (ports := await self._list_ports(IsolationKey(workspace_id)))
        }

    def add_ports(self, offer: Offer) -> Offer:
        workspaces = tuple(
            msgspec.structs.replace(
                workspace, ports=self._ports_by_workspace.get(workspace.id, msgspec.UNSET)
            )
            for workspace in offer.workspaces
        )
        return msgspec.structs.replace(offer, workspaces=workspaces)

    async def _list_ports(self, key: IsolationKey) -> list[int]:
        ports = self._sandboxes.get_ports(key)
        return (await ports.list_ports())[:MAX_LISTED_PORTS] if ports else []

    def _check_allowed(self, key: IsolationKey) -> None:
        self._workspaces.check_allowed("execute_command", key.workspace)
        if key.workspace not in self._workspaces.workdirs:
            raise Failure("WORKER_MISMATCH", f"The worker has no workspace {key.workspace}.")
        if not self._has_private_network:
            raise Failure(
                "WORKER_MISMATCH",
                "This worker's commands use its machine's own network, which is never forwarded.",
            )

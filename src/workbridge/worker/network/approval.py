"""Turns refused connections into approval requests, and closes those that a setting has decided."""

import time
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from weakref import WeakKeyDictionary

from workbridge.worker.approvals import (
    ApprovalKind,
    ApprovalRegistry,
    ApprovalRequest,
    PendingRequest,
)
from workbridge.worker.network.destinations import Destination
from workbridge.worker.network.policy import NetworkPolicy
from workbridge.worker.sandbox.sockets.ports import read_listening_ports

DECISION_TIMEOUT_SECONDS = 60.0
_LISTENING_PORTS_CACHE_SECONDS = 0.2


class NetworkApprovals:
    def __init__(self, registry: ApprovalRegistry) -> None:
        self._registry = registry
        self._deadlines: WeakKeyDictionary[PendingRequest, float] = WeakKeyDictionary()
        self._listening_ports: set[int] = set()
        self._listening_ports_expiry = 0.0

    async def request_approval(
        self, workspace_id: str, kind: ApprovalKind, target: str
    ) -> PendingRequest:
        """Submit a request, and wait for its decision if the owner is watching.

        All the connections of one request share a deadline, so that retries do not add delays.
        """
        registry = self._registry
        pending = registry.submit(ApprovalRequest(kind=kind, workspace=workspace_id, target=target))
        if registry.is_watched:
            now = time.monotonic()
            deadline = self._deadlines.setdefault(pending, now + DECISION_TIMEOUT_SECONDS)
            await registry.wait_for_decision(pending, deadline - now)
        return pending

    def record_refused_port(self, workspace_id: str, port: int) -> None:
        """Request `port`, which is closed in a sandbox, if the machine's loopback has it open."""
        if (now := time.monotonic()) > self._listening_ports_expiry:
            self._listening_ports_expiry = now + _LISTENING_PORTS_CACHE_SECONDS
            self._listening_ports = _list_listening_ports()
        if port in self._listening_ports:
            request = ApprovalRequest(kind="port", workspace=workspace_id, target=f":{port}")
            self._registry.submit(request)

    def close_decided_requests(self, get_policy: Callable[[str], NetworkPolicy]) -> None:
        """Close each request that the policy of its workspace allows or denies."""
        for pending in self._registry.list_requests():
            request, is_denied = pending.request, False
            policy = get_policy(request.workspace)
            match request.kind:
                case "host":
                    destination = Destination.parse(request.target, 443)
                    is_allowed = policy.is_allowed(destination)
                    is_denied = policy.find_deny_rule(destination) is not None
                case "address":
                    is_allowed = policy.is_address_listed(ip_address(request.target))
                case "port":
                    is_allowed = int(request.target[1:]) in policy.host_ports
                case _:
                    continue
            if is_allowed or is_denied:
                self._registry.close_request(pending, is_allowed=is_allowed)


def _list_listening_ports() -> set[int]:
    ports = set()
    for table in Path("/proc/net/tcp"), Path("/proc/net/tcp6"):
        # IPv6 may be disabled, or no descriptor may be available.
        with suppress(OSError), table.open() as lines:
            ports |= read_listening_ports(lines)
    return ports

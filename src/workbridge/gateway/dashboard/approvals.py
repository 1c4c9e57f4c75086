"""What the dashboard needs from a worker in the gateway's own process, under `workbridge up`."""

from typing import Protocol

from workbridge.protocol.control import ApprovalRequestList, ChangeReport


class LocalApprovals(Protocol):
    """No frame of the link carries a decision, so a gateway cannot decide for other workers."""

    secret: str
    """Required besides a token. Only the worker's control socket reveals it."""

    def list_requests(self) -> ApprovalRequestList:
        """Return the pending requests. For a few seconds, the owner counts as watching."""

    async def decide(self, request_id: str, *, is_allowed: bool, should_save: bool) -> ChangeReport:
        """Raises `Failure`."""

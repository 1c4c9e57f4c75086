"""The state of one link to the gateway, from the end of its handshake until it closes."""

from dataclasses import dataclass, field

from workbridge.link.connection import Link
from workbridge.protocol.link import frames
from workbridge.tasks import BackgroundTasks


@dataclass
class LinkSession:
    link: Link[frames.ToWorker]
    hello_ack: frames.HelloAck
    ping_interval: float
    tasks: BackgroundTasks = field(default_factory=BackgroundTasks)
    """Cancelled when the link closes."""
    last_start: tuple[str, float] = ("", 0.0)
    """The operation id of the latest `Start` frame, and the `time.monotonic()` of its arrival."""

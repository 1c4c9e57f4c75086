"""An operation's stored statuses, and the transitions between them.

An operation is stored as `dispatched` before its `Start` frame is sent, so a `queued` operation has
certainly not run. It returns to `queued` only on the worker's evidence: a `Declined` frame, or a
`Hello` that does not list it. `lost` is the only final status that can still change: the worker
stayed disconnected, and may report the true result when it reconnects.
"""

from typing import Literal

from workbridge.protocol.api.documents import State

Status = Literal["queued", "dispatched", "running", "lost", "completed", "failed", "cancelled"]

TRANSITIONS: dict[Status, tuple[Status, ...]] = {
    "queued": ("dispatched", "failed", "cancelled"),
    "dispatched": ("queued", "running", "lost", "completed", "failed", "cancelled"),
    "running": ("lost", "completed", "failed", "cancelled"),
    "lost": ("completed", "failed", "cancelled"),
    "completed": (),
    "failed": (),
    "cancelled": (),
}

# The state that callers see. A dispatched operation may still be declined, so it shows as queued.
STATES: dict[Status, State] = {
    "queued": "queued",
    "dispatched": "queued",
    "running": "running",
    "lost": "failed",
    "completed": "completed",
    "failed": "failed",
    "cancelled": "cancelled",
}

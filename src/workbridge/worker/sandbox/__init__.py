"""Runs commands in confinement. `interface` declares all that the rest of the worker uses.

    worker ── bubblewrap ── zygote ─┬─ supervisor ── bash
                                    └─ supervisor ── bash

Each isolation key has one sandbox: a view of the file system, a loopback and a zygote. Each
concurrent command has a supervisor, which is PID 1 of its own namespace. The zygote and the
supervisors are in `inside`; every other module runs in the worker. `backends` holds what differs
between bubblewrap and `--sandbox none`.
"""

from collections.abc import Sequence
from pathlib import Path

from workbridge.worker.approvals import ApprovalRegistry
from workbridge.worker.sandbox.interface import Sandboxes, SandboxExtension
from workbridge.worker.sandbox.settings import SandboxSettings
lazy from workbridge.worker.sandbox.pool import SandboxPool


def open_sandboxes(
    settings: SandboxSettings,
    directory: Path,
    extensions: Sequence[SandboxExtension] = (),
    approvals: ApprovalRegistry | None = None,
) -> Sandboxes:
    """`directory` must be private to one worker. Nothing is created or started until first use."""
    return SandboxPool(settings, directory, extensions, approvals=approvals)

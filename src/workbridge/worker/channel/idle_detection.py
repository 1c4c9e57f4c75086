"""Detects when a program has made all the tool calls that it can make without a result.

LibreChat allows 20 rounds, so concurrent calls must be sent in one round. No fixed delay guarantees
that on a busy machine. Instead the worker samples the program's processes in /proc: if all of them
sleep, and none was scheduled between two samples, the program is idle.
"""

import os
from collections.abc import Collection

from workbridge.worker.channel.shell_peer import TOOL_MARKER_DESCRIPTOR

type IdleSample = dict[int, bytes]
"""The context switch counts of each thread, by thread id."""

_IDLE_STATES = (b"S", b"Z", b"T", b"t")


def can_sample_descendants(pid: int) -> bool:
    """Whether /proc lists the child processes of `pid`."""
    return os.path.exists(f"/proc/{pid}/task/{pid}/children")


def is_program_idle(supervisor_pid: int, caller_pids: Collection[int]) -> bool:
    """Whether all descendants of `supervisor_pid` were asleep at one time during this call.

    `caller_pids` are the clients whose tool call has arrived, in their own pid namespace.
    """
    sample = _sample_idle_threads(supervisor_pid, caller_pids)
    return sample is not None and sample == _sample_idle_threads(supervisor_pid, caller_pids)


def _sample_idle_threads(supervisor_pid: int, caller_pids: Collection[int]) -> IdleSample | None:
    """Return None if a descendant is running, or is a tool's client outside `caller_pids`."""
    sample: IdleSample = {}
    try:
        pids = _read_child_pids(supervisor_pid, supervisor_pid)
        for pid in pids:
            for thread_id in map(int, os.listdir(f"/proc/{pid}/task")):
                status = _read_file(f"/proc/{pid}/task/{thread_id}/status")
                if status.partition(b"\nState:\t")[2][:1] not in _IDLE_STATES:
                    return None
                if thread_id == pid and _has_unreceived_call(pid, status, caller_pids):
                    return None
                sample[thread_id] = status.partition(b"\nvoluntary_ctxt_switches")[2]
                pids += _read_child_pids(pid, thread_id)
    except OSError:  # A process exited during the scan.
        return None
    return sample


def _read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _read_child_pids(pid: int, thread_id: int) -> list[int]:
    return list(map(int, _read_file(f"/proc/{pid}/task/{thread_id}/children").split()))


def _has_unreceived_call(pid: int, status: bytes, caller_pids: Collection[int]) -> bool:
    namespace_pids = status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split() or [b"0"]
    marker_path = f"/proc/{pid}/fd/{TOOL_MARKER_DESCRIPTOR}"
    return int(namespace_pids[-1]) not in caller_pids and os.path.lexists(marker_path)

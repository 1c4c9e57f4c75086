"""Limits a command's total scheduling weight to that of one ordinary process per CPU.

A fixed low priority would make every command crawl beside the owner's own build. So only a command
with more runnable threads than CPUs is lowered, and only in proportion.
"""

import math
import os
import resource
from contextlib import suppress
from typing import NamedTuple

from . import linux

_MAX_NICE = 19
_WEIGHT_RATIO = 1.25  # between adjacent nice values


class ThreadState(NamedTuple):
    thread_id: int
    session_id: int
    nice: int
    is_runnable: bool


class CommandPriority:
    """Create it in a supervisor, while that has capabilities and its /proc is writable."""

    def __init__(self) -> None:
        for limit in resource.RLIMIT_NICE, resource.RLIMIT_RTPRIO:  # no priority can be raised
            resource.setrlimit(limit, (0, 0))
        self._cpu_count = len(os.sched_getaffinity(0))
        self._base_nice = os.nice(0)
        self._writable_proc = linux.open_detached_tree("/proc")
        self._nice_by_session_id: dict[int, int] = {}

    def is_machine_overloaded(self) -> bool:
        """Whether more threads are runnable than there are CPUs, not counting the caller."""
        with open("/proc/loadavg", "rb") as file:
            return int(file.read().split()[3].partition(b"/")[0]) - 1 > self._cpu_count

    def lower_priorities(self, threads: list[ThreadState]) -> None:
        """`threads` are all those of the command."""
        runnable_threads = [thread for thread in threads if thread.is_runnable]
        nice = min(self._base_nice + self._compute_nice(len(runnable_threads)), _MAX_NICE)
        for thread in threads:
            if thread.nice < nice:
                with suppress(ProcessLookupError, PermissionError):
                    os.setpriority(os.PRIO_PROCESS, thread.thread_id, nice)
        # With autogroups, each session has a weight of its own, whatever its threads' values are.
        thread_ids = {thread.session_id: thread.thread_id for thread in runnable_threads}
        nice = self._compute_nice(len(thread_ids))
        self._nice_by_session_id = {
            thread.session_id: self._nice_by_session_id.get(thread.session_id, 0)
            for thread in threads
        }
        for session_id, thread_id in thread_ids.items():
            if self._nice_by_session_id[session_id] < nice:
                try:
                    self._write_autogroup(thread_id, nice)
                except BlockingIOError:
                    return  # The kernel accepts ten such writes per second.
                except OSError:
                    pass  # The thread has exited, or the kernel has no autogroups.
                self._nice_by_session_id[session_id] = nice

    def _compute_nice(self, runnable_count: int) -> int:
        """Return the value at which `runnable_count` entities weigh as much as one per CPU."""
        ratio = max(runnable_count / self._cpu_count, 1)
        return min(round(math.log(ratio, _WEIGHT_RATIO)), _MAX_NICE)

    def _write_autogroup(self, thread_id: int, nice: int) -> None:
        descriptor = os.open(f"{thread_id}/autogroup", os.O_WRONLY, dir_fd=self._writable_proc)
        try:
            os.write(descriptor, b"%d" % nice)
        finally:
            os.close(descriptor)

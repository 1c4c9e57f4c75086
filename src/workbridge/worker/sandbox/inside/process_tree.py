"""How a supervisor finds, signals and measures the processes of its command."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress

from . import linux
from .priority import CommandPriority, ThreadState
from .shared_memory import SandboxSharedMemory, SharedMemory
from .wire import ExitReason, SandboxSetup

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Indexes in /proc/PID/stat, counted from the field after the name.
_STAT_STATE, _STAT_PARENT_PID, _STAT_SESSION_ID = 0, 1, 3
_STAT_NICE, _STAT_THREAD_COUNT, _STAT_RESIDENT_PAGES = 16, 17, 21


class ProcessTree:
    """The shell's process group, which is all that can be found without /proc, as on macOS."""

    def __init__(self, setup: SandboxSetup) -> None:
        self._setup = setup
        self.shared_memory = SharedMemory()

    def send_signal(self, shell_pid: int, signal_number: int) -> bool:
        """Signal every process. Returns whether there was any."""
        try:
            os.killpg(shell_pid, signal_number)
        except ProcessLookupError, PermissionError:
            return False
        return True

    def find_exceeded_limit(self) -> int | None:
        """Return the `ExitReason` for a limit that the command exceeds, if any."""
        return None

    def kill_remaining(self, shell_pid: int) -> bool:
        """Kill and reap every process. Returns whether any was still running."""
        had_processes = False
        while self.send_signal(shell_pid, signal.SIGKILL):
            had_processes = True
            try:
                os.wait()
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            except ChildProcessError:
                break
        return had_processes


class SubreaperProcessTree(ProcessTree):
    """All descendants, on Linux. Orphans are reparented to the supervisor, so none is missed."""

    def __init__(self, setup: SandboxSetup) -> None:
        super().__init__(setup)
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)

    def send_signal(self, shell_pid: int, signal_number: int) -> bool:
        has_processes = False
        for pid in _read_descendant_stats():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal_number)
                has_processes = True
        return has_processes

    def kill_remaining(self, shell_pid: int) -> bool:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return False
        return super().kill_remaining(shell_pid)

    def find_exceeded_limit(self) -> int | None:
        stats = self._sample_processes()
        thread_count = sum(int(fields[_STAT_THREAD_COUNT]) for fields in stats.values())
        if thread_count > self._setup["max_processes"]:
            return ExitReason.PROCESS_LIMIT
        # Resident sizes count a shared page once per process, but the exact sum is slow to read.
        max_memory = self._setup["max_memory"]
        resident_pages = sum(int(fields[_STAT_RESIDENT_PAGES]) for fields in stats.values())
        available_bytes = max_memory - resident_pages * _PAGE_BYTES
        if self.shared_memory.get_upper_bound() <= available_bytes:
            return None
        if (held_bytes := self.shared_memory.measure_bytes(stats)) <= available_bytes:
            return None
        private_bytes = mapped_bytes = 0
        for process_private_bytes, process_mapped_bytes in map(_read_anonymous_memory, stats):
            private_bytes += process_private_bytes
            mapped_bytes += process_mapped_bytes
        # The shared memory that is mapped may be the same as that which is held.
        is_exceeded = private_bytes + max(mapped_bytes, held_bytes) > max_memory
        return ExitReason.MEMORY_LIMIT if is_exceeded else None

    def _sample_processes(self) -> dict[int, list[bytes]]:
        return _read_descendant_stats()


class NamespaceProcessTree(SubreaperProcessTree):
    """A PID namespace whose PID 1 is the supervisor. One `kill` reaches all, even during forks."""

    def __init__(self, setup: SandboxSetup, priority: CommandPriority) -> None:
        super().__init__(setup)
        self.shared_memory = SandboxSharedMemory()
        self._priority = priority

    def send_signal(self, shell_pid: int, signal_number: int) -> bool:
        assert os.getpid() == 1, "outside a PID namespace, this signals all of the user's processes"
        try:
            os.kill(-1, signal_number)
        except ProcessLookupError:
            return False
        return True

    def _sample_processes(self) -> dict[int, list[bytes]]:
        stats = super()._sample_processes()
        if self._priority.is_machine_overloaded():
            self._priority.lower_priorities(list(_read_thread_states(stats)))
        return stats


def create_unconfined_process_tree(setup: SandboxSetup) -> ProcessTree:
    return SubreaperProcessTree(setup) if sys.platform == "linux" else ProcessTree(setup)


def _read_descendant_stats() -> dict[int, list[bytes]]:
    """Map the pid of each descendant to the fields of /proc/PID/stat that follow the name."""
    stats_by_parent: dict[int, dict[int, list[bytes]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := _read_stat_fields(f"/proc/{name}"):
            stats_by_parent.setdefault(int(fields[_STAT_PARENT_PID]), {})[int(name)] = fields
    descendants: dict[int, list[bytes]] = {}
    parent_pids = [os.getpid()]
    while parent_pids:
        children = stats_by_parent.pop(parent_pids.pop(), {})
        descendants |= children
        parent_pids += children
    return descendants


def _read_thread_states(stats: dict[int, list[bytes]]) -> Iterator[ThreadState]:
    """`stats` is the result of `_read_descendant_stats`."""
    for pid, process_fields in stats.items():
        fields_by_thread_id = {pid: process_fields}
        if int(process_fields[_STAT_THREAD_COUNT]) > 1:
            with suppress(OSError):
                for name in os.listdir(f"/proc/{pid}/task"):
                    fields_by_thread_id[int(name)] = _read_stat_fields(f"/proc/{pid}/task/{name}")
        for thread_id, fields in fields_by_thread_id.items():
            if fields:
                session_id, nice = int(fields[_STAT_SESSION_ID]), int(fields[_STAT_NICE])
                yield ThreadState(thread_id, session_id, nice, fields[_STAT_STATE] == b"R")


def _read_stat_fields(directory: str) -> list[bytes]:
    return _read_proc_file(f"{directory}/stat").rpartition(b")")[2].split()


def _read_anonymous_memory(pid: int) -> tuple[int, int]:
    """Return the process's proportional share of private and of shared memory, in bytes.

    Neither includes memory that a file on disk backs.
    """
    lines = _read_proc_file(f"/proc/{pid}/smaps_rollup").splitlines()

    def sum_fields(*names: bytes) -> int:
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(names))

    return sum_fields(b"Pss_Anon:", b"SwapPss:"), sum_fields(b"Pss_Shmem:")


def _read_proc_file(path: str) -> bytes:
    """Return no bytes if the process has exited."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""

"""Kernel-enforced limits on commands, if a cgroup has been delegated to the worker.

A supervisor measures its command several times a second, which works everywhere and lets it report
which limit was exceeded. A cgroup's limits are slightly higher, and stop what grows between two
measurements. Of cgroup v1 only `pids` is used: its memory controller cannot kill a whole group.
"""

import itertools
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from workbridge.worker.sandbox.settings import SandboxSettings

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_NAME_PREFIX = "workbridge-"
_LIMIT_FACTOR = 1.1
_sequence_numbers = itertools.count()


@dataclass(frozen=True)
class DelegatedCgroup:
    """A cgroup in which the worker may create children that use `controllers`."""

    directory: Path
    controllers: tuple[str, ...]


class Cgroup:
    """The cgroup of one supervisor and its commands."""

    def __init__(self, parent: DelegatedCgroup, settings: SandboxSettings) -> None:
        name = f"{_NAME_PREFIX}{os.getpid()}-{next(_sequence_numbers)}"
        self._directory = parent.directory / name
        limits = {
            "pids.max": int(settings.max_processes * _LIMIT_FACTOR) + 8,
            "memory.max": int(settings.max_memory * _LIMIT_FACTOR) + (16 << 20),
            "memory.swap.max": 0,
            "memory.oom.group": 1,
        }
        self._directory.mkdir(exist_ok=True)
        try:
            for file_name, limit in limits.items():
                if (self._directory / file_name).exists():
                    (self._directory / file_name).write_text(str(limit))
        except OSError:
            self.try_remove()
            raise

    def open_procs_file(self) -> int:
        """Return a descriptor of `cgroup.procs`. A process joins the cgroup by writing 0 to it."""
        return os.open(self._directory / "cgroup.procs", os.O_WRONLY)

    def has_oom_event(self) -> bool:
        with suppress(OSError):
            return "oom 0" not in (self._directory / "memory.events").read_text().splitlines()
        return False

    def try_remove(self) -> bool:
        """Remove the cgroup. Returns False if it still contains a process."""
        with suppress(OSError):
            self._directory.rmdir()
        return not self._directory.exists()


@cache
def get_delegated_cgroup() -> DelegatedCgroup | None:
    """Call this before starting any process: with cgroup v2, the worker must be the only member."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)  # `controller` is empty for cgroup v2
            directory = _CGROUP_ROOT / controller / path.lstrip("/")
            if controller not in ("", "pids") or not os.access(directory / "cgroup.procs", os.W_OK):
                continue
            if controller:
                cgroup: DelegatedCgroup | None = DelegatedCgroup(directory, (controller,))
            else:
                cgroup = _enable_v2_controllers(directory)
            if cgroup:
                _remove_stale_cgroups(directory)
                return cgroup
    return None


def _enable_v2_controllers(directory: Path) -> DelegatedCgroup | None:
    """Move the worker to a child: a cgroup that enables controllers may contain no process."""
    available = (directory / "cgroup.controllers").read_text().split()
    controllers = tuple(name for name in ("memory", "pids") if name in available)
    is_only_member = (directory / "cgroup.procs").read_text().split() == [str(os.getpid())]
    # Root can write to any cgroup, so only systemd's attribute shows that one is delegated to it.
    attributes = {"user.delegate", "trusted.delegate"}
    is_delegated = os.geteuid() != 0 or not attributes.isdisjoint(os.listxattr(directory))
    if not (controllers and is_only_member and is_delegated):
        return None
    (directory / "worker").mkdir(exist_ok=True)
    (directory / "worker/cgroup.procs").write_text("0")
    (directory / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in controllers))
    return DelegatedCgroup(directory, controllers)


def _remove_stale_cgroups(directory: Path) -> None:
    """Remove the empty cgroups of worker processes that no longer exist."""
    for cgroup in directory.glob(f"{_NAME_PREFIX}*-*"):
        if not Path("/proc", cgroup.name.split("-")[1]).exists():
            with suppress(OSError):
                cgroup.rmdir()

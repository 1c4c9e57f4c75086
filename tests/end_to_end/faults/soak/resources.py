"""Samples the daemons' resources, and asserts that none of them grows."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

MIN_SAMPLE_COUNT = 6
# The growth that is not a leak, from the first third of the samples to the last.
TOLERANCES = {
    "memory, KiB": 12 * 1024,
    "state directory, KiB": 8 * 1024,
    # SQLite's log fills up to about 16 MiB between checkpoints, so it is measured apart.
    "write-ahead log, KiB": 20 * 1024,
    "descriptors": 12,
    "processes": 4,
    "mounts": 30,
    "overdue operations": 0,
}


def measure_process_tree(pid):
    """Return the resources of the process `pid` and its descendants, by `TOLERANCES` key."""
    root = psutil.Process(pid)
    memory_bytes = descriptor_count = process_count = 0
    mount_counts = {}
    for process in root, *root.children(recursive=True):
        process_count += 1
        with suppress(psutil.Error, OSError):  # It has exited, or is a zombie.
            descriptor_count += process.num_fds()
            memory = process.memory_info()
            memory_bytes += memory.rss - memory.shared
            directory = Path(f"/proc/{process.pid}")
            mounts = (directory / "mountinfo").read_text().splitlines()
            mount_counts[(directory / "ns/mnt").readlink()] = len(mounts)
    return {
        "memory, KiB": memory_bytes // 1024,
        "descriptors": descriptor_count,
        "processes": process_count,
        "mounts": sum(mount_counts.values()),
    }


class ResourceLevels:
    def __init__(self):
        self.samples = defaultdict(list)
        """The values of each pair of an owner and a `TOLERANCES` key, in order."""

    def add_sample(self, owner, values):
        for resource, value in values.items():
            self.samples[owner, resource].append(value)

    def sample_daemon(self, name, daemon):
        log_bytes = sum(path.stat().st_blocks * 512 for path in daemon.disk.path.rglob("*.db-wal"))
        disk_usage = {
            "state directory, KiB": (daemon.disk.used_bytes - log_bytes) // 1024,
            "write-ahead log, KiB": log_bytes // 1024,
        }
        self.add_sample(name, measure_process_tree(daemon.pid) | disk_usage)

    def compute_levels(self):
        """Return the medians of the first and the last third of each series."""
        levels = {}
        for key, values in self.samples.items():
            assert len(values) >= MIN_SAMPLE_COUNT, f"only {len(values)} samples of {key}"
            count = len(values) // 3
            levels[key] = median(values[:count]), median(values[-count:])
        return levels

    def check_level(self):
        leaks = [
            f"{owner}: {resource}: {self.samples[owner, resource]}"
            for (owner, resource), (first, last) in self.compute_levels().items()
            if last - first > TOLERANCES[resource]
        ]
        assert not leaks, "these grew:\n" + "\n".join(leaks)

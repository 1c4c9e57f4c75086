"""The zygote restores a protective mount even if the kernel has dropped the inotify event."""

import os
from pathlib import Path

import psutil

from tests.harness.waiting import wait_until


def test_a_replaced_file_is_covered_after_the_event_queue_overflows(own_machine):
    path = own_machine.root / "protected"
    path.touch()
    worker = own_machine.start_worker()
    worker.workdir["read_only"] = [path]
    worker.get_output("true")
    (zygote,) = (
        process
        for process in worker.process.children(recursive=True)
        if "anon_inode:inotify" in map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())
    )
    queue_size = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    first, second = (own_machine.root / name for name in "ab")
    first.touch()
    zygote.suspend()
    try:
        wait_until(lambda: zygote.status() == psutil.STATUS_STOPPED)
        for _ in range(queue_size // 2 + 1):
            first.rename(second).rename(first)
        first.rename(path)
    finally:
        zygote.resume()
    wait_until(lambda: f" {path} " in Path(f"/proc/{zygote.pid}/mounts").read_text())
    assert worker.filter_successful("echo > protected") == []

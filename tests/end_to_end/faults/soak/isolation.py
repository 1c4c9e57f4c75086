"""Runs each daemon with a disk, a wall clock and a log reader of its own, which can fail."""

import errno
import os
import threading
from contextlib import contextmanager, suppress

from tests.harness.daemons import ProcessHarness
from tests.harness.tmpfs import Tmpfs
from tests.harness.waiting import wait_until
from tests.harness.wall_clock import WallClock

# History needs 64 MiB of free space. Memory is used only while the disk is filled.
DISK_BYTES = 192 * 2**20
# libfaketime 0.9.10 makes the system call of `time.sleep` fail. Child processes do without it.
# SIGUSR2 returns freed memory to the kernel, which works fully only with one malloc arena.
SITE_CUSTOMIZATION = """
import ctypes, os, select, signal, time
signal.signal(signal.SIGUSR2, lambda *_: ctypes.CDLL(None).malloc_trim(0))
time.sleep = lambda seconds: select.select((), (), (), seconds) and None
del os.environ["LD_PRELOAD"], os.environ["PYTHONPATH"]
"""


class PrivateDisk(Tmpfs):
    """A tmpfs of `DISK_BYTES` over `directory`, which can be filled while a daemon writes to it."""

    def __init__(self, directory):
        super().__init__(directory, f"size={DISK_BYTES}")
        self.transition_count = 0
        """How often the disk has been filled or freed. It is odd while the disk is full."""

    @property
    def used_bytes(self):
        """This includes deleted files that are still open."""
        return DISK_BYTES - self.free_bytes

    @contextmanager
    def fill(self):
        """Leave no free space at the start of the context."""
        self.transition_count += 1
        with (self.path / "filler").open("wb") as file:
            os.unlink(file.name)
            # In steps, because a call that fails frees all that it has allocated.
            while size := min(self.free_bytes, 2**20):
                try:
                    os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), size)
                except OSError as error:  # The daemon has used some of the space meanwhile.
                    assert error.errno == errno.ENOSPC, error
            yield
        self.transition_count += 1


class LogReader:
    """Copies from a FIFO to `log_file`. `prefix` runs a program with its output on that FIFO."""

    def __init__(self, log_file):
        self._fifo_path = log_file.with_suffix(".fifo")
        os.mkfifo(self._fifo_path)
        self.prefix = ("sh", "-c", 'exec "$@" >"$0" 2>&1', self._fifo_path)
        self._read_descriptor = os.open(self._fifo_path, os.O_RDONLY | os.O_NONBLOCK)
        # This also keeps the reader from seeing the end of file between two processes.
        self._write_descriptor = os.open(self._fifo_path, os.O_WRONLY | os.O_NONBLOCK)
        os.set_blocking(self._read_descriptor, True)
        self._is_reading = threading.Event()
        self._is_reading.set()
        self._is_paused = False
        self._thread = threading.Thread(target=self._copy_log, args=(log_file,), daemon=True)
        self._thread.start()

    def _copy_log(self, log_file):
        with open(self._read_descriptor, "rb", 0) as fifo, log_file.open("ab", 0) as log:
            while data := fifo.read(2**16):
                log.write(data.replace(b"\0", b""))
                self._is_paused = not self._is_reading.is_set()
                if self._is_paused:
                    self._is_reading.wait()
                    self._is_paused = False

    @contextmanager
    def stall(self):
        """Stop reading, and fill the FIFO with NUL bytes so that the next write would block."""
        self._is_reading.clear()
        try:
            self._fill_fifo()
            wait_until(lambda: self._is_paused, "the log reader to pause")
            self._fill_fifo()
            yield
        finally:
            self._is_reading.set()

    def _fill_fifo(self):
        for size in 4096, 1:
            with suppress(BlockingIOError):
                while True:
                    os.write(self._write_descriptor, bytes(size))

    def close(self):
        os.close(self._write_descriptor)
        self._thread.join(timeout=5)  # A daemon's orphan could keep the FIFO open.


class IsolatingHarness(ProcessHarness):
    """Each of its daemons has the attributes `disk`, `clock` and `log_reader`."""

    def create_daemon(self, daemon_class, arguments, state, env=None, **options):
        daemon = super().create_daemon(daemon_class, arguments, state, env, **options)
        daemon.disk = self.register_cleanup(PrivateDisk(state))
        daemon.log_reader = self.register_cleanup(LogReader(daemon.log_file))
        daemon.clock = WallClock(self.make_unique_path("clock"))
        (site_directory := self.make_unique_path("site")).mkdir()
        (site_directory / "sitecustomize.py").write_text(SITE_CUSTOMIZATION)
        variables = daemon.clock.env | {"PYTHONPATH": site_directory, "MALLOC_ARENA_MAX": 1}
        clock_prefix = ["env", *(f"{name}={value}" for name, value in variables.items())]
        daemon.argv[:0] = map(str, [*daemon.log_reader.prefix, *daemon.disk.prefix, *clock_prefix])
        return daemon

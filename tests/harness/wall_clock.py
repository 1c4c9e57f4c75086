"""A wall clock that a test can set for the processes that it starts, with libfaketime."""

from pathlib import Path

HOUR = 3600


class WallClock:
    """Processes started with `env` see the real wall time plus the offset given to `set_offset`."""

    def __init__(self, path, offset_seconds=0):
        libraries = sorted(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
        assert libraries, "libfaketime is missing: apt-get install libfaketime"
        self._path = path
        self.set_offset(offset_seconds)
        self.env = {
            "LD_PRELOAD": libraries[0],
            "FAKETIME_TIMESTAMP_FILE": path,
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            # Otherwise threads spin while they wait for the GIL.
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "NO_FAKE_STAT": "1",
        }

    def set_offset(self, offset_seconds):
        temporary_path = self._path.with_suffix(".new")
        temporary_path.write_text(f"{offset_seconds:+d}\n")
        temporary_path.replace(self._path)

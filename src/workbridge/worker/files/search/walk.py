"""Runs ripgrep's walk of a tree, and restarts it with other options if it cannot finish.

ripgrep opens an ignore file whatever its type, so a FIFO blocks it and a link to a device exhausts
its memory. It then gets the tree's rules in one file, and opens no ignore file itself.

With `-l` it resolves each path that it prints, in time quadratic in the path's depth. In a deep
tree it therefore prints JSON, which has no such cost but includes a matching line.

Reading every large binary file could take the whole time limit, and ripgrep can limit only the size
of all files. If it reads too much, it therefore runs twice: for text files, and for small files.
"""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import msgspec

from workbridge.protocol.fields import MIB
from workbridge.worker.files.search.ignores import TreeRules
from workbridge.worker.files.search.ripgrep import RipgrepError, run_ripgrep
from workbridge.worker.files.time_budget import TimeBudget
from workbridge.worker.workdir import Workdir

_MAX_PLAIN_DEPTH = 64
_STALL_SECONDS = 0.1
_DIRECTORIES_PER_POLL = 512
_MAX_BINARY_WALK_BYTES = 256 * MIB
_BEGIN_RECORD = b'{"type":"begin","data":{"path":{"text":'


class _RestartError(Exception):
    """An option of the walk has changed."""


class _ReadLimitError(Exception):
    """ripgrep has read more than `_MAX_BINARY_WALK_BYTES`, or an unknown amount."""


class TreeWalk:
    """The walk of the directory `real_path` of `workdir`."""

    def __init__(
        self,
        workdir: Workdir,
        real_path: str,
        inherited_rules: bytes,
        budget: TimeBudget,
        *,
        includes_hidden: bool,
    ) -> None:
        self._root_path = workdir.root
        self._rules = inherited_rules
        self._budget = budget
        self._tree_rules = TreeRules(workdir, real_path, includes_hidden=includes_hidden)
        self._remaining_directories = self._tree_rules.scan_directories()
        self._has_tree_rules = self._is_deep = self._has_read_limit = False
        self._io_counters = b""
        self._progress_time = 0.0

    def iterate_batches(
        self, arguments: Sequence[str | bytes], pattern_arguments: Sequence[str | bytes]
    ) -> Iterator[list[bytes]]:
        """Yield the paths that match `pattern_arguments`, or all paths. A path may be repeated."""
        while True:
            with suppress(_RestartError):
                try:
                    yield from self._run_once(arguments, pattern_arguments)
                except RipgrepError:
                    self._scan_for_special_file(sys.maxsize)
                    raise
                return

    def iterate_binary_batches(
        self, arguments: Sequence[str | bytes], pattern_arguments: Sequence[str | bytes]
    ) -> Iterator[list[bytes]]:
        """As `iterate_batches`, with binary files. In a large tree, only those of up to 1 MiB."""
        self._has_read_limit = True
        try:
            yield from self.iterate_batches(["--binary", *arguments], pattern_arguments)
        except _ReadLimitError:
            self._has_read_limit = False
            for options in [], ["--binary", "--max-filesize=1M"]:
                yield from self.iterate_batches([*options, *arguments], pattern_arguments)

    def _run_once(
        self, arguments: Sequence[str | bytes], pattern_arguments: Sequence[str | bytes]
    ) -> Iterator[list[bytes]]:
        is_json = self._is_deep and bool(pattern_arguments)
        mode = ["--json", "-m1"] if is_json else ["-l" if pattern_arguments else "--files"]
        mode += ["--no-ignore"] * self._has_tree_rules
        batches = run_ripgrep(
            self._root_path,
            [*mode, *pattern_arguments, *arguments],
            self._rules,
            self._budget,
            separator=b"\n" if is_json else b"\0",
            on_idle=self._check_for_stall,
        )
        with closing(batches):
            for records in batches:
                if is_json:
                    yield _parse_json_paths(records)
                elif pattern_arguments and records and records[-1].count(b"/") > _MAX_PLAIN_DEPTH:
                    self._is_deep = True
                    raise _RestartError
                else:
                    yield records

    def _check_for_stall(self, pid: int) -> None:
        """Look for the cause, a few directories at a time, while process `pid` reads nothing."""
        io_counters = b"%d" % pid
        with suppress(OSError):  # Without /proc, any pause in its output counts as a stall.
            io_counters += Path(f"/proc/{pid}/io").read_bytes()
        read_count = re.search(rb"rchar: (\d+)", io_counters)
        if self._has_read_limit and (not read_count or int(read_count[1]) > _MAX_BINARY_WALK_BYTES):
            raise _ReadLimitError
        if io_counters != self._io_counters:
            self._io_counters, self._progress_time = io_counters, time.monotonic()
        elif time.monotonic() - self._progress_time > _STALL_SECONDS:
            self._scan_for_special_file(_DIRECTORIES_PER_POLL)

    def _scan_for_special_file(self, max_directories: int) -> None:
        """Continue the scan. If it finds a special ignore file, finish it and restart the walk."""
        for _ in islice(self._remaining_directories, max_directories):
            self._budget.check_deadline()
            if self._tree_rules.has_special_file:
                for _ in self._remaining_directories:
                    self._budget.check_deadline()
                self._rules += b"\n" + self._tree_rules.encode()
                self._has_tree_rules = True
                raise _RestartError


def _parse_json_paths(records: list[bytes]) -> list[bytes]:
    """A path that is not UTF-8 has no `text`, and no result may have one."""
    return [
        msgspec.json.decode(record)["data"]["path"]["text"].encode()
        for record in records
        if record.startswith(_BEGIN_RECORD)
    ]

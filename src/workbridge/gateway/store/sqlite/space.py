"""Keeps a SQLite database writable when another program fills its disk.

The WAL's blocks are allocated in advance, and a reserve file holds space for the database file.
`max_page_count` limits how far the database can outgrow its file, so the reserve always suffices
for a checkpoint, after which the WAL is reused and rows can be deleted.
"""

import os
import sqlite3
from pathlib import Path

from workbridge import disk
from workbridge.limits import disk_reserve
from workbridge.protocol.fields import KIB, MIB

# With more free space than this, no write needs a check.
TIGHT_BYTES = 1024 * MIB
# What a statement writes besides its arguments: index pages and the free list.
STATEMENT_OVERHEAD_BYTES = 128 * KIB
MAX_WAL_BYTES = 64 * MIB
# VACUUM blocks the event loop for as long as it takes to copy the data.
_MAX_VACUUM_BYTES = 32 * MIB


class DatabaseSpace:
    """The disk space of the database in `path`. Call `close` after closing its connections."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self.is_tight = False
        self._connection = connection
        self._reserve = disk_reserve.ReserveFile(Path(f"{path}.reserve"))
        self._descriptor = os.open(path, os.O_RDWR)
        self._wal_descriptor = os.open(f"{path}-wal", os.O_RDWR)
        self._capacity = disk_reserve.get_reserve_capacity(self._descriptor)
        self._page_size = self._read_pragma("page_size")

    def refill(self) -> None:
        disk_reserve.refill_allocation(self._wal_descriptor, keep_size=True)
        self._reserve.refill()
        self.update_limits()

    def update_limits(self, byte_count: int = 0) -> None:
        """Set `is_tight` and SQLite's limits. These admit a write of `byte_count` if it fits."""
        free_bytes = self._get_free_bytes()
        self.is_tight = free_bytes < TIGHT_BYTES
        reserve_bytes = self._reserve.get_size()
        min_growth_bytes = min(STATEMENT_OVERHEAD_BYTES, free_bytes + reserve_bytes)
        growth_bytes = max(reserve_bytes // 2, min_growth_bytes)
        if not self.is_tight:
            growth_bytes += free_bytes // 16
        if 2 * byte_count < free_bytes + reserve_bytes:
            growth_bytes = max(growth_bytes, byte_count + byte_count // 8)
        page_count = (os.fstat(self._descriptor).st_size + growth_bytes) // self._page_size
        self._read_pragma(f"max_page_count = {min(page_count, 2**31)}")
        self._read_pragma(
            f"journal_size_limit = {self._capacity if self.is_tight else MAX_WAL_BYTES}"
        )

    def has_space(self, byte_count: int, reserve_fraction: float) -> bool:
        """Whether `byte_count` more bytes fit, using at most `reserve_fraction` of the reserve."""
        unused_bytes = os.fstat(self._descriptor).st_size - self._get_used_bytes()
        spare_bytes = self._get_free_bytes() + self._reserve.get_size() + unused_bytes
        margin_bytes = 0 if reserve_fraction else disk.MIN_FREE_BYTES
        return spare_bytes - byte_count >= self._capacity * (1 - reserve_fraction) + margin_bytes

    def allocate_for_checkpoint(self) -> None:
        self._allocate(self._descriptor, self._read_pragma("page_count") * self._page_size)

    def allocate_for_statement(self, byte_count: int) -> None:
        if byte_count <= self._capacity:
            self._allocate(self._wal_descriptor, byte_count)
        self.update_limits(byte_count)

    def should_vacuum(self) -> bool:
        """Whether most of the file is free pages, and the WAL can hold the rest."""
        used_bytes, wal_bytes = (
            self._get_used_bytes(),
            os.fstat(self._wal_descriptor).st_blocks * 512,
        )
        free_page_bytes = self._read_pragma("freelist_count") * self._page_size
        max_bytes = min(_MAX_VACUUM_BYTES, (self._get_free_bytes() + wal_bytes) // 2)
        return used_bytes < max_bytes and free_page_bytes > max(used_bytes, self._capacity)

    def is_wal_oversized(self) -> bool:
        return os.fstat(self._wal_descriptor).st_size > 2 * self._capacity

    def close(self) -> None:
        # Closing any descriptor of a file releases all of the process's POSIX locks on it.
        os.close(self._descriptor)
        os.close(self._wal_descriptor)

    def _allocate(self, descriptor: int, size: int) -> None:
        """Allocate `size` bytes, moving space from the reserve at once if the disk has none."""
        # A surplus is lost to other writers, so it is released only if the filesystem needs it.
        for metadata_bytes in 0, 4 * self._page_size:
            if disk_reserve.try_allocate(descriptor, size):
                return
            missing_bytes = size - os.fstat(descriptor).st_blocks * 512 - self._get_free_bytes()
            self._reserve.release(max(0, missing_bytes) + metadata_bytes)
        disk_reserve.try_allocate(descriptor, size)

    def _get_free_bytes(self) -> int:
        free_bytes = disk.get_free_bytes(self._descriptor)
        return 2**62 if free_bytes is None else free_bytes

    def _get_used_bytes(self) -> int:
        page_count = self._read_pragma("page_count") - self._read_pragma("freelist_count")
        return page_count * self._page_size

    def _read_pragma(self, pragma: str) -> int:
        return int(self._connection.execute(f"PRAGMA {pragma}").fetchall()[0][0])

"""The `audit` table. Entries are never updated, and their ids sort by time."""

import asyncio
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple

import msgspec

from workbridge.gateway.store.database import Database
from workbridge.protocol.api.accounts import AuditDetails, AuditEntry, AuditPage

# A power of two. Batch sizes are powers of two, so that few statements are prepared.
MAX_BATCH_SIZE = 32
MAX_PAGE_BYTES = 1024 * 1024
# SQLite runs on the event loop, so no statement of a sweep may visit more rows than this.
SWEEP_ROW_COUNT = 500
# An estimate of what a row's other columns and its index entries occupy.
ROW_OVERHEAD_BYTES = 350
_ID_UPPER_BOUND = "g"

_entry_decoder = msgspec.json.Decoder(AuditEntry)
_details_decoder = msgspec.json.Decoder(AuditDetails)


class AuditRow(NamedTuple):
    id: str
    principal: str
    user_name: str
    worker_id: str
    size: int
    entry: bytes
    details: bytes | None


def get_id_prefix(timestamp: float) -> str:
    """Return a string that sorts before the id of every entry since `timestamp`."""
    # Rounded as `datetime` rounds, so that an entry's own `time` is an exact bound.
    return f"{round(min(max(timestamp, 0), 2**32) * 1e6):013x}"


def build_row(entry_id: str, entry: AuditEntry, details: bytes | None = None) -> AuditRow:
    encoded = msgspec.json.encode(entry)
    size = ROW_OVERHEAD_BYTES + len(encoded) + len(details or b"")
    return AuditRow(entry_id, entry.principal, entry.user, entry.worker_id, size, encoded, details)


def build_event_row(event: str, **fields: Any) -> AuditRow:
    """Return the row of an administrative event that occurs now. `fields` are of `AuditEntry`."""
    entry = AuditEntry(time=datetime.now(UTC), event=event, **fields)
    return build_row(get_id_prefix(entry.time.timestamp()) + os.urandom(8).hex(), entry)


@cache
def _build_insert_sql(row_count: int) -> str:
    width = len(AuditRow._fields)
    rows = (
        f"({', '.join(f'${index * width + column + 1}' for column in range(width))})"
        for index in range(row_count)
    )
    return f"INSERT INTO audit VALUES {', '.join(rows)} ON CONFLICT DO NOTHING"


class AuditStore:
    def __init__(self, database: Database) -> None:
        self.bytes_written = 0
        self._fetch = database.fetch

    async def append_rows(self, rows: Sequence[AuditRow]) -> None:
        """Insert `rows`. A row whose id exists is skipped, so a retry is safe."""
        start = 0
        while start < len(rows):
            row_count = min(MAX_BATCH_SIZE, 1 << (len(rows) - start).bit_length() - 1)
            batch = rows[start : start + row_count]
            await self._fetch(
                _build_insert_sql(row_count), *(value for row in batch for value in row)
            )
            self.bytes_written += sum(row.size for row in batch)
            start += row_count

    async def append_event(self, event: str, **fields: Any) -> None:
        await self.append_rows([build_event_row(event, **fields)])

    async def read_page(
        self,
        column_values: Sequence[tuple[str, str]],
        after_id: str,
        until: float | None,
        limit: int,
        with_details: bool,
    ) -> AuditPage:
        """Return up to `limit` entries after `after_id` and before the time `until`, oldest first.

        They match `column_values`, whose first elements must be trusted column names. A page ends
        early once it holds `MAX_PAGE_BYTES`.
        """
        filters = "".join(
            f" AND {column} = ${number}" for number, (column, _) in enumerate(column_values, 4)
        )
        values = [value for _, value in column_values]
        end_id = _ID_UPPER_BOUND if until is None else get_id_prefix(until)
        sizes = await self._fetch(
            f"SELECT id, size FROM audit WHERE id > $1 AND id < $2{filters} ORDER BY id LIMIT $3",
            *(after_id, end_id, limit + 1, *values),
        )
        row_count = byte_count = 0
        while row_count < min(limit, len(sizes)) and byte_count < MAX_PAGE_BYTES:
            byte_count += sizes[row_count][1]
            row_count += 1
        if not row_count:
            return AuditPage(entries=[])
        rows = await self._fetch(
            f"""SELECT id, entry, {"details" if with_details else "NULL"} FROM audit
            WHERE id > $1 AND id <= $2{filters} ORDER BY id LIMIT $3""",
            *(after_id, sizes[row_count - 1][0], row_count, *values),
        )
        page = AuditPage(entries=[])
        for _, encoded_entry, details in rows:
            entry = _entry_decoder.decode(encoded_entry)
            entry.details = _details_decoder.decode(details) if details else None
            page.entries.append(entry)
        # An insert or a deletion between the two statements may have changed the page's last row.
        last_id = rows[-1][0] if len(rows) == row_count else sizes[row_count - 1][0]
        if last_id != sizes[-1][0]:
            page.next_cursor = last_id
        return page

    async def find_size_cutoff(self, max_bytes: int) -> str | None:
        """Return the id of the oldest entry such that it and all newer ones fit in `max_bytes`.

        Returns None if all entries fit.
        """
        cutoff_id = _ID_UPPER_BOUND
        while rows := await self._fetch(
            "SELECT id, size FROM audit WHERE id < $1 ORDER BY id DESC LIMIT $2",
            cutoff_id,
            SWEEP_ROW_COUNT,
        ):
            for entry_id, size in rows:
                if (max_bytes := max_bytes - size) < 0:
                    return cutoff_id
                cutoff_id = entry_id
            await asyncio.sleep(0)
        return None

    async def delete_before(self, cutoff_id: str) -> None:
        while await self._fetch(
            """DELETE FROM audit WHERE id IN (
                SELECT id FROM audit WHERE id < $1 ORDER BY id LIMIT $2) RETURNING 1""",
            cutoff_id,
            SWEEP_ROW_COUNT,
        ):
            await asyncio.sleep(0)

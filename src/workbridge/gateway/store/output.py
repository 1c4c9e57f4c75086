"""The output of operations, stored as chunks by byte position.

Stdout and stderr share one sequence of positions. Only the head and the tail of an operation's
output are retained, so its chunks may have a gap. `total` is always the length before any omission.
"""

from collections.abc import Sequence

from workbridge.gateway.store.database import Database
from workbridge.gateway.store.large_results import LARGE_RESULT_BYTES, remove_result_output
from workbridge.gateway.store.operation_record import get_first_id_at
from workbridge.protocol.claims import Pool
from workbridge.protocol.fields import MIB
from workbridge.protocol.output import MAX_CHUNK_BYTES, OutputChunk, OutputRetention

PAGE_BYTES = MIB
PAGE_CHUNKS = 4096
DELETE_BATCH_CHUNKS = 128


class OutputStore:
    def __init__(self, database: Database, retention: OutputRetention) -> None:
        self._fetch, self._execute = database.fetch, database.execute
        self.retention = retention
        self.bytes_written = 0

    async def append_chunks(self, operation_id: str, chunks: Sequence[OutputChunk]) -> None:
        """Store `chunks`, which may repeat stored ones, and delete those in the gap."""
        for chunk in chunks:
            await self._fetch(
                """INSERT INTO output VALUES ($1, $2, $3, $4, $5)
                ON CONFLICT (operation_id, position) DO UPDATE
                SET size = excluded.size, data = excluded.data WHERE excluded.size > output.size""",
                operation_id,
                chunk.position,
                len(chunk.data),
                chunk.stream,
                chunk.data,
            )
            self.bytes_written += len(chunk.data)
        if (gap_end := chunks[-1].end - self.retention.tail) > self.retention.head:
            await self._fetch(
                """DELETE FROM output WHERE operation_id = $1
                AND position >= $2 AND position < $3 AND position + size <= $3""",
                operation_id,
                self.retention.head,
                gap_end,
            )

    async def get_end_position(self, operation_id: str) -> int:
        """Return the position after the last stored byte."""
        rows = await self._fetch(
            """SELECT position + size FROM output WHERE operation_id = $1
            ORDER BY position DESC LIMIT 1""",
            operation_id,
        )
        return int(rows[0][0]) if rows else 0

    async def read_page(self, operation_id: str, cursor: int, total: int) -> list[OutputChunk]:
        """Return the first retained chunks from `cursor` on, up to a gap or `PAGE_BYTES`."""
        page: list[OutputChunk] = []
        while not page and cursor < total:
            rows = await self._fetch(
                """SELECT position, stream, data FROM output
                WHERE operation_id = $1 AND position > $3 AND position + size > $2
                AND position < $4 + (
                    SELECT min(position) FROM output
                    WHERE operation_id = $1 AND position > $3 AND position + size > $2)
                ORDER BY position LIMIT $5""",
                operation_id,
                cursor,
                cursor - MAX_CHUNK_BYTES,
                PAGE_BYTES - MAX_CHUNK_BYTES,
                PAGE_CHUNKS,
            )
            if not rows:
                break
            chunks = [OutputChunk(*row) for row in rows]
            for part in (
                part
                for chunk in chunks
                for part in self.retention.get_retained_chunks(chunk, total)
            ):
                if page and part.position > cursor:
                    return page
                if part.end > cursor:
                    page.append(part.slice_from(cursor))
                    cursor = part.end
            cursor = chunks[-1].end
        return page

    async def get_retained_size(self, operation_id: str, total: int) -> int:
        """Return how many of `total` bytes are retained, accurate to two UTF-8 characters."""
        rows = await self._fetch(
            "SELECT coalesce(sum(size), 0) FROM output WHERE operation_id = $1", operation_id
        )
        return min(int(rows[0][0]), total, self.retention.head + self.retention.tail)

    async def get_total_retained_size(self) -> int:
        """Return the retained bytes of all finished operations."""
        rows = await self._fetch(
            "SELECT coalesce(sum(output_kept), 0) FROM operations WHERE output_kept > 0"
        )
        return int(rows[0][0])

    async def list_oldest_outputs(self, limit: int) -> list[tuple[str, int]]:
        """Return the id and retained bytes of the `limit` operations that finished first."""
        rows = await self._fetch(
            """SELECT id, output_kept FROM operations WHERE output_kept > 0
            ORDER BY finished_at LIMIT $1""",
            limit,
        )
        return [(row[0], row[1]) for row in rows]

    async def delete_orphaned_output(self, created_before: float) -> None:
        """Delete output whose operation is gone: a worker may send it as the operation expires."""
        await self._fetch(
            """DELETE FROM output WHERE operation_id < $1
            AND NOT EXISTS (SELECT 1 FROM operations WHERE id = operation_id)""",
            get_first_id_at(created_before),
        )

    async def evict_output(self, operation_id: str) -> None:
        """As `delete_output`, and also delete the output in a large result.

        A read with a large result is deleted altogether, because repeating it is harmless.
        """
        for name, pool, result in await self._fetch(
            "SELECT name, pool, result FROM operations WHERE id = $1 AND length(result) > $2",
            operation_id,
            LARGE_RESULT_BYTES,
        ):
            if pool == Pool.READ:
                sql = "DELETE FROM operations WHERE id = $1 AND audited_status = status"
                await self._fetch(sql, operation_id)
                return
            if name == "execute_command":
                await self._fetch(
                    "UPDATE operations SET result = $2 WHERE id = $1",
                    operation_id,
                    remove_result_output(result, "newer output needed its space"),
                )
        await self.delete_output(operation_id)

    async def delete_output(self, operation_id: str) -> None:
        # In batches, each of which fits in the WAL's reserved space.
        while (
            await self._execute(
                """DELETE FROM output WHERE operation_id = $1 AND position IN (
                SELECT position FROM output WHERE operation_id = $1 LIMIT $2)""",
                operation_id,
                DELETE_BATCH_CHUNKS,
            )
            == DELETE_BATCH_CHUNKS
        ):
            pass
        await self._fetch(
            "UPDATE operations SET output_kept = 0 WHERE id = $1 AND output_kept > 0", operation_id
        )

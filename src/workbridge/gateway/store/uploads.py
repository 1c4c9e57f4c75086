"""Uploads and artifacts. Their bytes are rows too, so every replica has them.

A file is reserved, written in chunks and then published. Lookups return only published files. One
that is never published, because its writer crashed, expires like any other.
"""

from typing import NamedTuple

from workbridge import clock
from workbridge.gateway.store.database import Database


class Upload(NamedTuple):
    id: str
    session_id: str
    principal: str
    name: str
    size: int
    sha256: str
    tenant: str | None = None
    """The tenant with which it is shared."""
    created_at: float = 0.0


class UploadStore:
    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self.check_free_space = database.check_free_space

    async def append_chunk(self, upload_id: str, position: int, data: bytes) -> None:
        await self._fetch(
            "INSERT INTO upload_pieces VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
            upload_id,
            position,
            data,
        )

    async def read_chunk(self, upload_id: str, position: int) -> bytes | None:
        rows = await self._fetch(
            "SELECT data FROM upload_pieces WHERE upload_id = $1 AND position = $2",
            upload_id,
            position,
        )
        return rows[0][0] if rows else None

    async def reserve_upload(
        self, upload_id: str, session_id: str, principal: str, size: int
    ) -> None:
        """Create an unpublished file, or raise its size to `size`. Call it before each chunk."""
        await self._fetch(
            """INSERT INTO uploads (id, session_id, principal, size, created_at)
            VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (id) DO UPDATE SET size = excluded.size
            WHERE excluded.size > uploads.size""",
            upload_id,
            session_id,
            principal,
            size,
            clock.get_time(),
        )

    async def publish_upload(self, upload: Upload) -> bool:
        """Make `upload` visible. Returns False unless exactly `upload.size` was reserved."""
        rows = await self._fetch(
            """UPDATE uploads SET name = $3, sha256 = $4, tenant = $5
            WHERE id = $1 AND size = $2 RETURNING id""",
            upload.id,
            upload.size,
            upload.name,
            upload.sha256,
            upload.tenant,
        )
        return bool(rows)

    async def find_uploads(
        self, session_id: str, since: float, upload_id: str | None
    ) -> list[Upload]:
        """Return the session's published files created after `since`, or only `upload_id`."""
        id_arguments = (upload_id,) if upload_id else ()
        rows = await self._fetch(
            f"""SELECT {", ".join(Upload._fields)} FROM uploads
            WHERE session_id = $1 AND created_at > $2 AND sha256 IS NOT NULL
            {"AND id = $3" if id_arguments else ""} ORDER BY created_at""",
            session_id,
            since,
            *id_arguments,
        )
        return [Upload(*row) for row in rows]

    async def get_stored_bytes(self, principal: str, since: float) -> int:
        """Return the total size of the files that `principal` reserved after `since`."""
        rows = await self._fetch(
            "SELECT coalesce(sum(size), 0) FROM uploads WHERE principal = $1 AND created_at > $2",
            principal,
            since,
        )
        return int(rows[0][0])

    async def list_ids_created_before(self, timestamp: float, limit: int) -> list[str]:
        """Return the ids of at most `limit` files that were created before `timestamp`."""
        rows = await self._fetch(
            "SELECT id FROM uploads WHERE created_at < $1 LIMIT $2", timestamp, limit
        )
        return [row[0] for row in rows]

    async def delete_upload(self, upload_id: str) -> None:
        # Expire it first: after an interrupted delete it is invisible, and the sweep removes it.
        await self._fetch("UPDATE uploads SET created_at = 0 WHERE id = $1", upload_id)
        await self._fetch("DELETE FROM upload_pieces WHERE upload_id = $1", upload_id)
        await self._fetch("DELETE FROM uploads WHERE id = $1", upload_id)

"""Deletes old history, and the contents that nothing refers to any more.

The log is cut at one sequence number for all checkouts, so every entry that is kept also has all
the changes that followed it, which `since` and the restoration of git objects need.
"""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from workbridge import clock
from workbridge.worker.history.models import EngineSettings
from workbridge.worker.history.store.contents import ContentStore

_CHANGE_ROW_BYTES = 150
_TOMBSTONE_SECONDS = 30 * 86400
_GRACE_SECONDS = 3600
# Deleting reads every manifest, so it is done in steps of this fraction of a limit.
_HYSTERESIS = 0.02
_MANIFEST_DIGESTS = "SELECT digest FROM manifest"


def find_expired_sequence(store: ContentStore, settings: EngineSettings) -> int | None:
    """Return the highest sequence number that the limits on age and size expire, if any."""
    query = store.database.query
    sequence = 0
    if _get_store_bytes(store) > settings.max_total_bytes:
        sequence = _find_oversized_sequence(store, settings.max_total_bytes)
    if sequence:
        sequence = _find_oversized_sequence(store, settings.max_total_bytes * (1 - _HYSTERESIS))
        # The newest operation stays undoable for a while, even if it alone exceeds the limit.
        for first_sequence, finished_at in query(
            "SELECT first_sequence, finished_at FROM entries ORDER BY id DESC LIMIT 1"
        ):
            if finished_at and finished_at > time.time() - _GRACE_SECONDS:
                sequence = min(sequence, first_sequence - 1)
    [(oldest_sequence, oldest_time)] = query(
        "SELECT min(sequence), min(recorded_at) FROM checkouts JOIN changes"
        " ON (checkout_id, sequence, path) = (SELECT checkout_id, sequence, path FROM changes"
        " WHERE checkout_id = id ORDER BY sequence, path LIMIT 1)"
    )
    if oldest_sequence is None:
        return None
    if oldest_time < clock.get_time() - settings.max_age_seconds * (1 + _HYSTERESIS):
        statement = "SELECT max(sequence) FROM changes WHERE recorded_at < ?"
        sequence = max(
            sequence, query(statement, clock.get_time() - settings.max_age_seconds)[0][0]
        )
    for (undo_sequence,) in query("SELECT first_sequence FROM entries WHERE status = 'undoing'"):
        sequence = min(sequence, undo_sequence - 1)
    return sequence if sequence >= oldest_sequence else None


def _get_store_bytes(store: ContentStore) -> int:
    [(total_bytes,)] = store.database.query(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    )
    for path in store.directory.iterdir():
        with suppress(FileNotFoundError):  # A temporary file of a scan in progress.
            total_bytes += path.stat().st_size
    return int(total_bytes)


def _find_oversized_sequence(store: ContentStore, max_total_bytes: float) -> int:
    # A content is charged to the last change that refers to it. Excluding the present state reads
    # every manifest, so that is done only if the total without the exclusion is over the limit.
    sequence = 0
    for condition in ("", f"WHERE digest NOT IN ({_MANIFEST_DIGESTS})"):
        [(sequence,)] = store.database.query(
            f"""
            WITH last_uses AS (
                SELECT digest, max(sequence) AS sequence FROM (
                    SELECT before_digest AS digest, sequence FROM changes
                    UNION ALL SELECT after_digest, sequence FROM changes
                ) {condition} GROUP BY digest
            ), costs AS (
                SELECT sequence, stored_bytes FROM last_uses JOIN contents USING (digest)
                UNION ALL SELECT sequence, count(*) * ? FROM changes GROUP BY sequence
            )
            SELECT coalesce(max(sequence), 0) FROM (
                SELECT sequence, sum(stored_bytes) OVER (ORDER BY sequence DESC) AS total FROM costs
            ) WHERE total > ?
            """,
            _CHANGE_ROW_BYTES,
            max_total_bytes,
        )
        if not sequence:
            break
    return int(sequence)


def expire_changes(store: ContentStore, sequence: int) -> None:
    """Delete the log up to `sequence`. Entries remain for a while, to answer "expired"."""
    with store.database.open_transaction() as connection:
        connection.execute("DELETE FROM changes WHERE sequence <= ?", (sequence,))
        connection.execute(
            "UPDATE entries SET is_expired = 1, summary = '', changes = NULL"
            " WHERE first_sequence <= ? AND NOT is_expired",
            (sequence,),
        )
        connection.execute(
            "DELETE FROM entries WHERE is_expired AND finished_at < ?",
            (time.time() - _TOMBSTONE_SECONDS,),
        )


def delete_checkout(store: ContentStore, marker_directory: Path, checkout_id: int) -> None:
    with store.database.open_transaction() as connection:
        for table in ("manifest", "entries", "changes"):
            connection.execute(f"DELETE FROM {table} WHERE checkout_id = ?", (checkout_id,))
        connection.execute("DELETE FROM checkouts WHERE id = ?", (checkout_id,))
    (marker_directory / str(checkout_id)).unlink(missing_ok=True)


def collect_garbage(store: ContentStore) -> None:
    """Delete unreferenced contents and leftover files. No scan or undo may be in progress."""
    query = store.database.query
    query(
        f"DELETE FROM contents WHERE digest NOT IN ({_MANIFEST_DIGESTS}"
        " UNION ALL SELECT before_digest FROM changes UNION ALL SELECT after_digest FROM changes)"
    )
    names = {digest.hex() for (digest,) in query("SELECT digest FROM contents WHERE data IS NULL")}
    # The deletion of the rows is made durable first: a row without its file would be trusted.
    store.database.release_free_pages()
    for path in store.directory.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in names:
            path.unlink()

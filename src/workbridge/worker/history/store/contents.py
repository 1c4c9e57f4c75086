"""The content store: each distinct content once, compressed, keyed by its SHA-256."""

import errno
import hashlib
import os
import sqlite3
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import Path

from workbridge.worker.history.models import EntryExpiredError, StorageError
from workbridge.worker.history.store.database import HistoryDatabase, insert_rows

CHUNK_BYTES = 2**20
"""A content up to this size is stored in the database, and a larger one as a file."""

_MAX_BATCH_CONTENTS = 500
_MAX_BATCH_BYTES = 2 * 2**20
_MAX_BATCH_THREADS = 4
_INSERT_CONTENTS = "INSERT OR IGNORE INTO contents"
_COMPRESSION_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}

type _Row = tuple[bytes, int, bytes | None]


def _read_chunks(descriptor: int, size: int) -> Iterator[bytes]:
    for offset in range(0, size, CHUNK_BYTES):
        yield os.pread(descriptor, min(CHUNK_BYTES, size - offset), offset)


def _hash_file(descriptor: int, size: int) -> bytes:
    hasher = hashlib.sha256()
    for chunk in _read_chunks(descriptor, size):
        hasher.update(chunk)
    return hasher.digest()


class ContentStore:
    def __init__(self, database: HistoryDatabase, directory: Path, min_free_bytes: int) -> None:
        self.database = database
        self.directory = directory
        self.min_free_bytes = min_free_bytes

    def get_free_bytes(self) -> int:
        """Return how many more bytes may be stored."""
        disk = os.statvfs(self.directory)
        return disk.f_bavail * disk.f_frsize - self.min_free_bytes if disk.f_blocks else 2**62

    def select_stored(self, digests: Collection[bytes]) -> set[bytes]:
        """Return those of `digests` that have a content."""
        statement = f"SELECT digest FROM contents WHERE digest IN ({','.join('?' * len(digests))})"
        return {digest for (digest,) in self.database.query(statement, *digests)}

    def read_chunks(self, digest: bytes) -> Iterator[bytes]:
        rows = self.database.query("SELECT data FROM contents WHERE digest = ?", digest)
        if not rows:
            raise EntryExpiredError("Retention has deleted a content that this operation needs.")
        try:
            if rows[0][0] is not None:
                yield zstd.decompress(rows[0][0])
                return
            with zstd.open(self.directory / digest.hex()) as file:
                while chunk := file.read(CHUNK_BYTES):
                    yield chunk
        except (zstd.ZstdError, EOFError) as error:
            raise StorageError(f"The stored content {digest.hex()} is corrupt: {error}") from error

    def read_bytes(self, digest: bytes) -> bytes:
        return b"".join(self.read_chunks(digest))


class ContentWriter:
    """Stores new contents, all of them by the end of `open_transaction`. Not thread-safe.

    Each full batch is compressed and committed in a thread, while the caller reads the next.
    The `add_*` methods raise `OSError` with `ENOSPC` instead of using the store's reserved space.
    """

    def __init__(self, store: ContentStore) -> None:
        self.store = store
        self._file_rows: dict[bytes, _Row] = {}
        # Contents by digest, which may be stored already. One query looks up all of them.
        self._batch: dict[bytes, bytes] = {}
        self._batch_bytes = 0
        self._batch_threads: list[threading.Thread] = []
        self._batch_error: Exception | None = None
        self._free_bytes: int | None = None
        """A lower bound, which counts each content since the last measurement in full."""

    def add_bytes(self, data: bytes, digest: bytes | None = None) -> bytes:
        """Store `data` under `digest`, by default its SHA-256. Return the digest."""
        digest = digest or hashlib.sha256(data).digest()
        if len(data) <= CHUNK_BYTES and self._reserve_space(len(data)):
            self._batch.setdefault(digest, data)
            self._batch_bytes += len(data)
            if len(self._batch) >= _MAX_BATCH_CONTENTS or self._batch_bytes > _MAX_BATCH_BYTES:
                self._submit_batch()
        elif not self._has_content(digest):
            self._write_file([data], len(data), digest)
        return digest

    def add_file(self, descriptor: int, size: int) -> bytes:
        """Store the first `size` bytes of an open file. Return their digest."""
        if size <= CHUNK_BYTES:
            return self.add_bytes(os.pread(descriptor, size, 0))
        if self._has_content(digest := _hash_file(descriptor, size)):
            return digest
        return self._write_file(_read_chunks(descriptor, size), size, None)

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction that includes the buffered contents."""
        self._wait_for_batches()
        rows = [*self._compress_batch(self._take_batch()), *self._file_rows.values()]
        with self.store.database.open_transaction() as connection:
            insert_rows(connection, _INSERT_CONTENTS, rows)
            self._file_rows.clear()
            self._free_bytes = None
            yield connection

    def flush(self) -> None:
        self._wait_for_batches()
        if self._file_rows or self._batch:
            with self.open_transaction():
                pass

    def _take_batch(self) -> dict[bytes, bytes]:
        batch, self._batch, self._batch_bytes = self._batch, {}, 0
        return batch

    def _submit_batch(self) -> None:
        self._wait_for_batches(_MAX_BATCH_THREADS - 1)
        batch = self._take_batch()
        thread = threading.Thread(target=self._commit_batch, args=(batch,), daemon=True)
        try:
            thread.start()
            self._batch_threads.append(thread)
        except RuntimeError:  # The process limit is reached.
            self._commit_batch(batch)

    def _commit_batch(self, batch: dict[bytes, bytes]) -> None:
        try:
            if rows := self._compress_batch(batch):
                with self.store.database.open_transaction() as connection:
                    insert_rows(connection, _INSERT_CONTENTS, rows)
        except Exception as error:
            self._batch_error = error

    def _wait_for_batches(self, max_remaining_count: int = 0) -> None:
        """After a batch has failed, every call raises, so that no row refers to its contents."""
        while len(self._batch_threads) > max_remaining_count:
            self._batch_threads.pop(0).join()
        if self._batch_error:
            raise self._batch_error

    def _compress_batch(self, batch: dict[bytes, bytes]) -> list[_Row]:
        """Return a row for each content of `batch` that the store lacks."""
        stored_digests = self.store.select_stored(batch) if batch else ()
        compressor = zstd.ZstdCompressor(options=_COMPRESSION_OPTIONS)
        rows: list[_Row] = []
        for digest, data in batch.items():
            if digest not in stored_digests:
                compressed = compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)
                rows.append((digest, len(compressed), compressed))
        return rows

    def _has_content(self, digest: bytes) -> bool:
        is_buffered = digest in self._file_rows or digest in self._batch
        return is_buffered or bool(self.store.select_stored([digest]))

    def _reserve_space(self, byte_count: int) -> bool:
        if self._free_bytes is not None and byte_count > self._free_bytes:
            self.flush()
            self._free_bytes = None
        if self._free_bytes is None:
            self._free_bytes = self.store.get_free_bytes()
        if byte_count > self._free_bytes:
            return False
        self._free_bytes -= byte_count
        return True

    def _write_file(self, chunks: Iterable[bytes], size: int, digest: bytes | None) -> bytes:
        if not self._reserve_space(size):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        hasher = hashlib.sha256()  # The file may have changed since the caller hashed it.
        with tempfile.NamedTemporaryFile(dir=self.store.directory, delete_on_close=False) as file:
            with zstd.ZstdFile(file.file, "w", options=_COMPRESSION_OPTIONS) as compressed:
                for chunk in chunks:
                    hasher.update(chunk)
                    compressed.write(chunk)
            file.flush()
            os.fsync(file.fileno())
            digest = digest or hasher.digest()
            os.replace(file.name, self.store.directory / digest.hex())
            stored_bytes = file.tell()
        directory_descriptor = os.open(self.store.directory, os.O_RDONLY)
        try:
            os.fsync(directory_descriptor)
        finally:
            os.close(directory_descriptor)
        self._file_rows[digest] = (digest, stored_bytes, None)
        return digest


class ContentHasher(ContentWriter):
    """Returns the same digests as `ContentWriter`, and stores nothing."""

    def add_bytes(self, data: bytes, digest: bytes | None = None) -> bytes:
        return digest or hashlib.sha256(data).digest()

    def add_file(self, descriptor: int, size: int) -> bytes:
        return _hash_file(descriptor, size)

"""The blocking steps of `import_file`, which copies an upload into a workspace."""

import hashlib
import os
from contextlib import ExitStack

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import MIB
from workbridge.protocol.results import ImportResult
from workbridge.protocol.tools import ImportFile
from workbridge.worker.files.atomic_write import AtomicWriter, build_file_exists_error
from workbridge.worker.files.staging import StagingDirectory
from workbridge.worker.workdir import Workdir

_MIN_FREE_BYTES = 64 * MIB


class FileImport:
    """Call `open_destination`, `write_chunk` for every chunk, `commit`, and always `close`.

    The constructor opens nothing. Call all methods on one thread, so that `close` cannot close a
    descriptor that another method still uses.
    """

    _writer: AtomicWriter

    def __init__(self, workdir: Workdir, request: ImportFile, staging: StagingDirectory) -> None:
        self._workdir = workdir
        self._request = request
        self._staging = staging
        self._resources = ExitStack()
        self._digest = hashlib.sha256()
        self._received_bytes = 0

    def open_destination(self) -> ImportResult | None:
        """Validate the destination. Return the final result if it has the upload's content."""
        request = self._request
        self._writer = self._resources.enter_context(
            AtomicWriter(self._workdir, request.path, self._staging)
        )
        if self._writer.has_original:
            with self._writer.open_original() as file:
                if (
                    os.fstat(file.fileno()).st_size == request.bytes
                    and hashlib.file_digest(file, "sha256").hexdigest() == request.sha256
                ):
                    return self._build_result(unchanged=True)
            if not request.overwrite:
                raise build_file_exists_error()
        if self._writer.get_free_bytes() - request.bytes < _MIN_FREE_BYTES:
            message = "The import would leave under 64 MiB of disk free"
            raise Failure("WRITE_LIMIT_EXCEEDED", message)
        return None

    def write_chunk(self, chunk: bytes) -> None:
        self._received_bytes += len(chunk)
        if self._received_bytes > self._request.bytes:
            message = f"The upload exceeds its declared size (`bytes`={self._request.bytes})"
            raise Failure("INVALID_REQUEST", message)
        self._digest.update(chunk)
        self._writer.write(chunk)

    def commit(self) -> ImportResult:
        """Verify the size and digest of the chunks, and install the file."""
        if self._received_bytes < self._request.bytes:
            raise Failure(
                "INVALID_REQUEST",
                f"The upload has {self._received_bytes} bytes, fewer than its declared size "
                f"(`bytes`={self._request.bytes})",
            )
        if self._digest.hexdigest() != self._request.sha256:
            raise Failure("INVALID_REQUEST", "The upload's SHA-256 digest differs from `sha256`")
        self._writer.commit(overwrite=self._request.overwrite)
        return self._build_result(unchanged=False)

    def close(self) -> None:
        self._resources.close()

    def _build_result(self, *, unchanged: bool) -> ImportResult:
        return ImportResult(
            workspace_id=self._request.workspace_id,
            path=self._request.path,
            created=not self._writer.has_original,
            unchanged=unchanged,
            bytes_written=self._received_bytes,
            sha256=self._request.sha256,
        )

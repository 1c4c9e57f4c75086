"""The worker's transfers, which keep the streaming of a content apart from its operation.

`read_bytes` only checks a path, which a stream then downloads. A stream uploads a content to a
temporary file, which `write_bytes` then installs. So a slow client holds no slot and no lock, and
an incomplete upload changes nothing.
"""

import asyncio
import os
import secrets
import shutil
import sys
import tempfile
from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import IO

from workbridge.link.stream import Stream
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import MIB
from workbridge.protocol.link.transfers import CHUNK_BYTES, TransferTarget, join_chunks
from workbridge.protocol.results import ReadBytesResult, WriteBytesResult
from workbridge.protocol.tools import ReadBytes, WriteBytes
from workbridge.threads import ReservedThread, ThreadUnavailableError, run_in_thread
from workbridge.worker.files.staging import StagingDirectory
from workbridge.worker.files.tools import convert_os_errors
from workbridge.worker.files.transfer.exporting import Export
from workbridge.worker.files.transfer.installing import Installer
from workbridge.worker.link.streams import StreamCaller
from workbridge.worker.workdir import Workdir
from workbridge.worker.workspaces.registry import WorkspaceRegistry

EXPORT_TIMEOUT_SECONDS = 90
MAX_EXPORTS = 16_384
# Longer than the default queue wait of the `write_bytes` that follows an upload.
UPLOAD_TIMEOUT_SECONDS = 2 * 3600
MAX_UPLOADS_PER_PRINCIPAL = 64
MIN_FREE_BYTES = 64 * MIB
WRITEBACK_BYTES = 8 * MIB

type _TransferKey = tuple[str, str]
"""A principal and a transfer id."""


@dataclass(frozen=True)
class _Upload:
    file: IO[bytes]
    expiry_timer: asyncio.TimerHandle


class TransferService:
    def __init__(self, workspaces: WorkspaceRegistry, staging: StagingDirectory) -> None:
        self._workspaces = workspaces
        self._staging = staging
        self._exports: OrderedDict[_TransferKey, Export] = OrderedDict()
        self._uploads: dict[_TransferKey, _Upload] = {}

    async def read_bytes(
        self, workdir: Workdir, request: ReadBytes, principal: str
    ) -> ReadBytesResult:
        with convert_os_errors("INVALID_PATH"):
            export = await run_in_thread(
                partial(Export.from_request, workdir, request), abandon_on_cancel=True
            )
        transfer_id = secrets.token_urlsafe(16)
        self._exports[principal, transfer_id] = export
        if len(self._exports) > MAX_EXPORTS:
            self._exports.popitem(last=False)
        asyncio.get_running_loop().call_later(
            EXPORT_TIMEOUT_SECONDS, self._exports.pop, (principal, transfer_id), None
        )
        return ReadBytesResult(
            workspace_id=request.workspace_id,
            path=request.path or ".",
            transfer_id=transfer_id,
            archive=export.is_directory,
            bytes=None if export.is_directory else export.status.st_size,
            mode=export.status.st_mode & 0o777,
        )

    async def write_bytes(
        self, workdir: Workdir, request: WriteBytes, principal: str
    ) -> WriteBytesResult:
        """Install an upload, and delete it. A cancellation waits for that."""
        installer = Installer(workdir, request, self._staging, self._workspaces.offer.commands)
        with ReservedThread() as thread:
            if not (upload := self._uploads.pop((principal, request.transfer_id), None)):
                raise Failure(
                    "IMPORT_SOURCE_UNAUTHORIZED",
                    "You have no such upload: it was used or has expired, or the worker restarted.",
                )
            upload.expiry_timer.cancel()
            try:
                with convert_os_errors("WRITE_UNAVAILABLE"):
                    return await thread.run(partial(installer.install, upload.file))
            finally:
                await thread.run(upload.file.close)  # Freeing a large file's blocks takes long.

    async def serve_stream(
        self, stream: Stream, target: TransferTarget, caller: StreamCaller
    ) -> None:
        key = caller.principal, target.transfer_id
        try:
            if target.action == "upload":
                await self._receive_upload(stream, key)
            elif await stream.read():
                raise Failure("BAD_REQUEST", f"A {target.action} takes only `END` from its client.")
            elif target.action == "download":
                await self._send_export(stream, key)
            else:
                self._delete_upload(key)
        except ThreadUnavailableError as error:
            raise Failure("WORKSPACE_EXECUTOR_BUSY", f"On the worker, {error.strerror}.") from None

    def close(self) -> None:
        for key in list(self._uploads):
            self._delete_upload(key)

    async def _send_export(self, stream: Stream, key: _TransferKey) -> None:
        if not (export := self._exports.get(key)):
            raise Failure("UNKNOWN_RESOURCE", "You have no such transfer; it may have expired.")
        chunks = export.read_chunks()
        with ReservedThread() as thread, convert_os_errors("INVALID_PATH"):
            try:
                while data := await thread.run(partial(join_chunks, chunks)):
                    await stream.write(data)
            finally:
                chunks.close()

    async def _receive_upload(self, stream: Stream, key: _TransferKey) -> None:
        if not self._workspaces.offer.writes:
            raise Failure("WRITE_DISABLED", "This worker does not allow write_bytes.")
        self._check_upload_count(key)
        with (
            ReservedThread() as thread,
            convert_os_errors("WRITE_UNAVAILABLE"),
            ExitStack() as on_failure,
        ):
            file = on_failure.enter_context(tempfile.TemporaryFile(dir=self._staging.path))
            chunks: list[bytes] = []
            byte_count = 0
            while data := await stream.read():
                chunks.append(data)
                if (byte_count := byte_count + len(data)) >= CHUNK_BYTES:
                    await thread.run(partial(self._append_chunks, file, chunks))
                    chunks, byte_count = [], 0
            await thread.run(partial(self._append_chunks, file, chunks))
            self._delete_upload(key)  # A repeated upload replaces the earlier one.
            self._check_upload_count(key)
            on_failure.pop_all()
        loop = asyncio.get_running_loop()
        self._uploads[key] = _Upload(
            file, loop.call_later(UPLOAD_TIMEOUT_SECONDS, self._delete_upload, key)
        )

    def _check_upload_count(self, key: _TransferKey) -> None:
        upload_count = sum(other[0] == key[0] and other != key for other in self._uploads)
        if upload_count >= MAX_UPLOADS_PER_PRINCIPAL:
            message = f"You have {upload_count} uploads that wait for `write_bytes`."
            raise Failure("WORKER_QUEUE_FULL", message)

    def _append_chunks(self, file: IO[bytes], chunks: list[bytes]) -> None:
        if shutil.disk_usage(self._staging.path).free < MIN_FREE_BYTES:
            message = f"The upload would leave under {MIN_FREE_BYTES // MIB} MiB of disk free"
            raise Failure("WRITE_LIMIT_EXCEEDED", message)
        start = file.tell()
        file.writelines(chunks)
        file.flush()
        if sys.platform == "linux" and file.tell() // WRITEBACK_BYTES > start // WRITEBACK_BYTES:
            # This starts the writeback, which `write_bytes` would otherwise wait for in full.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _delete_upload(self, key: _TransferKey) -> None:
        if upload := self._uploads.pop(key, None):
            upload.expiry_timer.cancel()
            upload.file.close()

"""Uploaded files: access control, size limits and expiry."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterator

from workbridge import clock
from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.settings import Limits
from workbridge.gateway.store.database import StoreError
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.gateway.store.uploads import Upload, UploadStore
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.rpc import FILE_CHUNK_BYTES, ReadUpload
from workbridge.protocol.tools import ImportFile

# LibreChat's download route accepts no other length.
ID_LENGTH = 21
SWEEP_BATCH_SIZE = 200


def generate_upload_id() -> str:
    """Return a random id for an upload or a storage session."""
    return secrets.token_urlsafe(ID_LENGTH)[:ID_LENGTH]


def build_unavailable_upload_error(name: str) -> Failure:
    return Failure(
        "IMPORT_SOURCE_UNAUTHORIZED",
        f"The upload for {name} is not yours, was deleted or has expired. Upload it again.",
    )


class UploadService:
    def __init__(self, store: UploadStore, limits: Limits) -> None:
        self.store = store
        self._limits = limits

    @property
    def _expiry_cutoff(self) -> float:
        """Uploads that were created before this time have expired."""
        return clock.get_time() - self._limits.upload_retention_ms / 1000

    async def store_file(
        self, upload_id: str, session_id: str, principal: str, chunks: AsyncIterator[bytes]
    ) -> tuple[int, str]:
        """Store the file in `chunks` without publishing it. Return its size and SHA-256."""
        digest, position, buffer = hashlib.sha256(), 0, bytearray()
        async for chunk in chunks:
            digest.update(chunk)
            buffer += chunk
            while len(buffer) > FILE_CHUNK_BYTES:
                data = bytes(buffer[:FILE_CHUNK_BYTES])
                del buffer[:FILE_CHUNK_BYTES]
                await self.write_chunk(upload_id, session_id, principal, position, data)
                position += len(data)
                await asyncio.sleep(0)  # SQLite calls never yield to the event loop.
        await self.write_chunk(upload_id, session_id, principal, position, bytes(buffer))
        return position + len(buffer), digest.hexdigest()

    async def write_chunk(
        self, upload_id: str, session_id: str, principal: str, position: int, data: bytes
    ) -> None:
        """Store `data` at `position`. Raise if the file or the principal's total gets too large."""
        limits, size = self._limits, position + len(data)
        if size > limits.max_upload_bytes:
            raise Failure(
                "REQUEST_TOO_LARGE",
                f"The file is over {limits.max_upload_bytes} bytes (--max-upload-bytes).",
            )
        try:
            self.store.check_free_space(len(data))
        except StoreError as error:  # A worker's request would be retried, and keep its lock.
            raise Failure("STORE_UNAVAILABLE", f"{error.reason}. The file is not stored.") from None
        await self.store.reserve_upload(upload_id, session_id, principal, size)
        if (
            await self.store.get_stored_bytes(principal, self._expiry_cutoff)
            > limits.max_stored_bytes
        ):
            raise Failure(
                "REQUEST_TOO_LARGE",
                f"Your stored files would exceed {limits.max_stored_bytes} bytes "
                "(--max-stored-bytes). Delete some, or wait until they expire.",
            )
        await self.store.append_chunk(upload_id, position, data)

    async def list_visible(
        self, caller: Caller, session_id: str, upload_id: str | None = None
    ) -> list[Upload]:
        """Return the session's uploads that `caller` may read, or only `upload_id` if given."""
        return [
            upload
            for upload in await self.store.find_uploads(session_id, self._expiry_cutoff, upload_id)
            if upload.principal == caller.principal
            or (upload.tenant is not None and upload.tenant == caller.tenant)
        ]

    async def read_chunks(self, upload: Upload) -> AsyncIterator[bytes]:
        """Yield the content of `upload`. Raise if it is deleted meanwhile."""
        position = 0
        while position < upload.size:
            if not (chunk := await self.store.read_chunk(upload.id, position)):
                raise build_unavailable_upload_error(upload.name)
            yield chunk
            position += len(chunk)

    async def check_import(self, caller: Caller, request: ImportFile) -> None:
        """Raise unless `request` names an upload of `caller`, with its correct size and hash."""
        uploads = await self.list_visible(
            caller, request.source.storage_session_id, request.source.id
        )
        if not uploads or uploads[0].principal != caller.principal:
            raise build_unavailable_upload_error(request.path)
        if (uploads[0].size, uploads[0].sha256) != (request.bytes, request.sha256):
            raise Failure(
                "INVALID_REQUEST", "`bytes` or `sha256` does not match the upload. Nothing changed."
            )

    async def read_for_worker(self, operation: OperationRecord, call: ReadUpload) -> bytes:
        """Return the chunk at `call.position` of an upload that `operation` uses.

        The tenant of a shared upload was checked when the operation was submitted, and a worker
        learns the upload's ids in no other way.
        """
        session_id, upload_id = call.source.storage_session_id, call.source.id
        for upload in await self.store.find_uploads(session_id, self._expiry_cutoff, upload_id):
            is_allowed = upload.principal == operation.principal or upload.tenant is not None
            if is_allowed and (chunk := await self.store.read_chunk(upload.id, call.position)):
                return chunk
        raise build_unavailable_upload_error("this operation")

    async def delete_expired(self) -> None:
        while expired_ids := await self.store.list_ids_created_before(
            self._expiry_cutoff, SWEEP_BATCH_SIZE
        ):
            for upload_id in expired_ids:
                await self.store.delete_upload(upload_id)
                await asyncio.sleep(0)

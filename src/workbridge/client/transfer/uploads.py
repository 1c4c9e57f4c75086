"""Stores a file's content on the gateway for the duration of an import."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from workbridge.client.errors import NotStarted, WorkbridgeError
from workbridge.client.session import GatewayCall, GatewaySession
from workbridge.protocol.api.programmatic import UploadAnswer
from workbridge.protocol.tools import ImportSource

# The gateway responds after the file is synced to its disk.
UPLOAD_WAIT_SECONDS = 120


@asynccontextmanager
async def upload_temporarily(session: GatewaySession, data: bytes) -> AsyncIterator[ImportSource]:
    """Upload `data`, and delete the upload afterwards. An upload that is not deleted expires.

    It changes no workspace, so it is retried without an idempotency key.
    """
    boundary = os.urandom(16).hex()
    part_header = (
        f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename="data"\r\n\r\n'
    )
    call = GatewayCall(
        method="POST",
        route="/upload",
        headers={"Content-Type": f"multipart/form-data; boundary={boundary}"},
        body=b"".join([part_header.encode(), data, f"\r\n--{boundary}--\r\n".encode()]),
        server_wait=UPLOAD_WAIT_SECONDS,
    )
    response = await session.fetch(call, UploadAnswer)
    source = ImportSource(response.storage_session_id, response.files[0].file_id)
    try:
        yield source
    except NotStarted:  # after any other failure the import may still need it
        await _delete_upload(session, source)
        raise
    await _delete_upload(session, source)


async def _delete_upload(session: GatewaySession, source: ImportSource) -> None:
    route = f"/files/{source.storage_session_id}/{source.id}"
    with suppress(WorkbridgeError):
        await session.send(GatewayCall(method="DELETE", route=route))

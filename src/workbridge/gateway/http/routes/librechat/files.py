"""The file routes, through which LibreChat sends attachments and skills, and fetches artifacts.

Access to a file is decided when it is uploaded, so the query parameters `kind` and `id` that
LibreChat sends are ignored.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from email.message import Message
from typing import Literal, get_args, get_type_hints
from urllib.parse import quote

from aiohttp import BodyPartReader, MultipartReader, web
from aiohttp.http_exceptions import HttpProcessingError
from msgspec import Struct

from workbridge import clock
from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.http.requests import (
    BODY_IDLE_TIMEOUT_SECONDS,
    authenticate_caller,
    build_body_read_failure,
    convert_value,
)
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routing import (
    ParameterSpec,
    RawBody,
    Request,
    ResponseSpec,
    RouteTable,
)
from workbridge.gateway.operations.uploads import UploadService, generate_upload_id
from workbridge.gateway.store.database import StoreError
from workbridge.gateway.store.uploads import Upload
from workbridge.protocol.api.programmatic import MAX_FILES, StoredFile, UploadAnswer, UploadedFile
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import KIB, UploadId
from workbridge.protocol.link.rpc import FILE_CHUNK_BYTES

MAX_FIELDS = 32
MAX_FIELD_BYTES = 4 * KIB

routes = RouteTable("Uploads")


class UploadFields(Struct):
    kind: Literal["user", "agent", "skill"] = "user"


_FORM_SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {
            "enum": get_args(get_type_hints(UploadFields)["kind"]),
            "description": "Any kind except `user` shares the files with the tenant",
        },
        "file": {"type": "array", "items": {"type": "string", "format": "binary"}, "minItems": 1},
    },
    "required": ["file"],
}
_UPLOAD_BODY = RawBody(["multipart/form-data"], _FORM_SCHEMA)
_UPLOAD_RESPONSE = ResponseSpec("The files are stored", UploadAnswer)
_SESSION_PARAMETER = ParameterSpec("path", "session", UploadId, "An upload's `storage_session_id`")
_FILE_PARAMETERS = (_SESSION_PARAMETER, ParameterSpec("path", "id", UploadId, "The file's id"))


class _UploadForm:
    """One multipart body, whose files are stored as they arrive and stay unpublished."""

    def __init__(self, uploads: UploadService, caller: Caller) -> None:
        self.session_id = generate_upload_id()
        self.files: list[Upload] = []
        self.fields: list[tuple[str, str]] = []
        self._uploads = uploads
        self._principal = caller.principal
        self._started_ids: list[str] = []

    async def read_parts(self, request: Request) -> None:
        if request.content_type != "multipart/form-data":
            raise Failure("BAD_REQUEST", "Send the files as multipart/form-data.")
        try:
            reader = await request.multipart()
            while part := await asyncio.wait_for(reader.next(), BODY_IDLE_TIMEOUT_SECONDS):
                await self._read_part(part)
        except TimeoutError as error:
            raise build_body_read_failure(error) from None
        # aiohttp reports some malformed bodies with an assertion.
        except (ValueError, AssertionError, HttpProcessingError, web.RequestPayloadError) as error:
            raise Failure("BAD_REQUEST", f"The multipart body is malformed: {error}") from None
        if not self.files:
            raise Failure("BAD_REQUEST", "The body has no part with a file name.")

    async def _read_part(self, part: BodyPartReader | MultipartReader) -> None:
        if not isinstance(part, BodyPartReader):
            raise ValueError("its parts must not be nested")
        if len(self.files) >= MAX_FILES or len(self.fields) >= MAX_FIELDS:
            limits = f"{MAX_FILES} files and {MAX_FIELDS} fields"
            raise Failure("REQUEST_TOO_LARGE", f"An upload may have {limits}.")
        if not (name := _parse_file_name(part)):
            value = b""
            async for chunk in _iter_chunks(part):
                if len(value := value + chunk) > MAX_FIELD_BYTES:
                    raise ValueError(f"a part with no file name is over {MAX_FIELD_BYTES} bytes")
            self.fields.append((part.name or "", value.decode()))
            return
        self._started_ids.append(generate_upload_id())
        identity = (self._started_ids[-1], self.session_id, self._principal)
        size, sha256 = await self._uploads.store_file(*identity, _iter_chunks(part))
        self.files.append(Upload(*identity, name, size, sha256))

    async def delete_files(self) -> None:
        with suppress(StoreError):  # the remaining rows expire
            for upload_id in self._started_ids:
                await self._uploads.store.delete_upload(upload_id)


def _parse_file_name(part: BodyPartReader) -> str:
    """Return the file name, or "". aiohttp's own parser fails on a name with two semicolons."""
    headers = Message()
    disposition = part.headers.get("Content-Disposition", "")
    headers["Content-Disposition"] = disposition.encode(errors="replace").decode()
    return headers.get_filename("").replace("\0", "")


async def _iter_chunks(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield await asyncio.wait_for(part.read_chunk(FILE_CHUNK_BYTES), BODY_IDLE_TIMEOUT_SECONDS)


@routes.add(
    "POST",
    "/v1/upload/batch",
    name="uploadBatch",
    summary="Upload files",
    responses={200: _UPLOAD_RESPONSE},
    body=_UPLOAD_BODY,
)
@routes.add(
    "POST",
    "/v1/upload",
    name="upload",
    summary="Upload files",
    responses={200: _UPLOAD_RESPONSE},
    body=_UPLOAD_BODY,
)
async def upload_files(request: Request) -> web.Response:
    gateway, caller = request.gateway, await authenticate_caller(request)
    form = _UploadForm(gateway.uploads, caller)
    try:
        await form.read_parts(request)
        fields: UploadFields = convert_value(dict(form.fields), UploadFields, "The form")
        tenant = None if fields.kind == "user" else caller.tenant
        for file in form.files:
            await gateway.uploads.store.publish_upload(file._replace(tenant=tenant))
        await gateway.store.database.sync()
    except BaseException:
        await form.delete_files()
        raise
    files = [UploadedFile(file.id, file.name) for file in form.files]
    return build_json_response(UploadAnswer(form.session_id, files, succeeded=len(files)))


async def _find_requested_files(request: Request) -> list[Upload]:
    """Return the files that the path names. Another principal's are reported as missing."""
    caller, files = await authenticate_caller(request), []
    with suppress(Failure):
        path = convert_value(dict(request.match_info), dict[str, UploadId], "The path")
        files = await request.gateway.uploads.list_visible(caller, path["session"], path.get("id"))
    if not files:
        raise Failure("UNKNOWN_RESOURCE", "You have no such file; it may have expired.")
    return files


def _build_file_document(file: Upload) -> StoredFile:
    return StoredFile(file.id, file.name, file.size, clock.convert_to_datetime(file.created_at))


@routes.add(
    "GET",
    "/v1/sessions/{session}/objects/{id}",
    name="describeUpload",
    summary="Read a file's name, size and age",
    responses={200: ResponseSpec("The file's description", StoredFile)},
    parameters=_FILE_PARAMETERS,
)
async def describe_file(request: Request) -> web.Response:
    (file,) = await _find_requested_files(request)
    return build_json_response(_build_file_document(file))


@routes.add(
    "GET",
    "/v1/files/{session}",
    name="listUploads",
    summary="List the files of one upload, or those that a program delivered",
    responses={200: ResponseSpec("The files", list[StoredFile])},
    parameters=[_SESSION_PARAMETER],
)
async def list_stored_files(request: Request) -> web.Response:
    return build_json_response(
        [_build_file_document(file) for file in await _find_requested_files(request)]
    )


@routes.add(
    "GET",
    "/v1/download/{session}/{id}",
    name="download",
    summary="Download a file",
    responses={200: ResponseSpec("Its bytes", RawBody(["application/octet-stream"]))},
    parameters=_FILE_PARAMETERS,
)
async def download_file(request: Request) -> web.StreamResponse:
    (file,) = await _find_requested_files(request)
    name = quote(file.name.rpartition("/")[2], safe="")
    response = web.StreamResponse(
        headers={
            "Content-Type": "application/octet-stream",
            "Content-Length": str(file.size),
            "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
            "X-Content-Type-Options": "nosniff",
        }
    )
    await response.prepare(request)
    async for chunk in request.gateway.uploads.read_chunks(file):
        await response.write(chunk)
    return response


@routes.add(
    "DELETE",
    "/v1/files/{session}/{id}",
    name="deleteUpload",
    summary="Delete a file",
    responses={204: ResponseSpec("The file is deleted")},
    parameters=_FILE_PARAMETERS,
)
async def delete_file(request: Request) -> web.Response:
    (file,) = await _find_requested_files(request)
    await request.gateway.uploads.store.delete_upload(file.id)
    return web.Response(status=204)

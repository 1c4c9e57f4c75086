"""`write_file`: creates a file, or replaces it without losing its encoding."""

import os

from workbridge.protocol.results import WriteResult
from workbridge.protocol.tools import WriteFile
from workbridge.worker.files.atomic_write import (
    AtomicWriter,
    DeferredSteps,
    build_file_exists_error,
)
from workbridge.worker.files.encoding import BOM, MAX_BOM_BYTES, check_decodable, detect_bom_codec
from workbridge.worker.files.staging import StagingDirectory
from workbridge.worker.files.text import read_chunks
from workbridge.worker.files.time_budget import TimeBudget
from workbridge.worker.workdir import Workdir


def write_file(
    workdir: Workdir, request: WriteFile, staging: StagingDirectory, deferred: DeferredSteps
) -> WriteResult:
    with AtomicWriter(workdir, request.path, staging) as writer:
        if writer.has_original and not request.overwrite:
            raise build_file_exists_error()
        writer.write(_encode_content(writer, request.content))
        writer.commit(overwrite=request.overwrite, deferred=deferred)
    return WriteResult(
        workspace_id=request.workspace_id,
        path=request.path,
        created=not writer.has_original,
        bytes_written=len(request.content.encode()),  # LibreChat rejects any other value
    )


def _encode_content(writer: AtomicWriter, content: str) -> bytes:
    """Encode `content` with the original's byte order mark and codec, which a read does not show.

    Raise `INVALID_REQUEST` if `content` has U+FFFD and the original has undecodable bytes: a read
    shows those as U+FFFD, so writing its result back would destroy them.
    """
    if not (writer.has_original and content):
        return content.encode()
    try:
        file = writer.open_original()
    except PermissionError, FileNotFoundError:
        return content.encode()  # `content` cannot be the result of reading this file
    with file:
        codec = detect_bom_codec(os.pread(file.fileno(), MAX_BOM_BYTES, 0))
        if "\ufffd" in content:
            chunks = read_chunks(file, TimeBudget("WRITE_LIMIT_EXCEEDED", "use a command"))
            consequence = "U+FFFD in `content` would overwrite characters that could not be read"
            check_decodable(chunks, codec or "UTF-8", consequence)
    return (BOM + content.removeprefix(BOM)).encode(codec) if codec else content.encode()

"""Copies files and directories over resumable streams, for `workbridge cp`."""

import os
import posixpath
import stat
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import IO

from workbridge.client.streaming.streams import open_stream
from workbridge.client.transfer import (
    build_transfer_route,
    classify_as_not_started,
    local_files,
)
from workbridge.client.transfer.contents import find_content, write_content
from workbridge.client.workspace import AsyncWorkspace
from workbridge.protocol.link.transfers import Archive, join_chunks
from workbridge.protocol.results import ReadBytesResult, WriteBytesResult
from workbridge.threads import run_in_thread


async def download(
    workspace: AsyncWorkspace, path: str, destination: Path, *, is_directory: bool = False
) -> list[str]:
    """Copy `path` to `destination`, or into it if it is a directory. Return the skipped paths.

    A `path` that ends in `.` stands for the entries of that directory. `is_directory` means that
    `destination` is a directory even if it does not exist yet.
    """
    name = posixpath.basename(path.rstrip("/"))
    source = await find_content(workspace._sender, posixpath.normpath(path), recursive=True)
    destination = destination.resolve()
    if is_directory or destination.is_dir():
        destination /= "." if name == ".." else name
    destination.parent.mkdir(parents=True, exist_ok=True)
    if not source.archive:
        with local_files.replace_file(destination, source.mode) as file:
            await _receive_content(workspace, source, file)
        return []
    directory = destination.parent
    if local_files.check_file_type(destination, stat.S_IFDIR):
        directory = destination
    with tempfile.TemporaryFile(dir=directory) as file:
        await _receive_content(workspace, source, file)
        archive = Archive(file)
        local_files.extract_archive(archive, destination, source.mode)
    return archive.skipped_paths


async def upload(workspace: AsyncWorkspace, source: str, path: str) -> list[str]:
    """Copy `source` to `path`, or into it if it is a directory. Return the skipped paths.

    A `source` that ends in `.` stands for the entries of that directory.
    """
    name = os.path.basename(source.rstrip("/" + os.sep))
    fields: dict[str, object] = {}
    if name not in ("", ".", ".."):
        if path.endswith("/"):
            path += name
        else:
            fields["name"] = name
    skipped_paths: list[str] = []
    fields["mode"] = os.stat(source).st_mode & 0o777
    if os.path.isdir(source):
        with closing(local_files.encode_directory(Path(source), skipped_paths)) as chunks:
            result = await _send_content(workspace, path, chunks, archive=True, **fields)
    else:
        with open(source, "rb") as file:
            chunks = local_files.read_chunks(file)
            result = await _send_content(workspace, path, chunks, **fields)
    return skipped_paths + result.skipped


async def _receive_content(
    workspace: AsyncWorkspace, source: ReadBytesResult, file: IO[bytes]
) -> None:
    route = f"{build_transfer_route(source.transfer_id)}/stream"
    with classify_as_not_started():
        async with open_stream(workspace._sender.session, route, {"action": "download"}) as stream:
            stream.write_eof()
            while data := await stream.read():
                file.write(data)


async def _send_content(
    workspace: AsyncWorkspace, path: str, chunks: Iterator[bytes], **fields: object
) -> WriteBytesResult:
    async def send_chunks(transfer_route: str) -> None:
        route = f"{transfer_route}/stream"
        with classify_as_not_started():
            async with open_stream(
                workspace._sender.session, route, {"action": "upload"}
            ) as stream:
                while data := await run_in_thread(partial(join_chunks, chunks)):
                    await stream.write(data)
                stream.write_eof()
                await stream.read()

    return await write_content(
        workspace._sender, posixpath.normpath(path), send_chunks, None, **fields
    )

"""Reads and writes the stdio transport's pipes on the event loop.

The library hands every `readline`, `write` and `flush` to a thread, which takes longer than a
whole file read. It still does so on Windows, and for a terminal or a regular file.
"""

import asyncio
import os
import stat
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any, Self, cast

import anyio
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage


class _PipeWriter:
    """Both the library's stream of outgoing messages, and the file that its transport writes."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._lock = asyncio.Lock()

    async def send(self, item: SessionMessage) -> None:
        await self.write(item.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n")

    async def write(self, text: str) -> None:
        data = memoryview(text.encode())
        async with self._lock:
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    await anyio.wait_writable(self._descriptor)
                except ConnectionError as error:
                    raise anyio.BrokenResourceError from error

    async def flush(self) -> None:
        """Do nothing: `write` has no buffer."""

    async def aclose(self) -> None:
        """Do nothing: the pipe closes when the process exits."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


async def _read_lines(reader: asyncio.StreamReader) -> AsyncIterator[str]:
    while line := await reader.readline():
        yield line.decode(errors="replace")


def _is_pipe(descriptor: int) -> bool:
    """Node.js gives a child process sockets in place of pipes."""
    return stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)


@asynccontextmanager
async def open_stdio_streams() -> AsyncIterator[tuple[Any, Any]]:
    """Yield the incoming and the outgoing message stream, as the library's `stdio_server` does."""
    if os.name == "nt" or not (_is_pipe(0) and _is_pipe(1)):
        async with stdio_server() as streams:
            yield streams
        return
    reader = asyncio.StreamReader(limit=sys.maxsize)
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(os.dup(0), "rb", buffering=0)
    )
    writer = _PipeWriter(os.dup(1))
    os.dup2(2, 1)  # A stray `print` must not corrupt a message.
    with closing(transport):
        # The library parses each line, and responds to a malformed one. Other responses bypass
        # its writing task.
        files = cast(Any, (_read_lines(reader), writer))
        async with stdio_server(*files) as (read_stream, write_stream), write_stream:
            yield read_stream, writer

"""Runs each file tool on a thread, and converts its `OSError` to a `Failure`.

Each descriptor is opened, used and closed on one thread. A read owns all its descriptors and has no
effects, so a cancellation abandons it. A write or import is awaited even when cancelled, because
its caller releases the workspace's lock afterwards.
"""

import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from workbridge.protocol.errors import Failure
from workbridge.protocol.results import ImportResult, ReadResult, ToolResult
from workbridge.protocol.tools import (
    EditFile,
    ImportFile,
    ListFiles,
    PreviewEdit,
    ReadFile,
    ReadRequest,
    SearchText,
    WriteFile,
)
from workbridge.threads import (
    ReservedThread,
    ThreadUnavailableError,
    run_in_thread,
    stop_idle_threads,
)
from workbridge.worker.files import page_cache
from workbridge.worker.files.atomic_write import DeferredSteps
from workbridge.worker.files.edit.editing import edit_file, preview_edit
from workbridge.worker.files.importing import FileImport
from workbridge.worker.files.instructions import read_instructions
from workbridge.worker.files.reading import read_file, read_window
from workbridge.worker.files.search.listing import list_files
from workbridge.worker.files.search.searching import search_text
from workbridge.worker.files.staging import StagingDirectory, WriteCheck
from workbridge.worker.files.time_budget import TimeBudget
from workbridge.worker.files.writing import write_file
from workbridge.worker.path_policy import get_path_policy
from workbridge.worker.workdir import Workdir, describe_locked_directory

_MAX_CACHED_ROOTS = 1024
_PATH_ERRNOS = (errno.EACCES, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)

type WriteCallback = Callable[[], Awaitable[None]]


class FileTools:
    """Each call raises `Failure`, or `ThreadUnavailableError` if it has not run and never will."""

    def __init__(self, staging_directory: Path, check_write: WriteCheck | None = None) -> None:
        """Delete the temporary files that a crash left. No other worker uses the directory."""
        self.staging = StagingDirectory(staging_directory, check_write)
        self._is_local_by_root: dict[Path, bool] = {}

    def close(self) -> None:
        stop_idle_threads()

    async def run_tool(
        self,
        workdir: Workdir,
        request: ReadRequest | WriteFile | EditFile,
        on_written: WriteCallback | None = None,
    ) -> ToolResult:
        """Run `request` in `workdir`. Cancellation stops a read, but not a write or an edit.

        `on_written` is awaited once a write or an edit is visible, while its directory is synced.
        """
        try:
            return await self._dispatch_request(workdir, request, on_written)
        except Failure as failure:
            if failure.code == "INVALID_PATH" and (
                cause := describe_locked_directory(workdir.root)
            ):
                raise Failure(failure.code, cause) from None
            raise

    async def _dispatch_request(
        self,
        workdir: Workdir,
        request: ReadRequest | WriteFile | EditFile,
        on_written: WriteCallback | None,
    ) -> ToolResult:
        match request:
            case ReadFile():
                return await self._read_file(workdir, request)
            case SearchText():
                budget = TimeBudget("SEARCH_TIMEOUT", "narrow the search with `path`")
                search = partial(search_text, workdir, request, budget)
                return await _run_read(search, "SEARCH_UNAVAILABLE", budget)
            case ListFiles():
                budget = TimeBudget("LIST_TIMEOUT", "narrow the listing with `path`")
                listing = partial(list_files, workdir, request, budget)
                return await _run_read(listing, "LIST_UNAVAILABLE", budget)
            case PreviewEdit():
                budget = TimeBudget("READ_LIMIT_EXCEEDED", "send fewer edits at once")
                preview = partial(preview_edit, workdir, request, budget)
                return await _run_read(preview, "INVALID_PATH", budget)
            case EditFile():
                budget = TimeBudget("WRITE_LIMIT_EXCEEDED", "send fewer edits at once")
                edit = partial(edit_file, workdir, request, self.staging, budget)
                return await _run_write(edit, on_written)
            case WriteFile():
                write = partial(write_file, workdir, request, self.staging)
                return await _run_write(write, on_written)

    async def import_file(
        self, workdir: Workdir, request: ImportFile, chunks: AsyncIterator[bytes]
    ) -> ImportResult:
        """Store `chunks` at `request.path`. A cancellation before they end changes nothing.

        `chunks` is not iterated if the file already has that content, or the path is rejected.
        """
        file_import = FileImport(workdir, request, self.staging)
        with ReservedThread() as thread:

            async def run_step[T](step: Callable[[], T]) -> T:
                with convert_os_errors("WRITE_UNAVAILABLE"):
                    return await thread.run(step)

            try:
                if unchanged_result := await run_step(file_import.open_destination):
                    return unchanged_result
                async for chunk in chunks:
                    await run_step(partial(file_import.write_chunk, chunk))
                return await run_step(file_import.commit)
            finally:
                await run_step(file_import.close)

    async def _read_file(self, workdir: Workdir, request: ReadFile) -> ReadResult:
        root = workdir.root
        get_path_policy(workdir).check_readable(request.path)
        if request.instruction_sha256:
            return await _run_read(partial(read_instructions, workdir, request), "INVALID_PATH")
        if (is_local := self._is_local_by_root.get(root)) is None:
            if len(self._is_local_by_root) >= _MAX_CACHED_ROOTS:
                self._is_local_by_root.clear()
            is_local = self._is_local_by_root[root] = await _run_read(
                partial(page_cache.is_local_filesystem, root), "INVALID_PATH"
            )
        if is_local and (content := page_cache.read_cached_file(root, request.path)) is not None:
            return read_window(request, iter([content]))
        budget = TimeBudget("READ_LIMIT_EXCEEDED", "read that far into the file with a command")
        return await _run_read(partial(read_file, workdir, request, budget), "INVALID_PATH", budget)


async def _run_read[T](
    function: Callable[[], T], error_code: str, budget: TimeBudget | None = None
) -> T:
    """Call `function` on a thread. On cancellation, expire `budget` so that the thread stops."""
    try:
        with convert_os_errors(error_code):
            return await run_in_thread(function, abandon_on_cancel=True)
    finally:
        if budget:
            budget.expire()


async def _run_write[T](write: Callable[[DeferredSteps], T], on_written: WriteCallback | None) -> T:
    """Return once `write` is durable. Its thread stays reserved until the original is freed."""
    deferred, thread = DeferredSteps(), ReservedThread()
    written = thread.submit(partial(write, deferred))
    synced = thread.submit(deferred.sync.close)
    thread.submit(deferred.release.close).add_done_callback(lambda _: thread.release())
    try:
        with convert_os_errors("WRITE_UNAVAILABLE"):
            result = await written
        if on_written:
            await on_written()
        return result
    finally:
        await synced


@contextmanager
def convert_os_errors(error_code: str) -> Iterator[None]:
    """Convert an `OSError` to a `Failure`, with `error_code` unless the path is its cause."""
    try:
        yield
    except ThreadUnavailableError:
        raise  # the caller declines the operation, which can then be retried
    except FileNotFoundError:
        raise Failure("NOT_FOUND", "Workspace path does not exist") from None
    except OSError as error:
        if error.errno in _PATH_ERRNOS:
            raise Failure("INVALID_PATH", f"The path cannot be used: {error.strerror}") from None
        raise Failure(error_code, f"The worker's system reported: {error.strerror}") from error

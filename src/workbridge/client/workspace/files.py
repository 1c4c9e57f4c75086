"""The methods of `AsyncWorkspace` that read, search, write and edit files."""

import hashlib
from collections.abc import AsyncGenerator, Iterable, Mapping

from workbridge.client.arguments import validate_arguments
from workbridge.client.errors import NotStarted
from workbridge.client.request_sender import PLACEHOLDER_ID, RequestSender, StrPath, omit_root
from workbridge.client.transfer import contents
from workbridge.client.transfer.uploads import upload_temporarily
from workbridge.protocol import results, tools
from workbridge.protocol.operation_types import SEARCH_OPTIONS_FEATURE

type Edits = Iterable[tools.Edit | tuple[str, str] | Mapping[str, str | bool]]


class FileMethods:
    _sender: RequestSender

    @validate_arguments
    async def read_file(
        self, path: StrPath, *, start_line: int = 1, max_lines: int = 500
    ) -> results.ReadResult:
        """Read up to 500 lines, without the final newline. Continue from `next_start_line`."""
        request = self._sender.build_request(
            tools.ReadFile, path=path, start_line=start_line, max_lines=max_lines
        )
        return await self._sender.send_read(request, results.ReadResult)

    @validate_arguments
    async def search_text(
        self,
        query: str,
        path: StrPath | None = None,
        *,
        max_results: int = 50,
        regex: bool = False,
        ignore_case: bool = False,
        glob: str | None = None,
        context_lines: int = 0,
        hidden: bool = False,
        binary: bool = False,
    ) -> results.SearchResult:
        """Find the lines that contain `query`: a literal or, with `regex`, a ripgrep pattern.

        `glob`, such as `*.{ts,tsx}` or `src/**/test_*.py`, selects files. `context_lines` sets each
        match's `before` and `after`. `hidden` includes names that start with a dot, and `binary`
        files that contain a NUL.
        """
        request = self._sender.build_request(
            tools.SearchText,
            query=query,
            path=omit_root(path),
            max_results=max_results,
            regex=regex,
            ignore_case=ignore_case,
            glob=glob,
            context_lines=context_lines,
            hidden=hidden,
            binary=binary,
        )
        return await self._sender.send_read(request, results.SearchResult)

    @validate_arguments
    async def list_files(
        self,
        path: StrPath | None = None,
        *,
        max_results: int = 500,
        after_path: str | None = None,
        glob: str | None = None,
        depth: int | None = None,
        hidden: bool = False,
    ) -> results.ListResult:
        """List one sorted page of the files under `path`. Continue from `next_after_path`.

        `depth` limits the levels below `path`; `directories` then has those that were not entered.
        `glob` and `hidden` are as for `search_text`.
        """
        request = self._sender.build_request(
            tools.ListFiles,
            path=omit_root(path),
            max_results=max_results,
            after_path=omit_root(after_path if depth or not after_path else after_path.rstrip("/")),
            glob=glob,
            depth=depth,
            hidden=hidden,
        )
        try:
            return await self._sender.send_read(request, results.ListResult)
        except NotStarted as error:
            is_unsupported = "maxResults" in str(error) or SEARCH_OPTIONS_FEATURE in str(error)
            if not (request.has_large_page and is_unsupported):
                raise
        request.max_results = tools.BASE_MAX_LISTED_PATHS
        return await self._sender.send_read(request, results.ListResult)

    @validate_arguments
    async def walk(
        self,
        path: StrPath | None = None,
        *,
        glob: str | None = None,
        depth: int | None = None,
        hidden: bool = False,
    ) -> AsyncGenerator[str]:
        """Yield the paths of all pages of `list_files`."""
        after_path = None
        while True:
            page = await self.list_files(
                path,
                max_results=tools.MAX_LISTED_PATHS,
                after_path=after_path,
                glob=glob,
                depth=depth,
                hidden=hidden,
            )
            for file_path in page.paths:
                yield file_path
            if not (after_path := page.next_after_path):
                return

    @validate_arguments
    async def write_file(
        self,
        path: StrPath,
        content: str,
        *,
        overwrite: bool = True,
        queue_timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> results.WriteResult:
        """Write a text file atomically, and create its missing parent directories."""
        request = self._sender.build_request(
            tools.WriteFile, path=path, content=content, overwrite=overwrite
        )
        return await self._sender.send_write(
            request, results.WriteResult, idempotency_key, queue_timeout
        )

    @validate_arguments
    async def import_file(
        self,
        path: StrPath,
        data: bytes,
        *,
        overwrite: bool = False,
        queue_timeout: float | None = None,
    ) -> results.ImportResult:
        """Write a binary or large file atomically. An identical file is reported as `unchanged`."""
        request = self._sender.build_request(
            tools.ImportFile,
            path=path,
            source=tools.ImportSource(PLACEHOLDER_ID, PLACEHOLDER_ID),
            bytes=len(data),
            sha256=hashlib.sha256(data).hexdigest(),
            overwrite=overwrite,
        )
        async with upload_temporarily(self._sender.session, data) as source:
            request.source = source
            return await self._sender.send_write(request, results.ImportResult, None, queue_timeout)

    @validate_arguments
    async def read_bytes(self, path: StrPath, *, max_bytes: int | None = None) -> bytes:
        """Return a file's content. More than `max_bytes` raises `READ_LIMIT_EXCEEDED`."""
        return await contents.read_bytes(self._sender, path, max_bytes)

    @validate_arguments
    async def write_bytes(
        self,
        path: StrPath,
        data: bytes,
        *,
        overwrite: bool = True,
        queue_timeout: float | None = None,
    ) -> results.WriteBytesResult:
        """Write a file of any kind and size atomically, and create its missing parents."""
        return await contents.write_bytes(self._sender, path, data, overwrite, queue_timeout)

    @validate_arguments
    async def edit_file(
        self,
        path: StrPath,
        edits: Edits,
        *,
        tolerant: bool = False,
        expected_base_sha256: str | None = None,
        queue_timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> results.EditResult:
        """Apply all of `edits` in order, or none of them.

        An edit is `(old_text, new_text)`, a dictionary with those keys, or an `Edit`. Its old text
        must match exactly once; `tolerant` ignores differences in whitespace. The call fails if
        the file's digest differs from `expected_base_sha256`, which `preview_edit` provides.
        """
        request = self._sender.build_request(
            tools.EditFile,
            path=path,
            edits=edits,
            matching="tolerant" if tolerant else None,
            expected_base_sha256=expected_base_sha256,
        )
        return await self._sender.send_write(
            request, results.EditResult, idempotency_key, queue_timeout
        )

    @validate_arguments
    async def preview_edit(
        self, path: StrPath, edits: Edits, *, tolerant: bool = False
    ) -> results.PreviewResult:
        """Return the content that `edit_file` would write. The file is not changed."""
        request = self._sender.build_request(
            tools.PreviewEdit, path=path, edits=edits, matching="tolerant" if tolerant else None
        )
        return await self._sender.send_read(request, results.PreviewResult)

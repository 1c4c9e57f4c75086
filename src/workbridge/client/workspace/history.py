"""The methods of `AsyncWorkspace` that list, show and revert changes."""

from collections.abc import Sequence

from workbridge.client.arguments import validate_arguments
from workbridge.client.request_sender import RequestSender, StrPath
from workbridge.protocol import results, tools


class HistoryMethods:
    _sender: RequestSender

    @validate_arguments
    async def list_changes(self, *, max_results: int = 50) -> results.ChangeListResult:
        """List the operations that changed something, newest first."""
        request = self._sender.build_request(tools.ListChanges, max_results=max_results)
        return await self._sender.send_read(request, results.ChangeListResult)

    @validate_arguments
    async def diff(
        self,
        operation_id: str | None = None,
        *,
        since: bool = False,
        paths: Sequence[StrPath] | None = None,
        stat: bool = False,
        max_files: int | None = None,
    ) -> results.DiffResult:
        """Return what an operation changed, by default the latest one that changed something.

        `since` includes all later changes. `stat` leaves `patch` empty. `next_cursor` is None
        unless `max_files` has left files out.
        """
        request = self._sender.build_request(
            tools.DiffChanges,
            operation_id=operation_id,
            since=since,
            paths=_build_path_filter(paths),
            stat=stat,
            max_files=max_files and min(max_files, tools.MAX_DIFF_FILES),
        )
        diff = await self._sender.send_read(request, results.DiffResult)
        while diff.next_cursor is not None and len(diff.files) != max_files:
            request.operation_id, request.cursor = diff.operation_id, diff.next_cursor
            if max_files:
                request.max_files = min(max_files - len(diff.files), tools.MAX_DIFF_FILES)
            page = await self._sender.send_read(request, results.DiffResult)
            diff.patch += page.patch
            diff.files += page.files
            diff.git_paths += page.git_paths
            diff.next_cursor = page.next_cursor
        return diff

    @validate_arguments
    async def undo(
        self,
        operation_id: str | None = None,
        *,
        since: bool = False,
        paths: Sequence[StrPath] | None = None,
        dry_run: bool = False,
        queue_timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> results.UndoResult:
        """Revert an operation and keep later work, or raise `NotStarted` with `UNDO_CONFLICT`.

        The default is the latest operation that is not undone. `since` also reverts all later
        changes. Check the result's `not_restored`.
        """
        request = self._sender.build_request(
            tools.UndoChanges,
            operation_id=operation_id,
            since=since,
            paths=_build_path_filter(paths),
            dry_run=dry_run,
        )
        return await self._sender.send_write(
            request, results.UndoResult, idempotency_key, queue_timeout
        )


def _build_path_filter(paths: Sequence[StrPath] | None) -> Sequence[StrPath] | None:
    """Return None if `paths` has the workspace root, which selects everything."""
    return None if paths is None or "." in paths else paths

"""Implements the `changes` command, with which an agent reviews and undoes its own work."""

import posixpath
import re
import secrets

import msgspec

from workbridge.protocol import change_text
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import OPERATION_ID
from workbridge.protocol.output import STDOUT
from workbridge.protocol.tools import DiffChanges, ListChanges, Request, UndoChanges
from workbridge.threads import ThreadUnavailableError
from workbridge.worker.channel.shell_peer import ShellPeer
from workbridge.worker.history.models import Requester
from workbridge.worker.history.service import HistoryService
from workbridge.worker.history.tools import HistoryTools
from workbridge.worker.workdir import Workdir

_USAGE = """\
usage: changes                       list your operations that changed files, newest first
       changes diff [ID] [--since] [--stat] [-- PATH...]      print an operation's patch
       changes undo [ID] [--since] [--dry-run] [-- PATH...]   revert it, and keep later work
Without ID: the latest one. --since: it and all that followed. PATH is relative to the root."""

_USAGE_STATUS = 2
_FLAG_FIELDS = {"--since": "since", "--stat": "stat", "--dry-run": "dryRun"}


class ChangesCommand:
    """Serves `changes` to the command `operation_id`, which runs in `workdir` for `principal`."""

    def __init__(
        self,
        history: HistoryService | None,
        workdir: Workdir,
        operation_id: str,
        principal: str,
        *,
        has_lock: bool,
    ) -> None:
        self._history = history
        self._workdir = workdir
        self._operation_id = operation_id
        # Never the owner: the command is an agent's, whichever token submitted it.
        self._requester = Requester(principal)
        self._has_lock = has_lock

    async def serve(self, peer: ShellPeer, arguments: list[bytes]) -> None:
        """Serve the `changes` verb."""
        status = 0
        try:
            await self._run_subcommand(peer, [argument.decode() for argument in arguments])
        except ValueError as error:
            await peer.print_stderr(f"changes: {error}\n{_USAGE}")
            status = _USAGE_STATUS
        except (Failure, ThreadUnavailableError) as error:
            await peer.print_stderr(f"changes: {error}")
            status = 1
        await peer.send_exit(status)

    async def _run_subcommand(self, peer: ShellPeer, arguments: list[str]) -> None:
        match arguments:
            case ["help"] | ["--help" | "-h"] | [_, "--help" | "-h"]:
                await peer.print_stdout(_USAGE)
            case [] | ["list"]:
                await self._print_entries(peer, self._parse_request(ListChanges, []))
            case ["diff", *options]:
                await self._print_diff(peer, self._parse_request(DiffChanges, options))
            case ["undo", *options]:
                await self._undo(peer, self._parse_request(UndoChanges, options))
            case _:
                raise ValueError("invalid arguments")

    def _parse_request[R: Request](self, request_type: type[R], options: list[str]) -> R:
        """Raises `ValueError`, of which msgspec's `ValidationError` is a subclass."""
        body: dict[str, object] = {"protocolVersion": 1, "workspaceId": self._workdir.key.workspace}
        for index, option in enumerate(options):
            if option == "--":
                paths = [path and posixpath.normpath(path) for path in options[index + 1 :]]
                if "." not in paths:
                    body["paths"] = paths
                break
            if option in _FLAG_FIELDS:
                body[_FLAG_FIELDS[option]] = True
            elif "operationId" not in body and re.fullmatch(OPERATION_ID, option):
                body["operationId"] = option
            else:
                raise ValueError(f"{option!r} is not an option or an id; paths go after `--`")
        return msgspec.convert(body, request_type)

    async def _open_tools(self) -> HistoryTools:
        return await HistoryTools.open(self._history, self._workdir, self._requester)

    async def _print_entries(self, peer: ShellPeer, request: ListChanges) -> None:
        result = await (await self._open_tools()).list_changes(request)
        lines = [change_text.format_entry(entry) for entry in result.entries]
        await peer.print_stdout("\n".join(lines) or "No changes.")

    async def _print_diff(self, peer: ShellPeer, request: DiffChanges) -> None:
        tools = await self._open_tools()
        while True:
            page = await tools.diff(request)
            await peer.write_output(STDOUT, page.patch.encode())
            if request.stat and page.files:
                await peer.print_stdout("\n".join(map(change_text.format_file_stat, page.files)))
            for note in change_text.list_diff_notes(page, has_patch=not request.stat):
                await peer.print_stderr(note)
            if page.next_cursor is None:
                return
            request.operation_id, request.cursor = page.operation_id, page.next_cursor

    async def _undo(self, peer: ShellPeer, request: UndoChanges) -> None:
        if not self._has_lock and not request.dry_run:
            message = "A job or a detached command does not hold the lock that `undo` needs."
            raise Failure("UNDO_CONFLICT", message)
        # The undo is an entry of its own, so that it can be undone apart from the command.
        undo_id = self._operation_id[:-16] + secrets.token_hex(8)
        result, _ = await (await self._open_tools()).undo(request, undo_id, self._operation_id)
        await peer.print_stdout("\n".join(change_text.list_undo_lines(result)))

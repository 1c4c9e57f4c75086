"""The caller's side of programmatic tool calling: start, continue and cancel a program.

A program is a command in the worker's queue. It runs once, and blocks during each round of tool
calls. A continuation token is the program's operation id, a dot and the round's number.
"""

import re

import msgspec

from workbridge import clock
from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.dispatch.notifier import ChangeNotifier
from workbridge.gateway.dispatch.waiting import schedule_recheck, wait_until
from workbridge.gateway.operations.service import OperationService
from workbridge.gateway.operations.uploads import UploadService, build_unavailable_upload_error
from workbridge.gateway.programs.artifacts import ArtifactService, derive_session_id
from workbridge.gateway.programs.rounds import RoundService, build_unknown_token_error, decode_calls
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store import Store
from workbridge.gateway.store.database import RETAINED_RESERVE_FRACTION, StoreError
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.gateway.store.programs import ABANDONED
from workbridge.protocol.api.programmatic import (
    CancelAnswer,
    FileReference,
    ProgramFailed,
    ProgramRequest,
    ProgramResponse,
    ToolCallRequired,
    build_shell_functions,
)
from workbridge.protocol.errors import ErrorBody, Failure
from workbridge.protocol.fields import OPERATION_ID
from workbridge.protocol.results import CommandResult
from workbridge.protocol.tools import ImportSource
from workbridge.protocol.work import InputFile, RunProgram

CANCELLED_ERROR = "Programmatic execution request cancelled"
# LibreChat passes on this exact text, `Time limit exceeded` and `Sandbox exited with code N`.
FAILED_ERROR = "Execution failed or timed out"

_TOKEN_PATTERN = re.compile(rf"({OPERATION_ID})\.([1-9][0-9]{{0,3}})")


def build_failed_response(error: str, explanation: str, session: str = "") -> ProgramFailed:
    """Return the response for a program that has no result. `explanation` becomes its stderr."""
    return ProgramFailed(session, error, "", f"workbridge: {explanation}\n")


class ProgramService:
    def __init__(
        self,
        settings: GatewaySettings,
        store: Store,
        notifier: ChangeNotifier,
        operations: OperationService,
        uploads: UploadService,
        rounds: RoundService,
    ) -> None:
        self._settings = settings
        self._store = store
        self._notifier = notifier
        self._operations = operations
        self._uploads = uploads
        self.rounds = rounds
        self.artifacts = ArtifactService(uploads, store.programs)

    async def build_work(
        self, caller: Caller, workspace_id: str, request: ProgramRequest
    ) -> RunProgram:
        """Convert `request` to the work to submit. Raise if an input file is unavailable."""
        return RunProgram(
            protocol_version=1,
            workspace_id=workspace_id,
            workspace_instance_id=request.workspace_instance_id,
            worktree=request.workspace_worktree,
            command=request.code,
            timeout_ms=request.timeout and min(request.timeout, self._settings.sync_timeout_ms),
            functions=build_shell_functions(request.tools),
            inputs=await self._resolve_inputs(caller, request.files),
            max_artifact_bytes=self._settings.limits.max_upload_bytes,
        )

    async def _resolve_inputs(self, caller: Caller, files: list[FileReference]) -> list[InputFile]:
        by_name = {}  # A later file replaces an earlier one with the same name.
        for file in files:
            uploads = await self._uploads.list_visible(caller, file.storage_session_id, file.id)
            if not uploads:
                raise build_unavailable_upload_error(file.name)
            source = ImportSource(file.storage_session_id, file.id)
            by_name[file.name] = InputFile(file.name, source, uploads[0].size, uploads[0].sha256)
        max_bytes = self._settings.limits.max_stored_bytes
        if sum(file.size for file in by_name.values()) > max_bytes:
            raise Failure(
                "REQUEST_TOO_LARGE",
                f"The input files exceed {max_bytes} bytes in total (--max-stored-bytes).",
            )
        return list(by_name.values())

    async def resolve_token(self, caller: Caller, token: str) -> tuple[OperationRecord, int]:
        """Return the program and the round number that the continuation `token` identifies."""
        match = _TOKEN_PATTERN.fullmatch(token)
        if not match or not (program := await self._store.operations.get(match[1])):
            raise build_unknown_token_error()
        if program.principal != caller.principal:
            raise Failure("FORBIDDEN", "`continuation_token` belongs to someone else's program.")
        return program, int(match[2])

    async def reserve_request_id(self, caller: Caller, request_id: str) -> bool:
        """Reserve `request_id` for a new program. Return False if it was cancelled already."""
        self._store.database.check_free_space(0, RETAINED_RESERVE_FRACTION)
        store = self._store.programs
        if await store.claim_request(request_id, caller.principal):
            return True
        record = await store.update_request(request_id, caller.principal)
        if record and record.cancelled and not record.operation_id:
            return False
        raise Failure("REQUEST_CONFLICT", "That request id was used before. Send a new one.")

    async def bind_request_id(self, program: OperationRecord, request_id: str) -> bool:
        """Make a cancellation of `request_id` cancel `program`. Return False if one came first."""
        store = self._store.programs
        await store.claim_request(request_id, program.principal)
        record = await store.update_request(request_id, program.principal, program.id)
        if not record or record.operation_id != program.id:
            raise Failure("BAD_REQUEST", "That request id belongs to another program.")
        if record.cancelled:
            await self._operations.cancel(program.id)
        return not record.cancelled

    async def cancel(self, caller: Caller, request_id: str) -> CancelAnswer:
        """Cancel the program of `request_id`, even if that request has not arrived yet."""
        store = self._store.programs
        await store.claim_request(request_id, caller.principal)
        if not (record := await store.update_request(request_id, caller.principal, cancel=True)):
            raise Failure("FORBIDDEN", "That request id is someone else's.")
        if record.operation_id:
            program = await self._store.operations.get(record.operation_id)
            if not program or (program.ended and program.status != "lost"):
                return CancelAnswer("already_completed")
            await self._operations.cancel(program.id)
        return CancelAnswer("cancellation_requested")

    async def wait_for_response(
        self, program: OperationRecord, round_number: int, timeout: float
    ) -> ProgramResponse | ErrorBody | None:
        """Return the calls of round `round_number`, or else the outcome of `program`.

        Return None if neither exists within `timeout` seconds.
        """
        watch = self._notifier.watch_operation(program.id)

        async def try_get_response() -> ProgramResponse | ErrorBody | None:
            try:
                return await self._get_response(program, round_number)
            except StoreError as error:
                schedule_recheck(watch, error)
                return None

        return await wait_until(watch, try_get_response, timeout)

    async def _get_response(
        self, program: OperationRecord, round_number: int
    ) -> ProgramResponse | ErrorBody | None:
        program = await self._operations.refresh(program)
        if round_ := await self._store.programs.get_round(program.id, round_number):
            # The caller must not run tools for a program that cannot use their results.
            is_active = not program.ended and not program.cancel_requested
            if round_.digest != ABANDONED and (round_.digest or is_active):
                await self._operations.unbind_from_request(program)
                token = f"{program.id}.{round_number}"
                return ToolCallRequired(derive_session_id(program), token, decode_calls(round_))
        if program.error:
            return msgspec.json.decode(program.error, type=ErrorBody)
        if program.result:
            result = msgspec.json.decode(program.result, type=CommandResult)
            return await self._build_final_response(program, result)
        return None

    async def _build_final_response(
        self, program: OperationRecord, result: CommandResult
    ) -> ProgramResponse:
        stderr = result.stderr
        if result.truncated:
            stderr += f"\nworkbridge: the output was cut; `workbridge logs {program.id}` has more\n"
        if result.exit_code == 0 and not result.timed_out:
            return await self.artifacts.build_completed_response(program, result.stdout, stderr)
        if program.status == "cancelled":
            error = CANCELLED_ERROR
        elif result.timed_out:
            error = "Time limit exceeded"
        elif result.exit_code is None:
            error = FAILED_ERROR
            stderr += f"workbridge: the program was ended by {result.signal}\n"
        else:
            error = f"Sandbox exited with code {result.exit_code}"
        return ProgramFailed(derive_session_id(program), error, result.stdout, stderr)

    async def delete_expired(self) -> None:
        await self._store.programs.delete_expired_rows(
            clock.get_time() - self._settings.limits.retention_ms / 1000
        )

"""Creates an operation exactly once, and cancels it if the caller is interrupted."""

import math
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from workbridge.client.errors import BAD_ANSWER, NotStarted, OutcomeUnknown, WorkbridgeError
from workbridge.client.operation import AsyncOperation, try_cancel_operation
from workbridge.client.results import get_result
from workbridge.client.session import GatewayCall, GatewaySession
from workbridge.client.transport import HttpResponse
from workbridge.protocol.api.documents import (
    CHANGES_HEADER,
    IDEMPOTENCY_HEADER,
    OPERATION_ID_HEADER,
    QUEUE_WAIT_HEADER,
    OperationDocument,
)
from workbridge.protocol.link.command_io import CLOSED_CODE
from workbridge.protocol.results import ChangeCounts, Result

# An operation that ends within this many seconds needs only one round trip.
INLINE_WAIT_SECONDS = 10


def convert_to_milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


class OperationSubmission:
    """One request that has effects. All its attempts have the same idempotency key.

    If the gateway's disk is too full to store a key that the caller did not choose, the request is
    sent without one, at most once. It may be the command that frees the disk.
    """

    def __init__(
        self,
        session: GatewaySession,
        body: bytes,
        idempotency_key: str | None,
        queue_timeout: float | None,
        streamed_input: bytes = b"",
    ) -> None:
        """`streamed_input` is written to the operation's stdin, which is then closed."""
        self._streamed_input = streamed_input
        self._session = session
        self._is_key_required = bool(idempotency_key)
        self._headers = {IDEMPOTENCY_HEADER: idempotency_key or os.urandom(16).hex()}
        if queue_timeout is not None:
            self._headers[QUEUE_WAIT_HEADER] = str(convert_to_milliseconds(queue_timeout))
        self._call = GatewayCall(method="POST", route="execute", body=body, has_effects=True)
        self._operation_id: str | None = None

    async def start_operation(self) -> AsyncOperation:
        """Return the operation as soon as the gateway has accepted it."""
        async with self._cancel_on_interrupt():
            operation, _ = await self._send_request(self._session, wait_seconds=0)
            await self._write_input(operation)
        return operation

    async def run_operation[R: Result](
        self, result_type: type[R]
    ) -> tuple[str, R, ChangeCounts | None]:
        """Wait until the operation ends, and return its id, its result and its changes."""
        async with self._cancel_on_interrupt():
            wait_seconds = 0 if self._streamed_input else INLINE_WAIT_SECONDS
            operation, response = await self._send_request(self._session, wait_seconds)
            await self._write_input(operation)
            if response.status == 200:
                header = response.get_header(CHANGES_HEADER)
                changes = msgspec.json.decode(header, type=ChangeCounts) if header else None
                return operation.id, self._call.decode_response(response, result_type), changes
            document = await operation.join()
        result = get_result(document)
        assert isinstance(result, result_type)
        return operation.id, result, document.changes

    async def _write_input(self, operation: AsyncOperation) -> None:
        try:
            if self._streamed_input:
                # A fixed key, so that a repeated call with the idempotency key adds no input.
                await operation._create_writer("").write(self._streamed_input, end=True)
        except WorkbridgeError as error:
            if error.code != CLOSED_CODE:  # A command need not read its input.
                raise

    async def _send_request(
        self, session: GatewaySession, wait_seconds: int
    ) -> tuple[AsyncOperation, HttpResponse]:
        call = self._call
        call.headers = {**self._headers, "Prefer": f"respond-async, wait={wait_seconds}"}
        call.server_wait = wait_seconds
        try:
            response = await session.send(call)
            if response.status == 202:
                self._operation_id = call.decode_response(response, OperationDocument).operation_id
            else:
                self._operation_id = response.get_header(OPERATION_ID_HEADER)
            if not self._operation_id:
                message = "The response has no operation id"
                raise call.classify_error(WorkbridgeError(message, BAD_ANSWER))
        except OutcomeUnknown as error:
            error.idempotency_key = self._headers.get(IDEMPOTENCY_HEADER)
            raise
        except NotStarted as error:
            if error.code != "KEY_UNAVAILABLE" or self._is_key_required or not call.is_idempotent:
                raise
            del self._headers[IDEMPOTENCY_HEADER]
            call.is_idempotent = False
            return await self._send_request(session, wait_seconds)
        return AsyncOperation(session, self._operation_id), response

    @asynccontextmanager
    async def _cancel_on_interrupt(self) -> AsyncIterator[None]:
        try:
            yield
        except Exception, GeneratorExit:
            raise
        except BaseException:  # KeyboardInterrupt, SystemExit or CancelledError
            if self._call.may_have_arrived:
                await self._session.transport.run_shielded(self._cancel_operation())
            raise

    async def _cancel_operation(self) -> None:
        # A call without a key is cancelled by its disconnection, until its 202 is sent.
        if not self._operation_id and (key := self._headers.get(IDEMPOTENCY_HEADER)):
            # Resending the request with its idempotency key is the only way to get the id.
            target = f"the call with idempotency key {key}"
            with self._session.guard_cancellation(target) as cancel_session:
                await self._send_request(cancel_session, wait_seconds=0)
        if self._operation_id:
            await try_cancel_operation(self._session, self._operation_id)

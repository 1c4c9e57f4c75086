"""Serves the RPC requests that a worker sends on behalf of its running operations."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from workbridge import logs
from workbridge.gateway.dispatch.waiting import retry_store_call
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.frames import ErrorInfo, Frame, RpcRequest, RpcResponse
from workbridge.tasks import BackgroundTasks

type RpcHandler = Callable[[OperationRecord, bytes], Awaitable[bytes]]
"""Maps the calling operation and a request's payload to the response's payload.

It must be idempotent: a request is repeated after a store error or a reconnection.
"""

MAX_OPEN_REQUESTS = 256


class RpcServer:
    def __init__(
        self, handler: RpcHandler, send: Callable[[Frame], None], tasks: BackgroundTasks
    ) -> None:
        self._handler = handler
        self._send = send
        self._tasks = tasks
        self._open_requests: dict[str, dict[int, asyncio.Task[None]]] = {}
        """By operation id and request number."""

    def start_request(self, operation: OperationRecord, request: RpcRequest) -> None:
        """Serve `request` in the background, unless the same request is being served."""
        open_requests = self._open_requests.setdefault(operation.id, {})
        if len(open_requests) >= MAX_OPEN_REQUESTS:
            message = f"A command may have {MAX_OPEN_REQUESTS} requests open at once."
            error = ErrorInfo("REQUEST_TOO_LARGE", message)
            self._send(RpcResponse(request.id, request.number, error=error))
        elif request.number not in open_requests:
            task = self._tasks.spawn(self._serve_request(operation, request))
            open_requests[request.number] = task
            task.add_done_callback(lambda _: open_requests.pop(request.number))

    def cancel_request(self, operation_id: str, request_number: int) -> None:
        if task := self._open_requests.get(operation_id, {}).get(request_number):
            task.cancel()

    def cancel_all(self, operation_id: str) -> None:
        for task in self._open_requests.pop(operation_id, {}).values():
            task.cancel()

    async def _serve_request(self, operation: OperationRecord, request: RpcRequest) -> None:
        response = RpcResponse(request.id, request.number)
        try:
            response.payload = await retry_store_call(
                lambda: self._handler(operation, request.payload)
            )
        except Failure as failure:
            response.error = ErrorInfo.from_failure(failure)
        except Exception as error:
            cause = type(error).__name__
            logs.log_event("question_failed", logging.ERROR, id=request.id, cause=cause)
            response.error = ErrorInfo("OUTCOME_UNKNOWN", "The gateway had an internal error.")
        self._send(response)

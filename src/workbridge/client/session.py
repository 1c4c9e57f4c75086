"""Sends a request to the gateway with retries, and classifies a failure by its possible effects.

A request is safe to retry if it has no effect, is idempotent, or has an idempotency key. The
difficult part is the exception to raise after the last attempt. An error response applies only to
its own attempt, so `NotStarted` is raised only if no earlier attempt can have arrived.
"""

import posixpath
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from urllib.parse import urlencode
lazy import logging

import msgspec

from workbridge.client.address import GatewayAddress, read_local_url, resolve_address
from workbridge.client.errors import (
    BAD_ANSWER,
    GATEWAY_UNREACHABLE,
    NotStarted,
    OutcomeUnknown,
    WorkbridgeError,
    build_error,
)
from workbridge.client.transport import HttpRequest, HttpResponse, NoResponseError, Transport
from workbridge.protocol.api.documents import OPERATION_ID_HEADER, WORKER_HEADER
from workbridge.protocol.errors import ErrorBody

RECONNECT_TIMEOUT_SECONDS = 60.0
# A gateway that has never responded is more likely absent than restarting.
FIRST_CONNECT_TIMEOUT_SECONDS = 3.0
# Added to a call's `server_wait` to give its read timeout.
READ_GRACE_SECONDS = 15.0
INITIAL_BACKOFF_SECONDS = 0.02
MAX_BACKOFF_SECONDS = 1.0


@dataclass(kw_only=True)
class GatewayCall:
    """One logical request, and the state that its attempts share."""

    method: str = "GET"
    route: str
    """Relative to `/v1/workspace-tools`, or to `/v1` if it starts with a slash."""
    query: Mapping[str, object] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | None = None
    server_wait: float = 0
    """The number of seconds for which the gateway may delay its response."""
    has_effects: bool = False
    is_idempotent: bool = True
    """If not, it is never sent again once it may have arrived."""
    operation_id: str | None = None
    """The existing operation that the call is about. A failed call does not imply its outcome."""
    may_have_arrived: bool = False
    """Whether an attempt is in progress, or has ended without a definite response."""

    def classify_error(self, error: WorkbridgeError) -> WorkbridgeError:
        """Return the exception for the whole call, given the `error` of its last attempt."""
        if self.operation_id:
            return OutcomeUnknown(str(error), error.code, operation_id=self.operation_id)
        if self.has_effects and self.may_have_arrived:
            return OutcomeUnknown(f"The call may have been accepted. {error}", error.code)
        return NotStarted(str(error), error.code, retryable=error.retryable)

    def decode_response[T](self, response: HttpResponse, body_type: type[T]) -> T:
        try:
            return msgspec.json.decode(response.body, type=body_type)
        except msgspec.DecodeError as error:
            message = f"The response is not from a gateway ({error})"
            raise self.classify_error(WorkbridgeError(message, BAD_ANSWER)) from error


@dataclass(kw_only=True)
class GatewaySession:
    """A client's transport, credentials and retry policy."""

    transport: Transport
    url: str | None
    token: str | None = field(repr=False)
    worker_id: str | None
    reconnect_timeout: float
    cancel_timeout: float
    """Replaces `reconnect_timeout` while the operation of an interrupted caller is cancelled."""
    on_retry: Callable[[WorkbridgeError], None] | None
    _address: GatewayAddress | None = field(default=None, init=False)
    _has_connected: bool = field(default=False, init=False)

    def get_address(self) -> GatewayAddress:
        address = self._address or resolve_address(self.url, self.token)
        self._address = address
        return address

    async def fetch[T](self, call: GatewayCall, body_type: type[T]) -> T:
        """Send `call`, and decode the response as `body_type`."""
        return call.decode_response(await self.send(call), body_type)

    async def send(self, call: GatewayCall) -> HttpResponse:
        """Return the first successful response, or raise `NotStarted` or `OutcomeUnknown`."""
        first_failure_time: float | None = None
        backoff_seconds = INITIAL_BACKOFF_SECONDS
        while True:
            try:
                return await self._send_once(call)
            except WorkbridgeError as error:
                if error.operation_id:  # the outcome of the operation itself, which is final
                    raise
                is_first_failure, now = first_failure_time is None, time.monotonic()
                first_failure_time = first_failure_time or now
                has_timed_out = now - first_failure_time >= self._get_reconnect_timeout(call)
                may_run_twice = call.may_have_arrived and not call.is_idempotent
                if has_timed_out or may_run_twice or not _is_transient(error):
                    raise call.classify_error(error) from error.__cause__
                if is_first_failure and self.on_retry:
                    self.on_retry(error)
            await self.transport.sleep(backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
            self._refresh_address()

    @contextmanager
    def guard_cancellation(self, target: str) -> Iterator[GatewaySession]:
        """Yield a session with which to cancel `target`, the work of an interrupted caller.

        That caller cannot receive an exception, so a failure is logged and suppressed. It is
        logged at the first retry, because the process may be killed before the last.
        """
        has_logged = False

        def log_failure(error: BaseException) -> None:
            nonlocal has_logged
            if not has_logged:
                has_logged = True
                logging.getLogger("workbridge").warning(
                    "The cancellation of %s is not confirmed, so it may still run: "
                    "check with `workbridge ops`. %s",
                    target,
                    error if isinstance(error, WorkbridgeError) else "No response was received.",
                )

        session = copy(self)
        session.reconnect_timeout, session.on_retry = self.cancel_timeout, log_failure
        try:
            yield session
        except NotStarted:
            pass  # nothing runs
        except WorkbridgeError as error:
            log_failure(error)
        except BaseException as error:
            log_failure(error)
            raise

    async def _send_once(self, call: GatewayCall) -> HttpResponse:
        request = self._build_http_request(call)
        earlier_may_have_arrived, call.may_have_arrived = call.may_have_arrived, True
        try:
            response = await self.transport.send(request)
        except NoResponseError as error:
            call.may_have_arrived = earlier_may_have_arrived or error.may_have_been_sent
            url = self.get_address().url
            message = f"Cannot reach the gateway at {url}: {error}"
            if url == read_local_url():
                message += ". Is `workbridge up` running?"
            raise WorkbridgeError(message, GATEWAY_UNREACHABLE, retryable=True) from error
        self._has_connected = True
        if response.status in (200, 202, 204):
            return response
        rejection = _decode_error(response, call)
        call.may_have_arrived = earlier_may_have_arrived or isinstance(rejection, OutcomeUnknown)
        raise rejection

    def _build_http_request(self, call: GatewayCall) -> HttpRequest:
        url, token = self.get_address()
        headers = {"Authorization": f"Bearer {token}", **call.headers}
        if call.body is not None:
            headers.setdefault("Content-Type", "application/json")
        if self.worker_id:
            headers[WORKER_HEADER] = self.worker_id
        query = urlencode({name: value for name, value in call.query.items() if value is not None})
        path = posixpath.join("/workspace-tools", call.route)
        url = f"{url}{path}{'?' if query else ''}{query}"
        read_timeout = call.server_wait + READ_GRACE_SECONDS
        return HttpRequest(call.method, url, headers, call.body, read_timeout)

    def _get_reconnect_timeout(self, call: GatewayCall) -> float:
        if self._has_connected or call.may_have_arrived:
            return self.reconnect_timeout
        return min(self.reconnect_timeout, FIRST_CONNECT_TIMEOUT_SECONDS)

    def _refresh_address(self) -> None:
        """Resolve the address again, because a local gateway may restart on another port."""
        with suppress(NotStarted):
            self._address = resolve_address(self.url, self.token)


def _decode_error(response: HttpResponse, call: GatewayCall) -> WorkbridgeError:
    try:
        body = msgspec.json.decode(response.body, type=ErrorBody)
    except msgspec.DecodeError:
        message = f"A server other than the gateway responded with HTTP {response.status}"
        if response.status >= 500 or response.status in (408, 429):
            return OutcomeUnknown(message, GATEWAY_UNREACHABLE, retryable=True)
        return NotStarted(f"{message}: check the URL and any proxy", BAD_ANSWER)
    return build_error(body, response.get_header(OPERATION_ID_HEADER) if call.has_effects else None)


def _is_transient(error: WorkbridgeError) -> bool:
    # The gateway has already waited a minute for a worker before it reports WORKER_OFFLINE.
    return isinstance(error, OutcomeUnknown) or (error.retryable and error.code != "WORKER_OFFLINE")

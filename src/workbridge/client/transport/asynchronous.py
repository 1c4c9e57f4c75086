"""The transport of `AsyncClient`, on aiohttp."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import nullcontext, suppress
from typing import Any

import aiohttp
from aiohttp import ClientSession, ClientTimeout, DummyCookieJar, TCPConnector

from workbridge.client.transport import (
    CONNECT_TIMEOUT_SECONDS,
    SEND_CHUNK_BYTES,
    HttpRequest,
    HttpResponse,
    NoResponseError,
    split_body,
)
from workbridge.client.transport.proxy import find_proxy
from workbridge.version import USER_AGENT_HEADER


class _TimedBody:
    """A body whose chunks restart `timeout`. aiohttp's own starts only after the last one."""

    def __init__(self, body: bytes, timeout_seconds: float) -> None:
        self.timeout = asyncio.timeout(None)
        self._body = body
        self._timeout_seconds = timeout_seconds

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        loop = asyncio.get_running_loop()
        with suppress(RuntimeError):  # The request has ended, and so has `timeout`.
            for chunk in split_body(self._body):
                self.timeout.reschedule(loop.time() + self._timeout_seconds)
                yield chunk
            self.timeout.reschedule(None)


class AiohttpTransport:
    def __init__(self) -> None:
        self._session: ClientSession | None = None
        self._cleanup_tasks: set[asyncio.Task[None]] = set()

    async def send(self, request: HttpRequest) -> HttpResponse:
        if self._session is None:
            # No limit: a long-poll occupies its connection, and must not delay a cancellation.
            self._session = ClientSession(
                connector=TCPConnector(limit=0),
                headers=USER_AGENT_HEADER,
                cookie_jar=DummyCookieJar(),
            )
        # Not `trust_env`, which would also take credentials for the gateway from ~/.netrc.
        proxy = find_proxy(request.url)
        body: bytes | _TimedBody | None = request.body
        request_headers, send_timeout = request.headers, None
        if request.body and (size := len(request.body)) > SEND_CHUNK_BYTES:
            body = _TimedBody(request.body, request.read_timeout)
            request_headers = {**request.headers, "Content-Length": str(size)}
            send_timeout = body.timeout
        try:
            async with (
                send_timeout or nullcontext(),
                self._session.request(
                    request.method,
                    request.url,
                    headers=request_headers,
                    data=body,
                    timeout=ClientTimeout(
                        connect=CONNECT_TIMEOUT_SECONDS, sock_read=request.read_timeout
                    ),
                    allow_redirects=False,
                    proxy=proxy.origin if proxy else None,
                    proxy_headers=proxy.headers if proxy else None,
                ) as response,
            ):
                headers = {name.lower(): value for name, value in response.headers.items()}
                return HttpResponse(response.status, headers, await response.read())
        except aiohttp.ClientHttpProxyError as error:
            raise NoResponseError(
                OSError(f"the proxy responded with HTTP {error.status}"), may_have_been_sent=False
            ) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NoResponseError(error, may_have_been_sent=False) from error
        except (aiohttp.ClientError, OSError) as error:
            raise NoResponseError(error, may_have_been_sent=True) from error

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def run_shielded(self, cleanup: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(cleanup)
        self._cleanup_tasks.add(task)
        task.add_done_callback(self._cleanup_tasks.discard)
        await asyncio.shield(task)

    async def close(self) -> None:
        try:
            # If this task is cancelled, `gather` cancels every cleanup and waits for all of them.
            await asyncio.gather(*self._cleanup_tasks, return_exceptions=True)
        finally:
            session, self._session = self._session, None
            if session is not None:
                await session.close()

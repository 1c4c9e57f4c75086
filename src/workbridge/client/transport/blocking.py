"""The transport of `Client`. Its coroutines block instead of suspending, so they need no loop.

It uses the standard library's HTTP client, which loads in a sixth of the time that aiohttp takes.
"""

import os
import selectors
import time
from collections import defaultdict, deque
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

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

# A NAT drops an idle connection without notifying either peer.
IDLE_TIMEOUT_SECONDS = 30

# Windows has no `poll`. Elsewhere, `select` fails for a descriptor above 1023.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

# Idle connections, with the time at which they became idle.
type ConnectionPool = deque[tuple[HTTPConnection, float]]


class BlockingTransport:
    def __init__(self) -> None:
        # Keyed by process id too, because a forked child must not share its parent's sockets.
        # A deque's `pop` and `append` are atomic, so threads need no lock.
        self._pools: defaultdict[tuple[int, str, str], ConnectionPool] = defaultdict(deque)

    async def send(self, request: HttpRequest) -> HttpResponse:
        return self.send_blocking(request)

    def send_blocking(self, request: HttpRequest) -> HttpResponse:
        """The synchronous form of `send`."""
        scheme, host, path, query, _ = urlsplit(request.url)
        pool = self._pools[os.getpid(), scheme, host]
        connection = _pop_open_connection(pool) or _open_connection(scheme, host)
        try:
            connection.sock.settimeout(request.read_timeout)
            target = f"{path}?{query}" if query else path
            # A server may reject a large body early; its response can still be read.
            with suppress(BrokenPipeError, ConnectionResetError):
                _write_request(connection, request, target)
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            body = response.read()
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError | HTTPException):
                raise NoResponseError(error, may_have_been_sent=True) from error
            raise
        if not response.will_close:
            pool.append((connection, time.monotonic()))
        return HttpResponse(response.status, headers, body)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def run_shielded(self, cleanup: Coroutine[Any, Any, None]) -> None:
        await cleanup

    async def close(self) -> None:
        self._close_pools()

    def __del__(self) -> None:
        self._close_pools()

    def _close_pools(self) -> None:
        pools, self._pools = self._pools, defaultdict(deque)
        for pool in list(pools.values()):
            with suppress(IndexError):
                while True:
                    pool.pop()[0].close()


def _write_request(connection: HTTPConnection, request: HttpRequest, target: str) -> None:
    headers = {**USER_AGENT_HEADER, **request.headers}
    body: bytes | Iterator[memoryview] | None = request.body
    if request.body and (size := len(request.body)) > SEND_CHUNK_BYTES:
        # A socket's timeout limits a whole `sendall`.
        body, headers["Content-Length"] = split_body(request.body), str(size)
    connection.request(request.method, target, body, headers)


def _pop_open_connection(pool: ConnectionPool) -> HTTPConnection | None:
    """Return an open connection. A write to a closed one would make the outcome unknown."""
    while True:
        try:
            connection, idle_since = pool.pop()
        except IndexError:
            return None
        with _Selector() as selector:
            selector.register(connection.sock, selectors.EVENT_READ)
            if time.monotonic() - idle_since < IDLE_TIMEOUT_SECONDS and not selector.select(0):
                return connection
        connection.close()


def _open_connection(scheme: str, host: str) -> HTTPConnection:
    connection_type = HTTPSConnection if scheme == "https" else HTTPConnection
    if proxy := find_proxy(f"{scheme}://{host}"):
        connection = connection_type(proxy.host, proxy.port, timeout=CONNECT_TIMEOUT_SECONDS)
        connection.set_tunnel(host, headers=proxy.headers)
    else:
        connection = connection_type(host, timeout=CONNECT_TIMEOUT_SECONDS)
    try:
        connection.connect()
    except (OSError, HTTPException, UnicodeError) as error:
        connection.close()
        raise NoResponseError(error, may_have_been_sent=False) from error
    return connection

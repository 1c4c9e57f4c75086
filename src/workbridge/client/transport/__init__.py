"""The interface for HTTP requests and sleeping: the only code that differs between the clients."""

from collections.abc import Coroutine, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

CONNECT_TIMEOUT_SECONDS = 10.0
# A larger body is sent in chunks, each with its own timeout, so that only a stalled upload fails.
SEND_CHUNK_BYTES = 2**18


class HttpRequest(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes | None
    read_timeout: float
    """The attempt fails after this many seconds without sending or receiving data."""


class HttpResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """The names are in lower case."""
    body: bytes

    def get_header(self, name: str) -> str | None:
        return self.headers.get(name.lower())


class NoResponseError(Exception):
    """No response was received. `may_have_been_sent` is false only if the request was not sent."""

    def __init__(self, cause: Exception, *, may_have_been_sent: bool) -> None:
        super().__init__(getattr(cause, "strerror", None) or str(cause) or "timed out")
        self.may_have_been_sent = may_have_been_sent


def split_body(body: bytes) -> Iterator[memoryview]:
    for start in range(0, len(body), SEND_CHUNK_BYTES):
        yield memoryview(body)[start : start + SEND_CHUNK_BYTES]


class Transport(Protocol):
    async def send(self, request: HttpRequest) -> HttpResponse:
        """Send `request` once. Raise `NoResponseError` if no response is received."""

    async def sleep(self, seconds: float) -> None: ...

    async def run_shielded(self, cleanup: Coroutine[Any, Any, None]) -> None:
        """Run `cleanup`. It continues even if the calling task is cancelled again."""

    async def close(self) -> None:
        """Wait for the pending cleanups, then close the connections."""

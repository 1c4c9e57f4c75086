"""The synchronous SDK: wrappers that run the asynchronous classes over a blocking transport.

That transport never suspends, so one `coroutine.send` runs a coroutine to completion. This needs no
event loop and no thread, works inside a running loop, and lets Ctrl-C raise KeyboardInterrupt as
usual. Every method copies the signature and the docstring of the coroutine that it runs.
"""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from functools import wraps
from typing import Any, Concatenate, Self

from workbridge.client.asynchronous import AsyncClient
from workbridge.client.errors import WorkbridgeError
from workbridge.client.operation import AsyncOperation
from workbridge.client.session import RECONNECT_TIMEOUT_SECONDS
from workbridge.client.transport import Transport
from workbridge.client.transport.blocking import BlockingTransport
from workbridge.client.workspace import AsyncWorkspace


class _SyncWrapper[A]:
    _inner: A

    @classmethod
    def _wrap(cls, inner: Any) -> Self:
        """`inner` is an `A`. With that annotation the class would not be covariant in `A`."""
        wrapper = cls.__new__(cls)
        wrapper._inner = inner
        return wrapper


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a blocking call tried to suspend")


def _iterate_generator[T](items: AsyncGenerator[T]) -> Generator[T]:
    try:
        while True:
            yield run_coroutine(items.__anext__())
    except StopAsyncIteration:
        return
    finally:
        run_coroutine(items.aclose())


def _wrap_method[A, **P, T, U](
    method: Callable[Concatenate[A, P], T], convert: Callable[[T], U]
) -> Callable[Concatenate[_SyncWrapper[A], P], U]:
    def call_method(self: _SyncWrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> U:
        return convert(method(self._inner, *args, **kwargs))

    wraps(method)(call_method)
    return call_method


def _wrap_coroutine[A, **P, T](
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_SyncWrapper[A], P], T]:
    return _wrap_method(method, run_coroutine)


def _wrap_generator[A, **P, T](
    method: Callable[Concatenate[A, P], AsyncGenerator[T]],
) -> Callable[Concatenate[_SyncWrapper[A], P], Generator[T]]:
    return _wrap_method(method, _iterate_generator)


class Operation(_SyncWrapper[AsyncOperation]):
    """A queued, running or finished operation."""

    poll = _wrap_coroutine(AsyncOperation.poll)
    join = _wrap_coroutine(AsyncOperation.join)
    wait = _wrap_coroutine(AsyncOperation.wait)
    stream = _wrap_generator(AsyncOperation.stream)
    output = _wrap_coroutine(AsyncOperation.output)
    cancel = _wrap_coroutine(AsyncOperation.cancel)
    write = _wrap_coroutine(AsyncOperation.write)
    close_stdin = _wrap_coroutine(AsyncOperation.close_stdin)
    resize = _wrap_coroutine(AsyncOperation.resize)

    @property
    def id(self) -> str:
        return self._inner.id

    def __repr__(self) -> str:
        return f"Operation({self.id!r})"


def _start_operation(coroutine: Coroutine[Any, Any, AsyncOperation]) -> Operation:
    return Operation._wrap(run_coroutine(coroutine))


class Workspace(_SyncWrapper[AsyncWorkspace]):
    """A directory that a worker serves. Paths are relative to it, and times are in seconds."""

    run = _wrap_coroutine(AsyncWorkspace.run)
    start = _wrap_method(AsyncWorkspace.start, _start_operation)
    read_file = _wrap_coroutine(AsyncWorkspace.read_file)
    search_text = _wrap_coroutine(AsyncWorkspace.search_text)
    list_files = _wrap_coroutine(AsyncWorkspace.list_files)
    walk = _wrap_generator(AsyncWorkspace.walk)
    write_file = _wrap_coroutine(AsyncWorkspace.write_file)
    import_file = _wrap_coroutine(AsyncWorkspace.import_file)
    read_bytes = _wrap_coroutine(AsyncWorkspace.read_bytes)
    write_bytes = _wrap_coroutine(AsyncWorkspace.write_bytes)
    list_ports = _wrap_coroutine(AsyncWorkspace.list_ports)
    edit_file = _wrap_coroutine(AsyncWorkspace.edit_file)
    preview_edit = _wrap_coroutine(AsyncWorkspace.preview_edit)
    list_changes = _wrap_coroutine(AsyncWorkspace.list_changes)
    diff = _wrap_coroutine(AsyncWorkspace.diff)
    undo = _wrap_coroutine(AsyncWorkspace.undo)

    @property
    def id(self) -> str | None:
        """None until the first call, if the workspace id was omitted."""
        return self._inner.id

    def __repr__(self) -> str:
        return f"Workspace({self.id!r})"


class _BlockingAsyncClient(AsyncClient):
    @staticmethod
    def _create_transport() -> Transport:
        return BlockingTransport()


class Client(_SyncWrapper[AsyncClient]):
    """A connection to a gateway. Threads may share it.

    `url` and `token` default to WORKBRIDGE_URL and WORKBRIDGE_TOKEN, and then to the gateway that
    `workbridge up` started on this machine. The other arguments are as for `AsyncClient`.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        worker_id: str | None = None,
        reconnect_timeout: float = RECONNECT_TIMEOUT_SECONDS,
        on_retry: Callable[[WorkbridgeError], None] | None = None,
    ) -> None:
        self._inner = _BlockingAsyncClient(
            url, token, worker_id=worker_id, reconnect_timeout=reconnect_timeout, on_retry=on_retry
        )

    workspace = _wrap_method(AsyncClient.workspace, Workspace._wrap)
    operation = _wrap_method(AsyncClient.operation, Operation._wrap)
    workspaces = _wrap_coroutine(AsyncClient.workspaces)
    operations = _wrap_generator(AsyncClient.operations)
    capabilities = _wrap_coroutine(AsyncClient.capabilities)
    close = _wrap_coroutine(AsyncClient.close)

    @property
    def url(self) -> str:
        return self._inner.url

    def with_token(self, token: str) -> Self:
        """Return a client that authenticates with `token` and shares this client's connections."""
        return self._wrap(self._inner.with_token(token))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

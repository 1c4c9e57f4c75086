"""The worker's endpoints of streams. They outlive links, so that their clients can resume them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import msgspec

from workbridge import logs
from workbridge.limits.connections import SHARE_RATIO
from workbridge.limits.overloads import report_overload
from workbridge.link.connection import Link
from workbridge.link.stream import Stream, build_stream_error
from workbridge.protocol.errors import Failure
from workbridge.protocol.link import frames
from workbridge.protocol.link.streams import (
    RESUME_TIMEOUT_SECONDS,
    STREAMS_FEATURE,
    MessageType,
    OperationTarget,
    StreamTarget,
    encode_reset,
)
from workbridge.tasks import BackgroundTasks, wait_for_first

MAX_STREAMS_PER_PRINCIPAL = 256
MAX_STREAMS = 1024
OPERATION_ENDED_CODE = "REQUEST_CONFLICT"


class StreamCaller(NamedTuple):
    """Who opened a stream, according to the gateway."""

    principal: str
    owner: bool


type StreamHandler[T] = Callable[[Stream, T, StreamCaller], Awaitable[None]]
"""Serves one stream. A return ends it and an exception fails it. Cancelled if the stream fails."""


@dataclass(eq=False)
class _ServedStream:
    open_frame: frames.StreamOpen
    stream: Stream = field(default_factory=Stream)
    connection_id: str | None = None
    expiry_timer: asyncio.TimerHandle | None = None


class StreamServer:
    def __init__(self) -> None:
        self.features = {STREAMS_FEATURE}
        """Added to the worker's offer. `register` adds its target's feature."""
        self._handlers: dict[tuple[str, str], tuple[type[StreamTarget], StreamHandler[Any]]] = {}
        """By target name and operation id. The id is empty for a target of the worker itself."""
        self._link: Link[frames.ToWorker] | None = None
        self._by_key: dict[tuple[str, str], _ServedStream] = {}
        self._by_connection_id: dict[str, _ServedStream] = {}
        self._waiting: dict[str, list[frames.StreamFrame]] = {}
        """The frames of each connection whose operation has not bound its target yet."""
        self._active_counts: Counter[str] = Counter()
        self._tasks = BackgroundTasks()

    def register[T: StreamTarget](self, target_type: type[T], handler: StreamHandler[T]) -> None:
        """Serve every stream to a `target_type`. `handler` must check what its caller may reach."""
        self._handlers[target_type.get_name(), ""] = target_type, handler
        self.features.add(target_type.feature)

    @contextmanager
    def bind[T: OperationTarget](
        self, operation_id: str, target_type: type[T], handler: StreamHandler[T]
    ) -> Iterator[None]:
        """Accept streams to the `target_type` of one operation. Open ones outlive the block."""
        handler_key = target_type.get_name(), operation_id
        self._handlers[handler_key] = target_type, handler
        try:
            for connection_id, (open_frame, *_) in list(self._waiting.items()):
                assert isinstance(open_frame, frames.StreamOpen)
                if (open_frame.target_name, open_frame.operation_id) == handler_key:
                    for frame in self._waiting.pop(connection_id):
                        self.handle_frame(frame)
            yield
        finally:
            del self._handlers[handler_key]

    def set_link(self, link: Link[frames.ToWorker] | None) -> None:
        self._link = link
        self._waiting.clear()
        for served in list(self._by_connection_id.values()):
            self._detach(served)

    def handle_frame(self, frame: frames.StreamFrame) -> None:
        served = self._by_connection_id.get(frame.id)
        match frame:
            case frames.StreamMessage() if served:
                served.stream.handle_message(frame.message)
            case frames.StreamMessage() if waiting_frames := self._waiting.get(frame.id):
                if len(waiting_frames) == 1 and frame.message[:1] == bytes([MessageType.SYNC]):
                    waiting_frames.append(frame)
                else:
                    self._reject(frame.id, build_stream_error("it was used before it was open"))
            case frames.StreamOpen() if not frame.operation_ended:
                self._open(frame)
            case frames.StreamOpen() if frame.id in self._waiting:
                message = f"Operation {frame.operation_id} has ended."
                self._reject(frame.id, Failure(OPERATION_ENDED_CODE, message))
            case frames.StreamClose():
                self._waiting.pop(frame.id, None)
                if served:
                    self._detach(served)

    async def close(self) -> None:
        await self._tasks.close()

    def _open(self, frame: frames.StreamOpen) -> None:
        try:
            if served := self._by_key.get((frame.principal, frame.key)):
                if served.open_frame.target != frame.target:
                    raise Failure("BAD_REQUEST", "That `stream` key belongs to another target.")
                self._attach(served, frame.id)
            elif frame.resume:
                raise build_stream_error(
                    f"the worker restarted, or had no connection for {RESUME_TIMEOUT_SECONDS:g} s"
                )
            elif entry := self._handlers.get((frame.target_name, frame.operation_id)):
                self._start_stream(frame, *entry)
            elif frame.operation_id:
                self._check_capacity(frame.principal)
                self._waiting[frame.id] = [frame]
            else:
                raise Failure("WORKER_MISMATCH", f"The worker serves no `{frame.target_name}`.")
        except Failure as failure:
            self._reject(frame.id, failure)

    def _check_capacity(self, principal: str) -> None:
        """Streams that wait for their operation count too."""
        open_frames = (cast(frames.StreamOpen, first) for first, *_ in self._waiting.values())
        own_count = self._active_counts[principal]
        own_count += sum(frame.principal == principal for frame in open_frames)
        total_count = self._active_counts.total() + len(self._waiting)
        if own_count >= min(MAX_STREAMS_PER_PRINCIPAL, SHARE_RATIO * (MAX_STREAMS - total_count)):
            cause = f"The caller has {own_count} of the {total_count} streams open on the worker."
            report_overload("streams", cause)
            raise Failure("WORKER_QUEUE_FULL", cause)

    def _start_stream(
        self, frame: frames.StreamOpen, target_type: type[StreamTarget], handler: StreamHandler[Any]
    ) -> None:
        self._check_capacity(frame.principal)
        try:
            target = msgspec.msgpack.decode(frame.target, type=target_type)
        except (ValueError, RecursionError) as error:
            raise Failure("WORKER_MISMATCH", f"The worker is too old for this: {error}") from None
        served = _ServedStream(frame)
        if frame.key:
            self._by_key[frame.principal, frame.key] = served
        self._attach(served, frame.id)
        self._active_counts[frame.principal] += 1
        caller = StreamCaller(frame.principal, frame.owner)
        self._tasks.spawn(self._run_handler(served.stream, handler, target, caller))

    async def _run_handler(
        self, stream: Stream, handler: StreamHandler[Any], target: Any, caller: StreamCaller
    ) -> None:
        async def serve() -> None:
            await handler(stream, target, caller)
            await stream.finish()

        failure = build_stream_error("the worker's endpoint has closed")
        try:
            await wait_for_first(serve(), stream.wait_for_failure())
        except Failure as error:
            failure = error
        except OSError as error:
            failure = build_stream_error(error.strerror or type(error).__name__)
        except Exception:
            logs.logger.exception("stream handler failed")
        finally:
            stream.abort(failure)
            stream.release_references()  # It is kept for a resumption, and counts toward no limit.
            self._active_counts -= Counter([caller.principal])

    def _attach(self, served: _ServedStream, connection_id: str) -> None:
        link = self._link
        assert link
        if served.connection_id:  # The client has abandoned that connection.
            del self._by_connection_id[served.connection_id]
            link.send(frames.StreamClose(served.connection_id))
        if served.expiry_timer:
            served.expiry_timer.cancel()
        served.connection_id, self._by_connection_id[connection_id] = connection_id, served
        served.stream.attach(lambda body: link.send(frames.StreamMessage(connection_id, body)))

    def _detach(self, served: _ServedStream) -> None:
        assert served.connection_id
        del self._by_connection_id[served.connection_id]
        served.connection_id = None
        served.stream.detach()
        if served.open_frame.key:
            # A complete stream is kept too, since its client may lack the last `ACK`.
            served.expiry_timer = asyncio.get_running_loop().call_later(
                RESUME_TIMEOUT_SECONDS, self._expire, served
            )
        else:
            self._expire(served)

    def _expire(self, served: _ServedStream) -> None:
        self._by_key.pop((served.open_frame.principal, served.open_frame.key), None)
        served.stream.abort(build_stream_error("its client disconnected"))

    def _reject(self, connection_id: str, failure: Failure) -> None:
        assert self._link
        self._waiting.pop(connection_id, None)
        self._link.send(frames.StreamMessage(connection_id, encode_reset(failure)))
        self._link.send(frames.StreamClose(connection_id))

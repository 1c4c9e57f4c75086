"""Connects the worker to its gateway, and reconnects with backoff whenever the link closes."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Protocol

import aiohttp
import msgspec

from workbridge import logs
from workbridge.clock import get_boottime
from workbridge.link.connection import (
    HANDSHAKE_TIMEOUT,
    MAX_MESSAGE_BYTES,
    Link,
    LinkClosedError,
    LinkSocket,
)
from workbridge.protocol.fields import MIB
from workbridge.protocol.link import frames
from workbridge.protocol.link.offer import Offer
from workbridge.state import SetupError
from workbridge.upstream import is_loopback
from workbridge.version import USER_AGENT_HEADER
from workbridge.worker.link.identity import Identity
from workbridge.worker.link.session import LinkSession
from workbridge.worker.link.streams import StreamServer

MIN_BACKOFF_SECONDS = 0.05
# The gateway waits longer than this for a worker before it reports an outcome as unknown.
MAX_BACKOFF_SECONDS = 5.0
# The limit on fragments of frames that have not been received completely.
MAX_REASSEMBLY_BYTES = 1024 * MIB

type SocketFactory = Callable[[], AbstractAsyncContextManager[LinkSocket]]
type OperationControlFrame = frames.Start | frames.Cancel | frames.RpcResponse | frames.ResultsAck


class WorkerRejectedError(SetupError):
    """The gateway has rejected this worker permanently, so reconnecting is pointless."""


class SessionHandler(Protocol):
    """What a connection needs from the component that runs operations."""

    @property
    def incarnation(self) -> str:
        """The value of `Hello.incarnation`."""

    def list_retained(self) -> list[frames.RetainedOperation]:
        """Return the value of `Hello.retained`."""

    def attach_session(self, session: LinkSession) -> None:
        """Called after every handshake, before any frame is handled."""

    def detach_session(self) -> None:
        """Called when the attached session's link has closed."""

    def handle_frame(self, frame: OperationControlFrame) -> None: ...


def create_http_session(url: str) -> aiohttp.ClientSession:
    """Return a session for `url`. It uses the proxy variables, unless `url` is on the loopback."""
    timeout = aiohttp.ClientTimeout(total=HANDSHAKE_TIMEOUT)
    return aiohttp.ClientSession(
        trust_env=not is_loopback(url), timeout=timeout, headers=USER_AGENT_HEADER
    )


@asynccontextmanager
async def _open_websocket(url: str) -> AsyncIterator[LinkSocket]:
    # Closing `http` closes the TCP connection, so two links are never open at once.
    async with AsyncExitStack() as final_cleanup, create_http_session(url) as http:
        socket = await http.ws_connect(url + frames.LINK_PATH, max_msg_size=MAX_MESSAGE_BYTES)
        # While `http` is open, `socket.close` would wait for the peer's close frame.
        final_cleanup.push_async_callback(socket.close)
        yield socket


class GatewayConnection:
    def __init__(
        self,
        identity: Identity,
        handler: SessionHandler,
        get_offer: Callable[[], Offer],
        streams: StreamServer | None = None,
    ) -> None:
        self.connected = asyncio.Event()
        """Set while a link is established."""
        self.open_socket: SocketFactory = lambda: _open_websocket(identity.url)
        """Connects to the gateway. `up` replaces it, as its gateway is in the same process."""
        self._identity = identity
        self._handler = handler
        self._get_base_offer = get_offer
        self._streams = streams or StreamServer()
        self._sent_offer: Offer | None = None
        self._link: Link[frames.ToWorker] | None = None
        self._rejection_reason: str | None = None
        self._first_rejected_at: float | None = None

    def _get_offer(self) -> Offer:
        offer = self._get_base_offer()
        features = tuple(sorted(self._streams.features.union(offer.features)))
        return msgspec.structs.replace(offer, features=features)

    def send_offer_if_changed(self) -> None:
        if self._link and (offer := self._get_offer()) != self._sent_offer:
            self._sent_offer = offer
            self._link.send(frames.OfferChanged(offer))

    async def run_forever(self) -> None:
        """Connect and reconnect until cancelled. Raises `WorkerRejectedError`."""
        backoff, previous_reason = MIN_BACKOFF_SECONDS, ""
        while True:
            started_at = time.monotonic()
            try:
                reason = await self._run_link()
            except (LinkClosedError, aiohttp.ClientError, OSError) as error:
                reason = str(error) or f"no response from the gateway in {HANDSHAKE_TIMEOUT} s"
            if self._rejection_reason:
                raise WorkerRejectedError(
                    f"The gateway rejected this worker: {self._rejection_reason}."
                )
            if self.connected.is_set() or reason != previous_reason:
                logs.log_event("gateway_lost", logging.WARNING, reason=reason)
            if self.connected.is_set() and time.monotonic() - started_at > backoff:
                backoff = MIN_BACKOFF_SECONDS
            self.connected.clear()
            await asyncio.sleep(random.uniform(backoff / 2, backoff))
            backoff, previous_reason = min(backoff * 1.5, MAX_BACKOFF_SECONDS), reason

    async def _run_link(self) -> str:
        """Open one link, handle its frames until it closes, and return why it closed."""
        async with self.open_socket() as socket:
            link: Link[frames.ToWorker] = Link(socket, frames.ToWorker, MAX_REASSEMBLY_BYTES)
            session = await self._perform_handshake(link)
            self._link = link
            try:
                self._handler.attach_session(session)
                self._streams.set_link(link)
                self.send_offer_if_changed()
                self.connected.set()
                logs.log_event(
                    "connected", worker=self._identity.worker_id, epoch=session.hello_ack.epoch
                )
                return await link.run(self._handle_frame, session.ping_interval)
            finally:
                self._link = None
                session.tasks.cancel()
                self._streams.set_link(None)
                self._handler.detach_session()

    async def _perform_handshake(self, link: Link[frames.ToWorker]) -> LinkSession:
        challenge: frames.Challenge = await link.receive_handshake(frames.Challenge)
        identity, self._sent_offer = self._identity, self._get_offer()
        await link.send_handshake(
            frames.Hello(
                frames.LINK_VERSION,
                identity.worker_id,
                identity.sign(frames.build_challenge_message(identity.worker_id, challenge.nonce)),
                self._handler.incarnation,
                get_boottime(),
                self._sent_offer,
                self._handler.list_retained(),
            )
        )
        response = await link.receive_handshake(frames.HelloAck | frames.Disconnect)
        if isinstance(response, frames.Disconnect):
            self._handle_frame(response)  # Raises LinkClosedError.
        self._first_rejected_at = None
        return LinkSession(link, response, challenge.ping_interval)

    def _handle_frame(self, frame: frames.ToWorker) -> None:
        if isinstance(frame, frames.Disconnect):
            self._rejection_reason = frame.reason if self._is_permanent(frame) else None
            raise LinkClosedError(frame.reason)
        if isinstance(frame, frames.StreamFrame):
            self._streams.handle_frame(frame)
        else:
            self._handler.handle_frame(frame)

    def _is_permanent(self, disconnect: frames.Disconnect) -> bool:
        """Whether `disconnect` is final, or has been repeated for its `final_after` seconds."""
        if disconnect.final_after is None:
            self._first_rejected_at = None
            return disconnect.final
        self._first_rejected_at = self._first_rejected_at or time.monotonic()
        return time.monotonic() - self._first_rejected_at > disconnect.final_after

"""One end of the WebSocket between a gateway and a worker.

All operations share one TCP connection, so a large frame would delay every frame behind it. Large
frames and output are therefore split into fragments. Each operation has its own send queue, the
queues are served round-robin, and fragments are sent only while the peer has granted credit. A
small frame bypasses the send queues, unless its own operation has fragments waiting.

One WebSocket message is a MessagePack array of *packets*. A packet is either a protocol frame or
one of this module's control frames.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Buffer, Callable
from functools import cache
from typing import Annotated, Any

import aiohttp
import msgspec
from aiohttp import web

from workbridge.clock import get_boottime
from workbridge.link.memory_socket import MemorySocket
from workbridge.protocol.fields import KIB, MIB
from workbridge.protocol.link.frames import (
    MAX_MISSED_PINGS,
    Frame,
    OperationFrame,
    OutputFrame,
    Ping,
    StreamFrame,
)
from workbridge.tasks import wait_for_first

FRAGMENT_BYTES = 256 * KIB
SMALL_FRAME_BYTES = 64 * KIB
# A stream's frame up to this size, such as a keystroke, bypasses the send queues.
SMALL_STREAM_FRAME_BYTES = 256
WINDOW_BYTES = 512 * KIB
# Each `Credit` costs both ends a wakeup. A receiver withholds less than this, which must leave the
# sender enough for a whole fragment.
CREDIT_BYTES = 192 * KIB
MAX_MESSAGE_BYTES = 2 * MIB
PACKETS_PER_MESSAGE = 16
MAX_SEND_QUEUES = 4096
# Reached only if the peer keeps sending requests and does not read the responses.
MAX_UNSENT_FRAMES = 65_536
HANDSHAKE_TIMEOUT = 15.0

type Socket = aiohttp.ClientWebSocketResponse[Any] | web.WebSocketResponse[Any]
type Packet = Frame | msgspec.Raw
type LinkSocket = Socket | MemorySocket
type FrameHandler[F] = Callable[[F], Awaitable[None] | None]

_encode = msgspec.msgpack.Encoder().encode


class LinkClosedError(Exception):
    """The link has closed. The message gives the reason."""


class Fragment(Frame, tag="Piece"):
    queue_id: Annotated[str, msgspec.Meta(max_length=64)] = msgspec.field(name="lane")
    data: memoryview
    last: bool


class Credit(Frame):
    """The receiver has consumed `size` bytes of fragments, so the sender may send that many."""

    size: int


class Probe(Frame):
    """Asks the peer for an `Echo`, during the handshake."""


class Echo(Frame):
    pass


@cache
def _get_decoder(value_type: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(value_type)


def _get_message_decoder(packet_type: Any) -> msgspec.msgpack.Decoder[Any]:
    return _get_decoder(list[packet_type])


def _decode(decoder: msgspec.msgpack.Decoder[Any], data: Buffer) -> Any:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LinkClosedError(f"the peer sent a malformed frame: {error}") from None


class Link[Incoming: Frame]:
    """Sends and receives frames on `socket`.

    `incoming_type` is the union of the frames that the peer may send after the handshake.
    `max_reassembly_bytes` bounds the fragments that are buffered for incomplete frames.
    """

    def __init__(self, socket: LinkSocket, incoming_type: Any, max_reassembly_bytes: int) -> None:
        self._socket = socket
        self._frame_decoder = _get_decoder(incoming_type)
        self._packet_type = incoming_type | Fragment | Credit | Ping
        self._close_reason: str | None = None
        self._last_received_at = get_boottime()
        self.peer_clock = 0.0
        """The peer's `get_boottime()` in its last ping."""

        self._unhandled_packets: deque[Any] = deque()
        self._reassembly_buffers: dict[str, bytearray] = {}
        self._free_reassembly_bytes = max_reassembly_bytes
        self._uncredited_bytes = 0

        self._small_packets: deque[msgspec.Raw] = deque()
        self._send_queues: dict[str, deque[memoryview]] = {}
        self._queue_emptied: dict[str, asyncio.Event] = {}
        self._queued_frame_count = 0
        self._send_credit = WINDOW_BYTES
        self._is_running = False
        self._is_writing = False
        self._writer: asyncio.Task[None] | None = None
        self._writer_stopped = asyncio.Event()

    async def send_handshake(self, frame: Frame) -> None:
        """Send one frame before `run` has started."""
        await self._send_packets([frame])

    async def receive_handshake(self, frame_type: Any) -> Any:
        """Receive one frame of `frame_type`. The packets that follow it are kept for `run`."""
        decoder = _get_message_decoder(frame_type | self._packet_type | Probe)
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                while True:
                    while not self._unhandled_packets:
                        self._unhandled_packets.extend(await self._receive_packets(decoder))
                    if isinstance(packet := self._unhandled_packets.popleft(), frame_type):
                        return packet
                    if isinstance(packet, Probe):
                        await self.send_handshake(Echo())
                    elif not isinstance(packet, Ping):
                        raise LinkClosedError("the peer skipped the handshake")
        except TimeoutError:
            raise LinkClosedError(
                f"the peer did not finish the handshake within {HANDSHAKE_TIMEOUT:g} s"
            ) from None

    async def probe(self) -> None:
        """Raise `LinkClosedError` unless the peer is still in the handshake on this connection."""
        await self.send_handshake(Probe())
        await self.receive_handshake(Echo)

    def send(self, frame: Frame) -> None:
        """Queue `frame` without blocking. The frames of one operation keep their order."""
        data = _encode(frame)
        if isinstance(frame, (OperationFrame, StreamFrame)) and (
            len(data) > SMALL_FRAME_BYTES
            or frame.id in self._send_queues
            or isinstance(frame, OutputFrame)
            or (isinstance(frame, StreamFrame) and len(data) > SMALL_STREAM_FRAME_BYTES)
        ):
            self._send_queues.setdefault(frame.id, deque()).append(memoryview(data))
            self._queued_frame_count += 1
            self._start_writer()
        else:
            self._small_packets.append(msgspec.Raw(data))
            self._start_writer(eager=True)

    async def wait_until_sent(self, operation_id: str) -> None:
        """Wait until the send queue of `operation_id` is empty."""
        if operation_id in self._send_queues:
            await self._queue_emptied.setdefault(operation_id, asyncio.Event()).wait()

    def close(self, reason: str) -> None:
        """Make `run` return `reason`, after it has sent the small frames that are queued."""
        self._close_reason = self._close_reason or reason
        self._start_writer()

    async def run(self, on_frame: FrameHandler[Incoming], ping_interval: float) -> str:
        """Exchange frames until the link closes, and return the reason.

        If `on_frame` returns an awaitable, reading pauses until that is done.
        """
        self._is_running = True
        self._start_writer()
        try:
            await wait_for_first(
                self._run_reader(on_frame),
                self._send_pings(ping_interval),
                self._writer_stopped.wait(),
            )
        except LinkClosedError as error:
            self._close_reason = self._close_reason or str(error)
        finally:
            self._is_running = False
            if self._writer:
                self._writer.cancel()
        return str(self._close_reason)

    async def _run_reader(self, on_frame: FrameHandler[Incoming]) -> None:
        decoder = _get_message_decoder(self._packet_type)
        packets = list(self._unhandled_packets)
        while True:
            for packet in packets:
                frame = self._handle_packet(packet)
                if frame is not None and (pending := on_frame(frame)) is not None:
                    await pending
                if self._uncredited_bytes >= CREDIT_BYTES:
                    self.send(Credit(self._uncredited_bytes))
                    self._uncredited_bytes = 0
                    await asyncio.sleep(0)  # Or a whole window would be read without yielding.
            if len(self._small_packets) + self._queued_frame_count > MAX_UNSENT_FRAMES:
                raise LinkClosedError(f"the peer left over {MAX_UNSENT_FRAMES} frames unread")
            packets = await self._receive_packets(decoder)

    def _handle_packet(self, packet: Any) -> Any:
        """Apply a control frame and return None, or return a complete protocol frame."""
        match packet:
            case Credit():
                self._send_credit += packet.size
                self._start_writer()
            case Ping():
                self.peer_clock = packet.clock
            case Fragment():
                return self._add_fragment(packet)
            case Probe() | Echo():
                raise LinkClosedError("the peer repeated the handshake")
            case _:
                return packet
        return None

    def _add_fragment(self, fragment: Fragment) -> Any:
        """Buffer `fragment`, and return the frame that it completes, if any."""
        self._uncredited_bytes += len(fragment.data)
        if fragment.last and fragment.queue_id not in self._reassembly_buffers:
            return _decode(self._frame_decoder, fragment.data)
        self._free_reassembly_bytes -= len(fragment.data)
        if self._free_reassembly_bytes < 0 or len(self._reassembly_buffers) > MAX_SEND_QUEUES:
            raise LinkClosedError("the peer exceeded the limit on incomplete frames")
        self._reassembly_buffers.setdefault(fragment.queue_id, bytearray()).extend(fragment.data)
        if not fragment.last:
            return None
        data = self._reassembly_buffers.pop(fragment.queue_id)
        self._free_reassembly_bytes += len(data)
        return _decode(self._frame_decoder, data)

    def _start_writer(self, eager: bool = False) -> None:
        """Start a task that empties the queues, unless one is running.

        An `eager` task writes before this returns, which saves a small frame one loop iteration.
        """
        if self._is_running and not self._is_writing:
            self._is_writing = True
            loop = asyncio.get_running_loop()
            self._writer = asyncio.Task(self._run_writer(), loop=loop, eager_start=eager)

    async def _run_writer(self) -> None:
        try:
            while packets := self._take_packets():
                await self._send_packets(packets)
        except LinkClosedError as error:
            self._close_reason = self._close_reason or str(error)
        if self._close_reason:
            self._writer_stopped.set()
        else:
            self._is_writing = False

    def _take_packets(self) -> list[Packet]:
        """Dequeue the packets of the next message: small frames first, then fragments."""
        small_count = min(len(self._small_packets), PACKETS_PER_MESSAGE)
        packets: list[Packet] = [self._small_packets.popleft() for _ in range(small_count)]
        while len(packets) < PACKETS_PER_MESSAGE and (fragment := self._take_fragment()):
            packets.append(fragment)
        return packets

    def _take_fragment(self) -> Fragment | None:
        """Dequeue a fragment that the credit covers from the first queue, which then goes last."""
        if not self._send_queues:
            return None
        queue_id, queue = next(iter(self._send_queues.items()))
        data, remainder = queue[0][:FRAGMENT_BYTES], queue[0][FRAGMENT_BYTES:]
        if len(data) > self._send_credit:
            return None
        del self._send_queues[queue_id]
        queue.popleft()
        if remainder:
            queue.appendleft(remainder)
        else:
            self._queued_frame_count -= 1
        if queue:
            self._send_queues[queue_id] = queue
        elif emptied := self._queue_emptied.pop(queue_id, None):
            emptied.set()
        self._send_credit -= len(data)
        return Fragment(queue_id, data, last=not remainder)

    async def _send_pings(self, interval: float) -> None:
        idle_timeout = MAX_MISSED_PINGS * interval
        while get_boottime() - self._last_received_at < idle_timeout:
            self.send(Ping(get_boottime()))
            await asyncio.sleep(interval)
        raise LinkClosedError(f"no frame received from the peer for {idle_timeout:g} s")

    async def _send_packets(self, packets: list[Packet]) -> None:
        try:
            await self._socket.send_bytes(_encode(packets))
        except (OSError, aiohttp.ClientError) as error:
            raise LinkClosedError(f"the connection failed: {error}") from None

    async def _receive_packets(self, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
        try:
            message = await self._socket.receive()
        except OSError as error:
            raise LinkClosedError(f"the connection failed: {error}") from None
        if message.type is not aiohttp.WSMsgType.BINARY:
            raise LinkClosedError("the connection closed")
        self._last_received_at = get_boottime()
        return _decode(decoder, message.data)

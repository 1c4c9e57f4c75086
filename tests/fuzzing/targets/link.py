"""The link's frames and fragments in both directions, and the worker's journal."""

import asyncio
import tempfile
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import msgspec
from msgspec import msgpack

from tests.fuzzing.fuzzer import Target
from tests.store.test_message_samples import SAMPLES
from workbridge.link.connection import MAX_MESSAGE_BYTES, Credit, Fragment, Link, LinkClosedError
from workbridge.link.stream import Stream
from workbridge.protocol.errors import Failure
from workbridge.protocol.link import command_io, frames
from workbridge.protocol.link.streams import OFFSET_MESSAGE, MessageType, encode_reset
from workbridge.protocol.link.transfers import TransferTarget
from workbridge.protocol.output import OutputChunk
from workbridge.state import SetupError
from workbridge.worker.link.streams import StreamServer
from workbridge.worker.operations.journal import FORMAT, Journal, JournalHeader

SEPARATOR = b"<>"


def list_released_samples(category):
    return [bytes.fromhex(sample["hex"]) for sample in SAMPLES if sample["category"] == category]


def build_messages(category, stream_frames):
    """Return messages that hold each frame, whole and in two fragments."""
    messages = []
    for frame in *list_released_samples(category), *map(msgpack.encode, stream_frames):
        fragments = [Fragment("a", frame[:9], last=False), Fragment("a", frame[9:], last=True)]
        messages.append(msgpack.encode([msgspec.Raw(frame), Credit(1), frames.Ping(1.0)]))
        messages.append(msgpack.encode(fragments))
    return messages


class MockWebSocket:
    """Receives `message`, and then closes."""

    def __init__(self, message):
        self._messages = [SimpleNamespace(type=aiohttp.WSMsgType.BINARY, data=message)]

    async def receive(self):
        closed = SimpleNamespace(type=aiohttp.WSMsgType.CLOSED)
        return self._messages.pop() if self._messages else closed

    async def send_bytes(self, data):
        pass


async def receive_frames(message, incoming_type):
    received_frames = []
    link = Link(MockWebSocket(message), incoming_type, MAX_MESSAGE_BYTES)
    await link.run(received_frames.append, ping_interval=600)
    return bool(received_frames)


async def receive_frames_on_gateway(message):
    return await receive_frames(message, frames.ToGateway)


async def receive_frames_on_worker(message):
    return await receive_frames(message, frames.ToWorker)


async def receive_handshake(message):
    link = Link(MockWebSocket(message), frames.ToGateway, MAX_MESSAGE_BYTES)
    await link.receive_handshake(frames.Challenge | frames.Hello | frames.HelloAck)


async def handle_stream_messages(data):
    stream = Stream()
    stream.attach(lambda message: None)
    await stream.write(b"sent")
    for message in data.split(SEPARATOR):
        stream.handle_message(message)
    return not stream.failure or stream.failure.code == "CANCELLED"


async def serve_stream_frames(message):
    """Whatever `Link` can decode, the worker's `StreamServer` must handle without raising."""
    try:
        stream_frames = STREAM_FRAME_DECODER.decode(message)
    except ValueError, RecursionError:
        return False

    async def read_stream(stream, target, caller):
        await stream.read()

    server = StreamServer()
    server.register(TransferTarget, read_stream)
    server.set_link(SimpleNamespace(send=lambda frame: None))
    for frame in stream_frames:
        server.handle_frame(frame)
    await asyncio.sleep(0)
    await server.close()
    return True


def decode_output_page(page):
    list(command_io.decode_records(page))


def open_journal(content):
    """Whatever a damaged journal yields must survive being written and read again."""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "journal.jsonl")).write_bytes(content)
        (journal := Journal(path)).close()
        (reopened := Journal(path)).close()
    assert reopened.entries.keys() == journal.entries.keys()
    assert reopened.incarnation == journal.incarnation


STREAM_FRAME_DECODER = msgpack.Decoder(
    list[frames.StreamOpen | frames.StreamMessage | frames.StreamClose]
)
STREAM_TARGET = msgpack.encode(TransferTarget("transfer", "upload"))
STREAM_OPEN = frames.StreamOpen(
    "stream", "key", False, "principal", True, TransferTarget.get_name(), STREAM_TARGET
)
STREAM_FRAMES = [frames.StreamMessage("stream", b"\0data"), frames.StreamClose("stream")]
STREAM_MESSAGES = [
    OFFSET_MESSAGE.pack(MessageType.SYNC, 0),
    bytes([MessageType.DATA]) + b"data",
    OFFSET_MESSAGE.pack(MessageType.ACK, 4),
    bytes([MessageType.CONTROL]) + b"{}",
    bytes([MessageType.END]),
    encode_reset(Failure("CANCELLED", "message")),
]
HANDSHAKE_MESSAGES = [
    msgpack.encode([msgspec.Raw(frame)])
    for frame in list_released_samples("frame")
    if msgpack.decode(frame)["type"] in ("Challenge", "Hello", "Welcome")
]
OUTPUT_CHUNKS = OutputChunk(0, 1, b"out\n"), OutputChunk(4, 2, b"error\n")
OUTPUT_PAGE = b"".join(command_io.encode_record_header(item) + item.data for item in OUTPUT_CHUNKS)
JOURNAL_LINES = [
    msgspec.json.encode(JournalHeader(FORMAT, "incarnation", "file")),
    *sorted(list_released_samples("journal_record")),
]

TARGETS = [
    Target(receive_frames_on_gateway, build_messages("to_gateway", STREAM_FRAMES), codec=msgpack),
    Target(
        receive_frames_on_worker,
        build_messages("to_worker", [STREAM_OPEN, *STREAM_FRAMES]),
        codec=msgpack,
    ),
    Target(receive_handshake, HANDSHAKE_MESSAGES, (LinkClosedError,), msgpack, input_count=100),
    Target(handle_stream_messages, [SEPARATOR.join(STREAM_MESSAGES)], input_count=100),
    Target(
        serve_stream_frames,
        [msgpack.encode([STREAM_OPEN, *STREAM_FRAMES])],
        codec=msgpack,
        input_count=100,
    ),
    Target(decode_output_page, [OUTPUT_PAGE], (ValueError,)),
    Target(open_journal, [b"\n".join([*JOURNAL_LINES, b""])], (SetupError,), input_count=100),
]

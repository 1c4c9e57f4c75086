"""A link whose peer temporarily stops reading."""

import asyncio
import socket

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from workbridge.link.connection import MAX_MESSAGE_BYTES, Link
from workbridge.protocol.link import frames

FRAME_COUNT = 400
PAYLOAD = bytes(60_000)  # just small enough to be sent without fragmentation


async def test_frames_sent_while_the_socket_buffer_is_full_all_arrive_in_order():
    reading_allowed, received, all_received = asyncio.Event(), [], asyncio.Event()

    def record_frame(frame):
        received.append(frame.number)
        if len(received) == FRAME_COUNT:
            all_received.set()

    async def handle_link(request):
        websocket = web.WebSocketResponse(compress=False)
        await websocket.prepare(request)
        request.transport.pause_reading()
        await reading_allowed.wait()
        request.transport.resume_reading()
        await Link(websocket, frames.ToWorker, MAX_MESSAGE_BYTES).run(record_frame, 600)
        return websocket

    app = web.Application()
    app.router.add_get("/", handle_link)
    async with TestServer(app) as server, aiohttp.ClientSession() as http:
        websocket = await http.ws_connect(server.make_url("/"))
        websocket.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
        link = Link(websocket, frames.ToGateway, MAX_MESSAGE_BYTES)
        link_task = asyncio.create_task(link.run(record_frame, 600))
        for number in range(FRAME_COUNT):
            await asyncio.sleep(0)
            link.send(frames.RpcResponse(f"op_{0:029x}", number, PAYLOAD))
        assert link._small_packets, "the socket buffer never filled"
        reading_allowed.set()
        await all_received.wait()
        link.close("done")
        assert await link_task == "done"
        await websocket.close()
    assert received == list(range(FRAME_COUNT))

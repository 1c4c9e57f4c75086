"""Every client of the gateway identifies itself with the installed version."""

import asyncio
from importlib.metadata import version

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from workbridge.client.transport import HttpRequest
from workbridge.client.transport.asynchronous import AiohttpTransport
from workbridge.client.transport.blocking import BlockingTransport
from workbridge.worker.link.connection import create_http_session


async def echo_user_agent(request):
    return web.Response(text=request.headers.get("User-Agent"))


async def test_both_transports_and_the_worker_send_the_version():
    expected = f"workbridge/{version('workbridge')}".encode()
    async with RawTestServer(echo_user_agent) as server:
        request = HttpRequest("GET", str(server.make_url("/")), {}, None, 30)
        blocking, asynchronous = BlockingTransport(), AiohttpTransport()
        assert (await asyncio.to_thread(blocking.send_blocking, request)).body == expected
        assert (await asynchronous.send(request)).body == expected
        await blocking.close()
        await asynchronous.close()
        async with create_http_session(request.url) as session:
            assert await (await session.get(request.url)).read() == expected

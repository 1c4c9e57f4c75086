"""The stream mechanism, with a real gateway, link and client, and targets of the test's own."""

import asyncio
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from yarl import URL

from tests.harness.relay import Relay
from workbridge import AsyncClient, NotStarted, OutcomeUnknown
from workbridge.client.session import GatewayCall
from workbridge.client.streaming.streams import open_stream
from workbridge.gateway import http
from workbridge.gateway.http.requests import authenticate_caller
from workbridge.gateway.http.routing import RouteTable
from workbridge.gateway.http.streams import serve_websocket, serve_with_stream
from workbridge.gateway.server import run_server
from workbridge.gateway.settings import GatewaySettings, StoreSettings
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.offer import Offer, WorkspaceOffer
from workbridge.protocol.link.streams import WINDOW_BYTES, StreamTarget
from workbridge.tasks import BackgroundTasks
from workbridge.worker.link.connection import GatewayConnection
from workbridge.worker.link.streams import StreamServer
from workbridge.worker.operations.registry import OperationRegistry

TOKEN = "t" * 32
DATA = random.Random(0).randbytes(3 * WINDOW_BYTES)
OFFER = Offer((WorkspaceOffer("w", "w"),), 1, 1, False, False, "none")

routes = RouteTable(None)


class EchoTarget(StreamTarget, frozen=True):
    mode: str


async def serve_echo(stream, target, caller):
    if target.mode == "reject":
        raise Failure("FORBIDDEN", "Rejected by the target.")
    while data := await stream.read():
        await stream.write(data)


@routes.add("GET", "/v1/echo/{mode}", name="echo", summary="")
async def open_echo(request):
    caller = await authenticate_caller(request)
    target = EchoTarget(request.match_info["mode"])
    return await serve_websocket(request, caller, caller.worker_id, target)


@routes.add("POST", "/v1/echo", name="postEcho", summary="")
async def post_echo(request):
    async def respond(stream):
        await stream.write(await request.read())
        stream.write_eof()
        return web.Response(body=await read_all(stream))

    caller = await authenticate_caller(request)
    return await serve_with_stream(request, caller, caller.worker_id, EchoTarget("echo"), respond)


async def read_all(stream):
    received = bytearray()
    while data := await stream.read():
        received += data
    return bytes(received)


async def write_all(stream):
    await stream.write(DATA)
    await stream.finish()


@pytest.fixture(autouse=True)
def add_routes(monkeypatch):
    monkeypatch.setattr("workbridge.gateway.server.ROUTES", (*routes, *http.ROUTES))


def run_gateway(database_url):
    return run_server(
        GatewaySettings(port=0, token=TOKEN, store=StoreSettings(database_url=database_url))
    )


@asynccontextmanager
async def run_link(server, directory):
    """Connect a worker that only serves streams, through a relay."""
    relay, tasks, key = Relay(URL(server.url).port), BackgroundTasks(), Ed25519PrivateKey.generate()
    identity = SimpleNamespace(url=relay.url, worker_id="local", sign=key.sign)
    public_key = key.public_key().public_bytes_raw()
    await server.gateway.dispatchers.enrol_worker("local", public_key, None)
    streams, operations = StreamServer(), OperationRegistry(directory, None)
    streams.register(EchoTarget, serve_echo)
    connection = GatewayConnection(identity, operations, lambda: OFFER, streams)
    tasks.spawn(connection.run_forever())
    await connection.connected.wait()
    try:
        yield SimpleNamespace(relay=relay)
    finally:
        await tasks.close()
        await streams.close()
        await operations.close()
        relay.close()


@pytest.fixture
async def system(tmp_path):
    async with (
        run_gateway(f"sqlite://{tmp_path}/gateway.db") as server,
        run_link(server, tmp_path) as worker,
        AsyncClient(server.url, TOKEN) as client,
    ):
        worker.session = client._session
        yield worker


async def test_every_byte_arrives_once_although_the_link_is_cut(system):
    async with open_stream(system.session, "/echo/echo") as stream:
        writer = asyncio.create_task(write_all(stream))
        received, cut_count = bytearray(), 0
        while data := await stream.read():
            received += data
            if len(received) > (cut_count + 1) * len(DATA) // 5:
                system.relay.cut()
                cut_count += 1
        await writer
    assert (received == DATA, cut_count) == (True, 4)


async def test_a_stalled_stream_blocks_its_writer_and_no_other_stream(system):
    async with open_stream(system.session, "/echo/echo") as stalled:
        writer = asyncio.create_task(write_all(stalled))
        async with open_stream(system.session, "/echo/echo") as stream:
            assert (await asyncio.gather(read_all(stream), write_all(stream)))[0] == DATA
        assert not writer.done()
        assert await read_all(stalled) == DATA
        await writer


async def test_a_stream_that_the_worker_no_longer_has_fails(system, monkeypatch):
    monkeypatch.setattr("workbridge.worker.link.streams.RESUME_TIMEOUT_SECONDS", 0)
    with pytest.raises(OutcomeUnknown, match="The stream is incomplete: the worker restarted"):
        async with open_stream(system.session, "/echo/echo") as stream:
            system.relay.cut()
            await stream.read()


async def test_the_errors_of_the_target_and_of_the_gateway_reach_the_client(system):
    with pytest.raises(NotStarted, match="Rejected by the target"):
        async with open_stream(system.session, "/echo/reject") as stream:
            await stream.read()
    async with AsyncClient(system.session.url, "x" * 32) as client:
        with pytest.raises(NotStarted) as error:
            async with open_stream(client._session, "/echo/echo"):
                pass
    assert error.value.code == "UNAUTHENTICATED"


async def test_a_replica_without_the_link_proxies_to_the_owner(postgres_url, tmp_path):
    async with (
        run_gateway(postgres_url) as owner,
        run_gateway(postgres_url) as replica,
        run_link(owner, tmp_path),
        AsyncClient(replica.url, TOKEN) as client,
    ):
        async with open_stream(client._session, "/echo/echo") as stream:
            assert (await asyncio.gather(read_all(stream), write_all(stream)))[0] == DATA
        call = GatewayCall(method="POST", route="/echo", body=DATA[:500_000])
        assert (await client._session.send(call)).body == DATA[:500_000]

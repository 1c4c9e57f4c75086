"""The worker releases a link's resources when the link ends."""

import asyncio

import pytest

from workbridge.protocol.link.offer import Offer, WorkspaceOffer
from workbridge.worker.link.connection import GatewayConnection, WorkerRejectedError
from workbridge.worker.link.identity import Identity
from workbridge.worker.operations.registry import OperationRegistry

OFFER = Offer((WorkspaceOffer("repo", "repo"),), 4, 16, True, True, "bubblewrap")


async def test_the_socket_is_closed_after_a_disconnect_frame(harness):
    gateway = harness.start_gateway()
    worker_directory = harness.pair(gateway) / "workers/local"
    registry = OperationRegistry(worker_directory, run_operation=None)
    connection = GatewayConnection(Identity.load(worker_directory), registry, lambda: OFFER)
    connection_task = asyncio.create_task(connection.run_forever())
    await connection.connected.wait()
    socket = connection._link._socket
    harness.pair(gateway)  # pairing again replaces the worker's key
    with pytest.raises(WorkerRejectedError):
        await connection_task
    await registry.close()
    assert socket.closed  # otherwise aiohttp logs an error on garbage collection

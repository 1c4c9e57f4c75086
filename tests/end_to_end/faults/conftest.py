import aiohttp
import pytest

from tests.end_to_end.faults.mock_worker import MockWorker


@pytest.fixture
async def mock_worker():
    """A factory that creates a `MockWorker` and pairs it with a gateway."""
    async with aiohttp.ClientSession() as http:
        yield lambda gateway, worker_id="local": MockWorker(http, gateway, worker_id)

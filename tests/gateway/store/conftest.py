import pytest

from workbridge.gateway.store import Store, open_database
from workbridge.protocol.output import OutputRetention


@pytest.fixture
async def store(database_url):
    database = await open_database(database_url, serving=True)
    yield Store(database, OutputRetention(head=10, tail=20))
    await database.close()

"""Worker ownership and fencing, pairing codes and API tokens in the store."""

import asyncio
import time

from tests.harness.records import PUBLIC_KEY, insert_operation
from workbridge.protocol.link.offer import Offer, WorkspaceOffer

OFFER = Offer((WorkspaceOffer("api", "API"),), 4, 16, True, True, "bubblewrap")


async def test_of_many_gateways_that_claim_a_worker_exactly_one_gets_it(store):
    await store.workers.enrol_worker("laptop", PUBLIC_KEY, "acme")
    claims = await asyncio.gather(
        *(store.workers.claim_worker("laptop", 0, f"gw_{index}") for index in range(8))
    )
    (winner,) = filter(None, claims)
    assert await store.workers.get_worker("laptop") == winner


async def test_a_saved_worker_is_read_back_unchanged(store):
    await store.workers.enrol_worker("laptop", PUBLIC_KEY, None)
    worker = await store.workers.claim_worker("laptop", 0, "gw_1")
    worker.away_since, worker.incarnation, worker.offer = None, "first", OFFER
    assert await store.workers.save_worker(worker)
    assert await store.workers.get_worker("laptop") == worker


async def test_pairing_again_and_revoking_both_fence_the_owning_gateway(store):
    await store.workers.enrol_worker("laptop", PUBLIC_KEY, None)
    claimed = await store.workers.claim_worker("laptop", 0, "gw_1")
    await store.workers.enrol_worker("laptop", PUBLIC_KEY[::-1], None)
    assert not await store.workers.save_worker(claimed)
    claimed = await store.workers.claim_worker("laptop", claimed.epoch + 1, "gw_1")
    await store.workers.revoke_worker("laptop")
    assert not await store.workers.save_worker(claimed)
    assert (await store.workers.get_worker("laptop")).public_key is None


async def test_an_offline_worker_needs_a_dispatcher_only_while_it_has_unfinished_operations(store):
    await store.workers.enrol_worker("laptop", PUBLIC_KEY, None)
    await store.workers.claim_worker("laptop", 0, "gw_1")
    assert await store.workers.list_active_workers(time.time() - 60) == []
    await insert_operation(store)
    assert await store.workers.list_active_workers(time.time() - 60) == [("laptop", 1, None)]
    await store.workers.record_heartbeat("gw_1")
    assert await store.workers.list_active_workers(time.time() - 60) == [("laptop", 1, "gw_1")]


async def test_a_pairing_code_works_once_and_only_for_its_worker(store):
    code, _ = await store.credentials.create_pairing("laptop", "acme")
    assert await store.credentials.redeem_pairing("desktop", code) is None
    attempts = [store.credentials.redeem_pairing("laptop", code) for _ in range(5)]
    assert [pairing.tenant for pairing in await asyncio.gather(*attempts) if pairing] == ["acme"]


async def test_a_token_works_until_revoked_and_its_secret_is_not_stored(store):
    token, secret = await store.credentials.create_token("ci", ("laptop",), owner=True)
    assert await store.credentials.find_token(secret) == token
    assert await store.credentials.list_tokens() == [token]
    assert secret not in str(await store.database.fetch("SELECT * FROM tokens"))
    assert await store.credentials.revoke_token(token.id)
    assert await store.credentials.find_token(secret) is None

"""The retention of output: the head and the tail of each operation, and the oldest first."""

import random

from tests.harness.records import insert_operation
from workbridge.protocol.output import STDERR, STDOUT, OutputChunk


async def read_retained_bytes(store, operation_id, total):
    """Return the stream and value of each retained byte, by its position."""
    retained, cursor = {}, 0
    while page := await store.output.read_page(operation_id, cursor, total):
        for chunk in page:
            retained |= {
                index: (chunk.stream, byte) for index, byte in enumerate(chunk.data, chunk.position)
            }
        cursor = page[-1].end
    return retained


async def test_the_head_and_the_tail_are_retained_for_any_chunk_boundaries(store):
    rng = random.Random(1)
    for _ in range(25):
        operation, printed = await insert_operation(store), []
        for _ in range(rng.randint(1, 6)):
            chunks = []
            for _ in range(rng.randint(1, 3)):
                stream = rng.choice([STDOUT, STDERR])
                data = bytes(rng.choices(range(128), k=rng.randint(1, 12)))
                chunks.append(OutputChunk(len(printed), stream, data))
                printed += [(stream, byte) for byte in data]
            await store.output.append_chunks(operation.id, chunks)
        total = len(printed)
        expected = {
            index: byte for index, byte in enumerate(printed) if index < 10 or index >= total - 20
        }
        assert await store.output.get_end_position(operation.id) == total
        assert await read_retained_bytes(store, operation.id, total) == expected
        assert await store.output.get_retained_size(operation.id, total) == len(expected)


async def test_omitted_output_is_not_stored(store):
    operation = await insert_operation(store)
    for position in range(0, 1000, 10):
        await store.output.append_chunks(
            operation.id, [OutputChunk(position, STDOUT, b"0123456789")]
        )
    assert await store.database.fetch("SELECT sum(size) FROM output") == [(30,)]


async def test_output_that_is_sent_again_is_kept_once(store):
    operation = await insert_operation(store)
    for data in (b"ab", b"abcd", b"ab"):
        await store.output.append_chunks(operation.id, [OutputChunk(0, STDOUT, data)])
    assert await store.output.read_page(operation.id, 0, 4) == [OutputChunk(0, STDOUT, b"abcd")]


async def test_output_of_a_deleted_operation_is_deleted(store):
    deleted, existing = [await insert_operation(store, created_at=1.0) for _ in range(2)]
    await store.operations.delete(deleted.id)
    for operation in (deleted, existing):
        await store.output.append_chunks(operation.id, [OutputChunk(0, STDOUT, b"late")])
    await store.output.delete_orphaned_output(created_before=2.0)
    assert await store.database.fetch("SELECT operation_id FROM output") == [(existing.id,)]


async def test_the_oldest_output_is_deleted_first_and_its_operation_remains(store):
    late = await insert_operation(store, status="completed", finished_at=9.0, output_kept=2)
    early = await insert_operation(store, status="completed", finished_at=1.0, output_kept=3)
    await store.output.append_chunks(early.id, [OutputChunk(0, STDOUT, b"abc")])
    assert await store.output.list_oldest_outputs(5) == [(early.id, 3), (late.id, 2)]
    await store.output.delete_output(early.id)
    assert await store.output.get_total_retained_size() == 2
    assert await store.output.read_page(early.id, 0, 3) == []
    assert (await store.operations.get(early.id)).status == "completed"

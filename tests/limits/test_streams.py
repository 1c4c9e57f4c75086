"""No principal can take all of a worker's streams."""

from types import SimpleNamespace

import pytest

from workbridge.protocol.link import frames
from workbridge.worker.link.streams import StreamServer


@pytest.mark.parametrize("principal_count", [1, 4])
def test_streams_that_wait_for_an_operation_leave_capacity_for_another_principal(principal_count):
    server, sent_frames = StreamServer(), []
    server.set_link(SimpleNamespace(send=sent_frames.append))

    def try_open_stream(stream_id, principal):
        sent_frames.clear()
        fields = {"target_name": "output", "target": b"", "operation_id": "queued", "key": ""}
        fields |= {"resume": False, "owner": False}
        server.handle_frame(frames.StreamOpen(id=stream_id, principal=principal, **fields))
        return not sent_frames

    results = [try_open_stream(f"s{n}", f"user{n % principal_count}") for n in range(1100)]
    assert all(results[:256])
    assert not results[-1]
    assert b"WORKER_QUEUE_FULL" in sent_frames[0].message
    assert try_open_stream("late", "other")

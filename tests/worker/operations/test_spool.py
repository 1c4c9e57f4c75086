"""The spool retains the head and the tail of the output, despite write errors and crashes."""

import random
from contextlib import closing
from itertools import takewhile

from workbridge.protocol.output import STDOUT, OutputRetention
from workbridge.worker.operations import spool as spool_module
from workbridge.worker.operations.spool import Spool


def read_available_chunks(spool, position=0):
    with closing(spool.read_chunks(position)) as chunks:
        return list(takewhile(bool, chunks))


def test_head_and_tail_are_retained_in_bounded_space_despite_write_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(spool_module, "SEGMENT_BYTES", 50)
    directory, moved_directory = tmp_path / "spool", tmp_path / "moved"
    directory.mkdir()
    rng, spool, output = random.Random(1), Spool(directory, "op"), b""
    for _ in range(500):
        data = rng.randbytes(rng.randint(1, 20))
        should_fail_write = rng.random() < 0.3
        if should_fail_write:
            spool.close()
            directory.rename(moved_directory)
        spool.append(STDOUT, data, OutputRetention(head=100, tail=300))
        if should_fail_write:
            moved_directory.rename(directory)
        output += data
    retained = {
        chunk.position + offset: byte
        for chunk in read_available_chunks(spool)
        for offset, byte in enumerate(chunk.data)
    }
    assert all(output[position] == byte for position, byte in retained.items())
    assert {*range(100), *range(len(output) - 300, len(output))} <= retained.keys()
    assert len(retained) < 400 + 4 * 70


def test_recovery_stops_at_a_damaged_record(tmp_path):
    spool = Spool(tmp_path, "op")
    spool.append(STDOUT, b"whole", OutputRetention(100, 100))
    spool.close()
    with (tmp_path / "op.0").open("ab") as segment:
        segment.write(b"\x07\x01\x00\x00\x00garbage")
    recovered = Spool(tmp_path, "op")
    recovered.recover()
    assert (recovered.end, [chunk.data for chunk in read_available_chunks(recovered)]) == (
        5,
        [b"whole"],
    )

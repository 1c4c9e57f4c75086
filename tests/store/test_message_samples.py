"""Every link frame, RPC message and journal record of a release keeps its bytes."""

import json
from functools import reduce
from operator import or_
from pathlib import Path

import msgspec
import pytest

from workbridge.link import connection
from workbridge.protocol import work
from workbridge.protocol.link import frames, rpc
from workbridge.worker.operations import journal

SAMPLE_FILE = Path(__file__).parent / "samples/release-08a0a34/messages.jsonl"
SAMPLES = [json.loads(line) for line in SAMPLE_FILE.read_text().splitlines()]


def list_structs(*modules, tagged):
    """The concrete structs that `modules` define or import. Python names may change freely."""
    return {
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, msgspec.StructMeta)
        and (value.__struct_config__.tag is not None) == tagged
        and not value.__subclasses__()
    }


def build_tagged_union(*modules):
    return reduce(or_, list_structs(*modules, tagged=True))


# For each category: its codec, and the types of which one must reproduce a sample.
CATEGORIES = {
    "to_worker": (msgspec.msgpack, [frames.ToWorker]),
    "to_gateway": (msgspec.msgpack, [frames.ToGateway]),
    "frame": (msgspec.msgpack, [build_tagged_union(frames, connection)]),
    "rpc_request": (msgspec.msgpack, [rpc.AnyRpcCall]),
    "rpc_response": (msgspec.msgpack, list_structs(rpc, tagged=False)),
    "work": (msgspec.json, [work.Work]),
    "enrolment": (msgspec.json, [frames.Enrolment]),
    "journal_header": (msgspec.json, list_structs(journal, tagged=False)),
    "journal_record": (msgspec.json, [build_tagged_union(journal)]),
}


def reencode(codec, data, message_type):
    """Return `data` after decoding and encoding it, or the reason why it cannot be decoded."""
    try:
        return codec.encode(codec.decode(data, type=message_type))
    except msgspec.ValidationError as error:
        return str(error)


def test_every_category_has_samples():
    assert {sample["category"] for sample in SAMPLES} == CATEGORIES.keys()


@pytest.mark.parametrize(
    ("category", "type_name"), sorted({(sample["category"], sample["type"]) for sample in SAMPLES})
)
def test_a_released_message_decodes_and_encodes_to_the_same_bytes(category, type_name):
    codec, message_types = CATEGORIES[category]
    for sample in SAMPLES:
        if (sample["category"], sample["type"]) == (category, type_name):
            data = bytes.fromhex(sample["hex"])
            assert data in [reencode(codec, data, message_type) for message_type in message_types]

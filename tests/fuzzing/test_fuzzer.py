"""The fuzzer finds each kind of fault in parsers that have one."""

import asyncio
import random
import re
import threading

import pytest

from tests.fuzzing.fuzzer import Target, fuzz_target
from tests.fuzzing.mutations import generate_input

# A length of four bytes, and that many bytes.
SAMPLE = b"\0\0\0\x04aaaa"


def index_without_a_check(data):
    return data[3 + int.from_bytes(data[:4])]


def recurse_for_each_byte(data):
    return data and recurse_for_each_byte(data[1:])


async def crash_in_a_callback(data):
    asyncio.get_running_loop().call_soon(index_without_a_check, data)
    await asyncio.sleep(0)


def loop_on_truncated_input(data):
    while len(data) < len(SAMPLE):
        pass


def backtrack_exponentially(data):
    re.fullmatch(rb"(a+)+b", data[4:])


def block_on_truncated_input(data):
    if len(data) < len(SAMPLE):
        threading.Event().wait()


async def await_on_truncated_input(data):
    if len(data) < len(SAMPLE):
        await asyncio.Event().wait()


def allocate_up_to_256_mib(data):
    bytes(int.from_bytes(data[:4]) % 2**28)


def allocate_beyond_the_address_space_limit(data):
    bytes(2**31 * (data != SAMPLE))


@pytest.mark.parametrize(
    ("parse", "timeouts", "expected_kind"),
    [
        (index_without_a_check, {}, "crash"),
        (recurse_for_each_byte, {}, "crash"),
        (crash_in_a_callback, {}, "crash"),
        (loop_on_truncated_input, {"cpu_timeout": 0.05}, "hang"),
        (backtrack_exponentially, {"cpu_timeout": 0.05}, "hang"),
        (block_on_truncated_input, {"blocked_timeout": 0.2}, "hang"),
        (await_on_truncated_input, {"blocked_timeout": 0.2}, "hang"),
        (allocate_up_to_256_mib, {}, "allocation"),
        (allocate_beyond_the_address_space_limit, {}, "allocation"),
    ],
)
def test_a_faulty_parser_is_detected(parse, timeouts, expected_kind):
    report = fuzz_target(Target(parse, [SAMPLE]), **timeouts)
    assert {finding.kind for finding in report.findings} == {expected_kind}


def test_a_declared_error_is_a_rejection():
    report = fuzz_target(Target(index_without_a_check, [SAMPLE], (IndexError,)))
    assert (report.findings, report.rejected_count > 0) == ([], True)


def test_the_seed_determines_the_inputs():
    first, same, other = (
        [generate_input([SAMPLE], None, rng) for _ in range(20)]
        for rng in map(random.Random, (1, 1, 2))
    )
    assert first == same != other

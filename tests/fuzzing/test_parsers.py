"""The short form of `scripts/fuzz`."""

import pytest

from tests.fuzzing.fuzzer import fuzz_target
from tests.fuzzing.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_inputs_cause_no_crash_hang_or_unbounded_allocation(name):
    report = fuzz_target(TARGETS[name])
    assert report.findings == []
    assert report.accepted_count > 0, "no mutated input passed the parser's first checks"

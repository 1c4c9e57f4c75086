"""The short form of `scripts/soak`: a few faults, with every audit but that of resources."""

from contextlib import closing

import pytest

from tests.end_to_end.faults.soak.deployment import Deployment
from tests.end_to_end.faults.soak.failover import PostgresPair
from tests.end_to_end.faults.soak.isolation import IsolatingHarness
from tests.end_to_end.faults.soak.runner import SoakRunner

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def isolating_harness(tmp_path):
    with closing(IsolatingHarness(tmp_path)) as harness:
        yield harness


def run_and_audit(runner, fault_types):
    """The worker is killed in a phase of its own, since only that permits unknown outcomes."""
    fault_types = [*fault_types, runner.faults.kill_gateway]
    runner.run_phase(fault_types, operation_count=80, fault_count=len(fault_types))
    runner.run_phase([runner.faults.kill_worker], operation_count=20, fault_count=1)
    runner.check_final_state()
    assert runner.counts["command: completed"] > 0


def test_under_random_faults_nothing_is_lost_or_runs_twice_on_sqlite(isolating_harness):
    runner = SoakRunner(Deployment(isolating_harness), seed=1)
    faults = runner.faults
    disk_faults = [faults.fill_gateway_disk, faults.fill_worker_disk]
    reader_faults = [faults.stall_log_readers, faults.stall_response_reader]
    run_and_audit(runner, [faults.stall_link, faults.change_settings, *disk_faults, *reader_faults])


def test_under_random_faults_nothing_is_lost_or_runs_twice_on_two_replicas(isolating_harness):
    postgres = isolating_harness.cleanup.enter_context(PostgresPair())
    runner = SoakRunner(Deployment(isolating_harness, postgres), seed=2)
    faults = runner.faults
    other_faults = [
        faults.suspend_gateway,
        faults.cut_link,
        faults.step_clock,
        faults.stall_stream_reader,
    ]
    run_and_audit(runner, [*faults.list_database_faults(), *other_faults])

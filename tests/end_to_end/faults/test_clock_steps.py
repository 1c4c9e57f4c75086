"""The wall clock of a gateway or a worker is set backward or forward."""

import time
from datetime import datetime

from tests.harness.api import QUEUE_WAIT
from tests.harness.cluster import SHORT_REPLICA_TIMEOUT, build_gated_command
from tests.harness.waiting import wait_until
from tests.harness.wall_clock import HOUR, WallClock

KEY = {"Idempotency-Key": "once"}


def get_displayed_offset(api, operation_id):
    created_at = datetime.fromisoformat(api.get_operation(operation_id)["createdAt"])
    return round((created_at.timestamp() - time.time()) / HOUR)


def test_order_queue_waits_and_keys_survive_clock_steps_and_a_restart(harness):
    wall_clock = WallClock(harness.make_unique_path("clock"))
    gateway = harness.start_gateway(env=wall_clock.env)
    api, root = gateway.api, harness.start_worker(harness.pair(gateway)).root
    keyed = api.call_command("echo keyed >> runs", KEY)
    api.wait_for_output(api.start(build_gated_command("gate")), "before")
    api.start("echo 1 >> runs")
    expiring = api.start("echo expired >> runs", {QUEUE_WAIT: "1000"})
    wall_clock.set_offset(-2 * HOUR)
    api.start("echo 2 >> runs")
    assert api.wait_until_finished(expiring)["error"]["code"] == "WORKSPACE_QUEUE_TIMEOUT"
    wall_clock.set_offset(25 * HOUR)
    third = api.start("echo 3 >> runs")
    wait_until(lambda: get_displayed_offset(api, third) == 25, "the wall time to be displayed")
    gateway.kill()
    gateway.start()  # It deletes expired operations at once.
    last = api.start("echo 4 >> runs")
    (root / "gate.go").touch()
    api.wait_until_finished(last)
    assert api.call_command("echo keyed >> runs", KEY).id == keyed.id
    assert (root / "runs").read_text().split() == ["keyed", "gate", "1", "2", "3", "4"]


def test_operations_expire_after_the_clock_is_set_back(harness):
    wall_clock = WallClock(harness.make_unique_path("clock"))
    gateway = harness.start_gateway("--retention-ms=1000", env=wall_clock.env)
    harness.start_worker(harness.pair(gateway))
    gateway.api.run("true")
    wall_clock.set_offset(-2 * HOUR)
    wait_until(lambda: not gateway.api.list_operations(), "the operation to expire")


def test_replicas_with_different_wall_clocks_share_one_queue(harness, postgres_url):
    flags = "--database-url", postgres_url, *SHORT_REPLICA_TIMEOUT
    owner_clock = WallClock(harness.make_unique_path("clock"))
    owner = harness.start_gateway(*flags, env=owner_clock.env)
    root = harness.start_worker(harness.pair(owner)).root
    owner.api.wait_for_output(owner.api.start(build_gated_command("gate")), "before")
    owner.api.start("echo 1 >> runs")
    owner_clock.set_offset(25 * HOUR)
    other_clock = WallClock(harness.make_unique_path("clock"), -2 * HOUR)
    other = harness.start_gateway(*flags, env=other_clock.env)
    other.api.start("echo 2 >> runs")
    last = owner.api.start("echo 3 >> runs")
    (root / "gate.go").touch()
    owner.api.wait_until_finished(last)
    assert (root / "runs").read_text().split() == ["gate", "1", "2", "3"]

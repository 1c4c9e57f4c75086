"""What an operator sees of the workers and their queues."""

import json
import os
import re
from datetime import UTC, datetime
from importlib.metadata import version

import pytest

from tests.gateway.dashboard.viewers import Gate, create_token
from tests.gateway.test_metrics import scrape_metrics
from tests.harness.waiting import wait_until
from workbridge import Client
from workbridge.cli.workspace.tables import print_operations


@pytest.fixture(scope="module")
def second_user(module_harness, up):
    return up.api.with_changes(token=create_token(module_harness, up, "--user", "dave"))


def list_workers(harness, up, *flags):
    environment = {"CODEAPI_BRIDGE_TOKEN": up.admin.token}
    process = harness.run_cli(
        "worker", "list", "--url", up.api.url, *flags, state=up.state, env=environment
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_an_operator_sees_who_waits_behind_whom(
    module_harness, up, second_user, capsys, monkeypatch
):
    gate = Gate(up.root)
    running_id = up.api.start(gate.wait_command)
    up.api.wait_for_state(running_id, "running")
    queued_ids = [second_user.start("echo private") for _ in range(2)]

    listing = list_workers(module_harness, up, "--no-json")
    assert re.search(r"local/repo +dave +2 +[\d.]+m?s +owner:local", listing), listing
    assert "private" not in json.dumps(up.admin.get("/dashboard/overview").json)
    assert "queues" not in second_user.get("/dashboard/overview").json["workers"][0]
    assert "blockedByUser" not in second_user.get_operation(queued_ids[0])

    monkeypatch.setenv("COLUMNS", "200")
    print_operations(list(Client(up.api.url, up.api.token).operations(limit=3)))
    header, _, queued_row, running_row = capsys.readouterr().out.splitlines()
    assert {"USER", "STARTED", "WAITED"} <= set(header.split())
    assert re.search("dave .* queued #1 behind owner:local", queued_row)
    assert re.search(r"owner:local .* running +\d\d:\d\d:\d\d", running_row)
    gate.open()
    second_user.wait_until_finished(queued_ids[-1])


def test_a_workers_machine_and_last_contact_outlast_its_link(module_harness, up):
    worker = module_harness.start_worker(
        module_harness.pair(up, "other"), roots=[module_harness.create_repository("remote")]
    )
    uname = os.uname()
    expected = {
        "version": version("workbridge"),
        "hostname": uname.nodename,
        "system": f"{uname.sysname} {uname.release} {uname.machine}",
        "sandbox": "bubblewrap",
    }
    killed_at = datetime.now(UTC)
    worker.kill()
    wait_until(lambda: scrape_metrics(up.admin)("worker_connected", worker="other") == 0)

    local, other = json.loads(list_workers(module_harness, up))["workers"]
    assert expected.items() <= other.items()
    assert expected.items() <= other["workspaces"][0].items()
    assert "awaySince" not in local
    last_contact = datetime.fromisoformat(other["awaySince"])
    assert other["workspaces"][0]["awaySince"] == other["awaySince"]
    assert killed_at <= last_contact <= datetime.now(UTC)
    sum_samples = scrape_metrics(up.admin)
    assert sum_samples("worker_info", worker="other", **expected) == 1
    metric_name = "worker_last_contact_timestamp_seconds"
    assert sum_samples(metric_name, worker="other") == pytest.approx(
        last_contact.timestamp(), abs=0.001
    )
    assert sum_samples(metric_name, worker="local") > last_contact.timestamp()

"""The shipped alerts, evaluated by `promtool` on real scrapes from before and after real faults."""

import json
import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.end_to_end.faults.test_full_disk import fill_disk, mount_tmpfs
from tests.gateway.test_metrics import request_metrics, scrape_metrics
from tests.harness.waiting import wait_until
from tests.reference import ROOT

RULE_FILE = ROOT / "deploy/prometheus-alerts.yml"
UP_SERIES = 'up{job="workbridge"}'
# Whether these fire depends on the machine that runs the tests, unless a test mounts its own disk.
DISK_ALERTS = "Workbridge.*DiskSpaceLow"


def scrape_series(gateway):
    """Return the value of each series, by its PromQL selector."""
    response = request_metrics(gateway.admin)
    assert response.status == 200, response.body
    series = {UP_SERIES: 1}
    for family in text_string_to_metric_families(response.body.decode()):
        for sample in family.samples:
            labels = ",".join(f"{key}={json.dumps(value)}" for key, value in sample.labels.items())
            series[f"{sample.name}{{{labels}}}"] = sample.value
    return series


def get_health_statuses(gateway):
    api = gateway.api.with_changes(url=gateway.api.url.removesuffix("/v1"), token=None)
    return api.get("/healthz").status, api.get("/readyz").status


@pytest.fixture
def assert_alerts(tmp_path):
    def assert_alerts(before, after, expected_alerts, ignored_alerts=DISK_ALERTS, true_query="1"):
        """Assert that exactly `expected_alerts` fire if 10 min of `before` precede 7 of `after`."""
        input_series = []
        for selector in before | after:
            values = f"{before[selector]:f}+0x9" if selector in before else "_x10"
            # The age of an operation that stays queued grows with the simulated time.
            step = 60 if "oldest_queued" in selector and after.get(selector) else 0
            values += f" {after[selector]:f}+{step}x7" if selector in after else " stale"
            input_series.append({"series": selector, "values": values})
        firing_alerts = f'ALERTS{{alertstate="firing",alertname!~"{ignored_alerts}"}}'
        query = f"count by (alertname) ({firing_alerts}) * scalar(vector(1) * ({true_query}))"
        expected_samples = [
            {"labels": f'{{alertname="Workbridge{name}"}}', "value": 1} for name in expected_alerts
        ]
        checks = [
            {"expr": firing_alerts, "eval_time": "9m", "exp_samples": []},
            {"expr": query, "eval_time": "17m", "exp_samples": expected_samples},
        ]
        test = {"interval": "1m", "input_series": input_series, "promql_expr_test": checks}
        test_file = tmp_path / "alerts.json"
        test_file.write_text(json.dumps({"rule_files": [str(RULE_FILE)], "tests": [test]}))
        process = subprocess.run(
            ["promtool", "test", "rules", test_file], capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr

    return assert_alerts


def test_a_long_wait_and_the_first_errors_of_a_killed_worker(harness, assert_alerts):
    gateway = harness.start_gateway("--offline-after-ms", 300)
    api, worker = gateway.api, harness.start_worker(harness.pair(gateway))
    healthy_series = scrape_series(gateway)
    api.run("sleep 100", timeoutMs=100)
    running_id = api.start("echo begun; sleep 100")
    api.wait_for_output(running_id, "begun")
    api.start("true")
    timeout_query = 'sum(increase(workbridge_operations_total{code="timed_out"}[10m])) > bool 0'
    assert_alerts(
        healthy_series, scrape_series(gateway), ["OperationQueuedTooLong"], true_query=timeout_query
    )

    worker.kill()
    worker.start()
    assert api.wait_until_finished(running_id)["ending"] == "OUTCOME_UNKNOWN"
    worker.kill()
    wait_until(lambda: scrape_metrics(gateway.admin)("queued_operations") == 0)
    wait_until(lambda: scrape_metrics(gateway.admin)("worker_online") == 0)
    assert api.call_command("true").code == "WORKER_OFFLINE"
    rejection_query = "sum(increase(workbridge_refusals_total[10m])) > bool 0"
    assert_alerts(
        healthy_series,
        scrape_series(gateway),
        ["WorkerOffline", "OutcomeUnknown"],
        true_query=rejection_query,
    )
    assert_alerts(healthy_series, {UP_SERIES: 0}, ["GatewayDown"])


def test_stopped_postgres(harness, postgres, postgres_url, assert_alerts):
    gateway = harness.start_gateway("--database-url", postgres_url)
    healthy_series = scrape_series(gateway)
    assert get_health_statuses(gateway) == (200, 200)
    postgres.stop()
    assert get_health_statuses(gateway) == (200, 503)
    assert_alerts(healthy_series, scrape_series(gateway), ["StoreDown", "StoreErrors"])
    postgres.start()
    wait_until(lambda: get_health_statuses(gateway) == (200, 200))


def test_small_disks(harness, assert_alerts):
    state = harness.make_unique_path("state")
    gateway = harness.start_gateway(state=state, prefix=mount_tmpfs(harness, state).prefix)
    worker_state = harness.pair(gateway)
    harness.start_worker(worker_state, prefix=mount_tmpfs(harness, worker_state).prefix)
    expected_alerts = ["GatewayDiskSpaceLow", "WorkerDiskSpaceLow"]
    assert_alerts({}, scrape_series(gateway), expected_alerts, ignored_alerts="")
    assert get_health_statuses(gateway) == (200, 200)
    fill_disk(gateway)
    assert get_health_statuses(gateway) == (200, 503)


def test_the_manual_lists_every_alert():
    manual = (ROOT / "docs/guides/monitoring.md").read_text()
    documented_names = re.findall(r"^\| `(Workbridge\w+)`", manual, re.MULTILINE)
    assert documented_names == re.findall(r"alert: (\w+)", RULE_FILE.read_text())

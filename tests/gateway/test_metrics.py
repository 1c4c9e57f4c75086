"""`/metrics`, read with Prometheus's own parser."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.dashboard.viewers import create_token
from tests.harness.api import QUEUE_WAIT
from tests.harness.waiting import wait_until


@pytest.fixture(scope="module")
def up(module_harness):
    return module_harness.start_up("--slots", 3, "--max-queued", 1)


def request_metrics(api, headers=None):
    return api.with_changes(url=api.url.removesuffix("/v1")).request(
        "GET", "/metrics", headers=headers
    )


def scrape_metrics(api):
    """Return a function that sums the samples matching a name and labels (None if none do)."""
    response = request_metrics(api)
    assert response.status == 200, response.body
    families = text_string_to_metric_families(response.body.decode())
    samples = [sample for family in families for sample in family.samples]

    def sum_samples(name, **labels):
        values = [
            sample.value
            for sample in samples
            if sample.name == f"workbridge_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    return sum_samples


def test_waits_runs_slots_and_outcomes_are_counted(up):
    api = up.api
    api.run("true")
    api.run("exit 3")
    api.run("sleep 100", timeoutMs=300)
    api.call_tool("read_file", path="missing")
    running = api.start("echo begun; sleep 100")
    api.wait_for_output(running, "begun")
    assert api.call_command("true", {QUEUE_WAIT: "120"}).code == "WORKSPACE_QUEUE_TIMEOUT"
    queued = api.start("true")
    assert api.call_command("true").code == "WORKER_QUEUE_FULL"

    sum_while_busy = scrape_metrics(api)
    assert (
        sum_while_busy("slots", pool="command"),
        sum_while_busy("slots_in_use", pool="command"),
    ) == (3, 1)
    assert (
        sum_while_busy("queued_operations", workspace="repo")
        == sum_while_busy("running_operations")
        == 1
    )
    assert sum_while_busy("refusals_total", code="WORKER_QUEUE_FULL") == 1

    api.cancel(queued)
    api.cancel(running)
    api.wait_until_finished(running)
    sum_when_idle = scrape_metrics(api)
    assert sum_when_idle("slots_in_use") == sum_when_idle("queued_operations") == 0
    for state, code in (
        ("completed", "ok"),
        ("completed", "nonzero_exit"),
        ("completed", "timed_out"),
        ("failed", "NOT_FOUND"),
        ("failed", "WORKSPACE_QUEUE_TIMEOUT"),
        ("cancelled", "CANCELLED"),
        ("cancelled", "signal"),
    ):
        assert sum_when_idle("operations_total", state=state, code=code) == 1, code
    assert sum_when_idle("operations_total") == sum_when_idle("queue_wait_seconds_count") == 7
    labels = {"operation": "execute_command"}
    assert sum_when_idle("run_seconds_count", **labels) == 4
    assert sum_when_idle("run_seconds_bucket", le="+Inf", **labels) == 4
    assert sum_when_idle("queue_wait_seconds_bucket", le="0.1", **labels) < 6
    assert sum_when_idle("queue_wait_seconds_sum", **labels) >= 0.12


def test_metrics_are_filtered_by_the_viewers_role(module_harness, up):
    other_worker = module_harness.start_worker(
        module_harness.pair(up, "other"), roots=[module_harness.create_repository("remote")]
    )
    owner = up.api.with_changes(
        token=create_token(module_harness, up, "--worker-id", "other", "--owner")
    )
    owner.run("true", workspaceId="remote")

    assert scrape_metrics(up.admin)("worker_connected") == 2
    assert scrape_metrics(up.admin)("operations_total", worker="other") == 1
    assert scrape_metrics(owner)("operations_total") == 1
    assert not re.search(b'"local"|process_', request_metrics(owner).body)
    assert b'"other"' not in request_metrics(up.api).body
    assert (
        request_metrics(up.api.with_changes(token=create_token(module_harness, up))).code
        == "FORBIDDEN"
    )
    assert request_metrics(up.api.with_changes(token=None)).code == "UNAUTHENTICATED"

    other_worker.kill()
    wait_until(lambda: scrape_metrics(owner)("worker_connected") == 0)
    assert scrape_metrics(owner)("worker_online") == 1


def test_the_manual_lists_every_metric_and_openmetrics_is_served_on_request(up):
    response = request_metrics(up.api, {"Accept": "application/openmetrics-text; version=1.0.0"})
    assert response.headers.get_content_type() == "application/openmetrics-text"
    assert b"_created" not in response.body
    manual = (Path(__file__).parents[2] / "docs/guides/monitoring.md").read_text()
    documented_names = re.findall(r"^\| `(workbridge_\w+?)(?:_total)?`", manual, re.MULTILINE)
    assert sorted(documented_names) == sorted(re.findall(r"# TYPE (\w+)", response.body.decode()))


def test_start_up_imports_neither_prometheus_nor_the_openapi_document():
    script = """
import sys, workbridge.gateway.server
print(*sys.modules)"""
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "workbridge.gateway.http.routes.monitoring" in module_names
    assert not {"prometheus_client", "workbridge.gateway.http.openapi"} & set(module_names)

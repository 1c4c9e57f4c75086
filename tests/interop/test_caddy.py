"""`deploy/Caddyfile` with the real Caddy. Only its addresses are changed."""

from pathlib import Path

import pytest

from tests.end_to_end.librechat.durable_client import DurableRequest, build_wait_command
from tests.harness.daemons import Daemon, reserve_port
from tests.harness.jwts import SIGNER
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.interop

CADDYFILE = Path(__file__).parents[2] / "deploy/Caddyfile"


def start_caddy(harness, gateway, config):
    """Start Caddy with `config` in front of `gateway`, and return the API's URL."""
    port, directory = reserve_port(), harness.make_unique_path("caddy")
    directory.mkdir()
    config = config.replace("code.example.com {", f"http://127.0.0.1:{port} {{\nbind 127.0.0.1")
    config = config.replace(":8750", f":{gateway.port}")
    (directory / "Caddyfile").write_text(f"{{\nadmin off\n}}\n{config}")
    env = harness.build_environment(
        None, {"XDG_DATA_HOME": directory, "XDG_CONFIG_HOME": directory}
    )
    caddy = Daemon(["caddy", "run", "--config", directory / "Caddyfile"], env, directory / "log")
    harness.daemons.append(caddy)
    caddy.start(wait=False).wait_for_log("serving initial configuration")
    return f"http://127.0.0.1:{port}/v1"


@pytest.fixture
def deployment(harness):
    """A gateway, and a user and a worker that reach it through Caddy."""
    gateway = harness.start_gateway(env=SIGNER.env | {"JOB_TIMEOUT": "1000"})
    url = start_caddy(harness, gateway, CADDYFILE.read_text())
    worker = harness.start_worker(harness.pair(gateway, url=url))
    return gateway, SIGNER.create_user_api(gateway).with_changes(url=url), worker.root


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_durable_requests_survive_a_restart_and_run_once(harness, deployment, stop_method):
    gateway, user, root = deployment
    control_config = CADDYFILE.read_text().replace("lb_try_duration 30s", "")
    control_user = user.with_changes(url=start_caddy(harness, gateway, control_config))
    command = f"echo first >> runs; {build_wait_command('go')}"
    running = DurableRequest(user, command=command, timeoutMs=300_000).submit()
    running.wait_for_state("admitted")

    getattr(gateway, stop_method)()
    poll = running.send("GET")
    submitted = DurableRequest(user, command="echo second >> runs")
    submission = submitted.send_post()
    assert control_user.get("/workspace-tools/capabilities").status == 502
    gateway.start()

    assert poll.read_response().expect_json()["state"] == "admitted"
    submission.read_response().expect_json(202)
    (root / "go").touch()
    submitted.wait_for_state("completed")
    assert running.wait_for_state("completed")["result"]["exitCode"] == 0
    assert (root / "runs").read_text() == "first\nsecond\n"


def test_keep_alive_bytes_pass_and_a_disconnect_cancels_the_command(deployment):
    _, user, _ = deployment
    call = user.send_command("sleep 600", timeoutMs=300_000)
    response = call.connection.getresponse()
    assert (response.status, response.read(1)) == (200, b" ")
    operation_id = response.headers["X-Workbridge-Operation-Id"]
    call.drop()
    wait_until(lambda: user.get_operation(operation_id)["state"] == "cancelled")

"""Simulates LibreChat and its user, with a gateway and a worker in separate processes."""

import os
import subprocess
from pathlib import Path

import yaml

from tests.end_to_end.librechat.durable_client import DurableRequest, build_wait_command
from tests.harness import librechat_checker
from tests.harness.api import Api
from tests.harness.daemons import BIN, Daemon, reserve_port
from tests.harness.jwts import Signer
from tests.harness.relay import Relay
from tests.harness.waiting import WAIT_TIMEOUT, wait_until

WORKER = "code-x7_Qm-2LpZ0aB9cD4eFg"
STATUS = f"/bridge/workers/{WORKER}/status"


def set_up_gateway(harness):
    """Start a gateway, and configure the client only from what `librechat-config` prints."""
    state, port = harness.make_unique_path("state"), reserve_port()
    stdout = harness.run_cli(
        "librechat-config", "--url", f"http://127.0.0.1:{port}", state=state
    ).stdout
    yaml_text, _, env_text = stdout.partition("# LibreChat's .env\n")
    env = dict(line.split("=", 1) for line in env_text.splitlines())
    (entry,) = yaml.safe_load(yaml_text)["endpoints"]["agents"]["statefulCodeSessions"][
        "environments"
    ]
    unset = {"CODEAPI_BRIDGE_TOKEN": None, "WORKBRIDGE_TOKEN": None}
    gateway = harness.start_gateway(state=state, port=port, env=unset)
    admin = Api(entry["baseURL"], env[entry["pairing"]["tokenEnv"]])
    return gateway, admin, Signer.from_librechat_env(env)


def build_setup_commands(url, code):
    """Return the two shell commands that LibreChat displays for connecting a machine."""
    return (
        f"librechat-code pair '{url}' '{code}' --worker-id '{WORKER}'",
        f"LIBRECHAT_CODE_WORKER_ID='{WORKER}' librechat-code run --default-workspace "
        "--allow-workspace-writes --allow-workspace-commands",
    )


def connect_machine(harness, admin):
    """Pair and start a worker by running the commands that LibreChat displays."""
    binding = {"tenantId": "legacy", "principal": {"type": "user", "id": "alice"}}
    response = admin.post("/bridge/pairings", {"workerId": WORKER, "binding": binding})
    code = response.expect_json()["code"]
    pair_command, run_command = build_setup_commands(admin.url, code)
    home_env = {
        "HOME": harness.make_unique_path("home"),
        "XDG_DATA_HOME": None,
        "XDG_STATE_HOME": None,
    }
    home_env["HOME"].mkdir()
    env = harness.build_environment(None, home_env | {"PATH": f"{BIN}:{os.environ['PATH']}"})
    subprocess.run(["bash", "-c", pair_command], env=env, check=True, timeout=WAIT_TIMEOUT)
    worker = Daemon(["bash", "-c", run_command], env, harness.make_unique_path("log"))
    harness.daemons.append(worker)
    return worker.start()


def get_workspace_entry(admin):
    response = admin.get(STATUS)
    librechat_checker.check_worker_status(WORKER, response.body, late=True)
    assert response.expect_json()["ready"]
    (entry,) = response.json["capabilities"]["workspaceTools"]["workspaces"]
    return entry


def check_every_tool(user):
    created = user.call_tool(
        "write_file", path="src/app.py", content="x = 1\ny = 2\n", overwrite=False
    )
    assert created.expect_json()["created"]
    assert user.call_tool("list_files").expect_json()["paths"] == ["AGENTS.md", "src/app.py"]
    (match,) = user.call_tool("search_text", query="y =").expect_json()["matches"]
    assert (match["path"], match["line"]) == ("src/app.py", 2)
    edit = {"path": "src/app.py", "edits": [{"oldText": "y = 2", "newText": "print(x)"}]}
    preview = user.call_tool("preview_edit", **edit).expect_json()
    user.call_tool("edit_file", expectedBaseSha256=preview["baseSha256"], **edit).expect_json()
    assert user.call_tool("edit_file", **edit).code == "EDIT_CONFLICT"
    assert (
        user.call_tool("read_file", path="src/app.py").expect_json()["content"] == "x = 1\nprint(x)"
    )
    assert user.run_for_stdout("cat app.py", cwd="src") == preview["content"]


def check_lost_post_is_retried(harness, gateway, user, root):
    relay = harness.register_cleanup(Relay(gateway.port))
    request = DurableRequest(
        user.with_changes(url=relay.url), command="echo ran >> count; " + build_wait_command("go")
    )
    relay.stall()  # the POST never arrives
    lost = request.send_post()
    lost.drop()
    relay.cut()
    request.api = user
    assert request.get().status == 404
    lost = request.send_post()  # this one arrives, and its response is lost
    wait_until((root / "count").exists)
    lost.drop()
    assert request.post().expect_json(202)["state"] in ("queued", "admitted")
    (root / "go").touch()
    assert request.wait_for_state("completed")["result"]["exitCode"] == 0
    assert (root / "count").read_text() == "ran\n"


def check_stop_button_cancels(user, root):
    call = user.send_command("touch began; sleep 600", timeoutMs=300_000)
    wait_until((root / "began").exists)
    call.drop()
    request = DurableRequest(user, command="sleep 600", timeoutMs=300_000).submit()
    request.wait_for_state("admitted")  # implies that the first command has ended
    assert request.delete().expect_json()["cancelRequested"]
    request.wait_for_state("cancelled")
    assert [item["state"] for item in user.list_operations(limit=2)] == ["cancelled", "cancelled"]


def test_librechat_uses_a_machine_from_pairing_to_revocation(harness):
    gateway, admin, signer = set_up_gateway(harness)
    offline = {"protocolVersion": 1, "workerId": WORKER, "online": False, "ready": False}
    assert admin.get(STATUS).expect_json() == offline
    worker = connect_machine(harness, admin)
    user = signer.create_user_api(gateway, "alice", WORKER).with_changes(
        workspace=get_workspace_entry(admin)["id"]
    )
    root = Path(user.run_for_stdout("pwd").strip())

    (root / "AGENTS.md").write_text("Be brief.\n")
    (snapshot,) = wait_until(lambda: get_workspace_entry(admin)["instructions"])
    read = user.call_tool("read_file", path=snapshot["path"], instructionSha256=snapshot["sha256"])
    assert read.expect_json()["content"] == "Be brief.\n"

    check_every_tool(user)
    assert user.get("/workspace-tools/capabilities").expect_json()["durableWorkspaceRequests"] == 1
    check_lost_post_is_retried(harness, gateway, user, root)
    check_stop_button_cancels(user, root)

    running = DurableRequest(user, command="sleep 600", timeoutMs=300_000).submit()
    running.wait_for_state("admitted")
    queued = DurableRequest(user, command="touch never").submit()
    for body in (None, {}):
        revoked = admin.post(f"/bridge/workers/{WORKER}/revoke", body).expect_json()
        assert revoked == {"protocolVersion": 1, "revoked": True}
    assert admin.get(STATUS).expect_json() == offline
    assert user.call_command("true").code == "WORKER_OFFLINE"
    assert running.wait_for_state("failed")["error"]["code"] == "ASSIGNMENT_EXPIRED"
    assert queued.wait_for_state("failed")["error"]["code"] == "WORKER_OFFLINE"
    assert worker.wait() != 0
    assert "revoked" in worker.log
    assert not (root / "never").exists()
    assert admin.token not in gateway.log
    assert user.token not in gateway.log

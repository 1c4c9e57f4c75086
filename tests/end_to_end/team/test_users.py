"""Users, their tokens and their audit entries, on both databases."""

import base64
import json
import os

import pytest

from tests.harness.api import OPERATIONS
from tests.harness.daemons import ADMIN_TOKEN
from tests.harness.waiting import wait_until
from workbridge.protocol.link.frames import ENROL_PATH

CONVERSATION = {"workspaceInstanceId": "c" * 64}
WORKER_HEADER = "X-LibreChat-Code-Worker-ID"
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}


def read_audit(api, **query):
    return api.get("/audit", limit=1000, **query).expect_json()["entries"]


def pair_new_key(team, worker_id):
    code = team.admin.post("/bridge/pairings", {"workerId": worker_id}).expect_json()["code"]
    public_key = base64.b64encode(os.urandom(32)).decode()
    body = {"workerId": worker_id, "code": code, "publicKey": public_key}
    team.admin.post(ENROL_PATH, body).expect_json()


@pytest.mark.parametrize("user", ["dave", None])
def test_a_new_secret_keeps_the_worktree_the_keys_and_the_running_job(team, user):
    old = team.create_user(user, name="label")
    keyed_call = ("echo x >> count; wc -l < count", {"Idempotency-Key": "once"})
    first = old.call_command(*keyed_call, **CONVERSATION)
    job_id = old.run_for_stdout("job start 'sleep 600'", **CONVERSATION).split()[0]
    if user:
        new = team.create_user(user)
        team.revoke(old)
    else:
        rotated = team.admin.post("/tokens/rotate", {"token": old.token}).expect_json()
        new = old.with_changes(token=rotated["token"])
    assert old.get(OPERATIONS).status == 401
    assert new.call_command(*keyed_call, **CONVERSATION).id == first.id
    assert new.run_for_stdout("cat count", **CONVERSATION) == "x\n"
    assert job_id in new.run_for_stdout("job list", **CONVERSATION)
    (job,) = new.list_operations(state="queued,running")
    assert (job["via"], job["user"]) == ("job", user or "label")
    new.cancel(job["operationId"])
    assert new.wait_until_finished(job["operationId"])["state"] == "cancelled"


def test_revocation_cancels_queued_operations_and_removal_running_ones(team):
    erin, frank, spare = (team.create_user(name) for name in ("erin", "frank", "frank"))
    running_id = team.start_gated_command("erin", erin)
    revoked_id, kept_id = (api.start(f"echo {id(api)} >> runs") for api in (erin, frank))
    team.revoke(frank)
    team.run_on_database("token", "revoke", erin.token)
    assert team.api.wait_until_finished(revoked_id)["state"] == "cancelled"
    assert team.api.get_operation(running_id)["state"] == "running"
    removed = json.loads(team.run_on_database("user", "remove", "erin", "--json").stdout)
    assert removed["cancelledOperationCount"] == 1
    assert team.api.wait_until_finished(running_id)["state"] == "cancelled"
    assert spare.wait_until_finished(kept_id)["ending"] == "ok"
    assert team.runs[-2:] == ["erin", str(id(frank))]
    assert [document["user"] for document in team.api.list_operations(user="erin")] == ["erin"] * 2


def test_a_running_command_of_a_revoked_user_starts_no_job(team):
    gail = team.create_user("gail")
    command = "echo ready; until [ -e gail.go ]; do sleep 0.05; done; job start true"
    operation_id = gail.start(command)
    gail.wait_for_output(operation_id, "ready")
    team.revoke(gail)
    team.release("gail")
    assert "revoked" in team.api.wait_until_finished(operation_id)["result"]["stderr"]


def test_a_read_only_token_reads_and_changes_nothing(team):
    reader = team.create_user("hana", readOnly=True, owner=True)
    assert reader.call_tool("read_file", path="README.md").status == 200
    operation_id = team.api.call_command("true").id
    assert reader.get_operation(operation_id)["state"] == "completed"
    responses = [
        reader.call_command("true"),
        reader.call_command("job list"),
        reader.call_tool("write_file", path="a", content=""),
        reader.call_tool("undo"),
        reader.post("/exec/programmatic", {"lang": "bash", "code": "true"}),
        reader.post(f"{OPERATIONS}/{operation_id}/cancel"),
        reader.request("PUT", f"/workspace-tools/transfers/{'t' * 16}?offset=0", b"x"),
        reader.request("GET", "/workspace-tools/ports/3000?workspaceId=repo", None, UPGRADE),
    ]
    assert [response.code for response in responses] == ["FORBIDDEN"] * len(responses)


def test_an_expired_token_is_rejected_until_it_is_rotated_with_a_new_expiry(team):
    ivan = team.create_user("ivan", expiresInSeconds=0.001)
    wait_until(lambda: "expired" in ivan.get(OPERATIONS).json.get("error", ""))
    assert team.admin.post("/tokens/rotate", {"token": ivan.token}).status == 400
    body = {"token": ivan.token, "expiresInSeconds": 600}
    ivan.token = team.admin.post("/tokens/rotate", body).expect_json()["token"]
    assert ivan.list_operations() == []
    users = team.admin.get("/users").expect_json()["users"]
    assert "lastUsedAt" in next(user for user in users if user["name"] == "ivan")


def test_tokens_do_not_reach_the_next_machine_with_a_worker_id(team):
    pair_new_key(team, "cara")
    owner = team.create_user("cara", workerIds=["cara"], owner=True)
    guest = team.create_user("jon", workerIds=["cara", "local"])
    on_cara, on_local = (
        guest.with_changes(headers={WORKER_HEADER: worker_id}) for worker_id in ("cara", "local")
    )
    env = {"WORKBRIDGE_TOKEN": guest.token, "WORKBRIDGE_WORKER": "local"}
    executed = team.harness.run_cli("exec", "-n", "--url", guest.url, "echo jon", env=env)
    assert executed.stdout == "jon\n", executed.stderr
    pair_new_key(team, "cara")
    assert (owner.get(OPERATIONS).status, on_cara.get(OPERATIONS).status) == (401, 200)
    owner = team.create_user("cara", workerIds=["cara"], owner=True)
    team.admin.post("/bridge/workers/cara/revoke").expect_json()
    pair_new_key(team, "cara")
    statuses = [api.get(OPERATIONS).status for api in (owner, on_cara, on_local)]
    assert statuses == [401, 403, 200]
    next_owner = team.create_user("kim", workerIds=["cara"], owner=True)
    assert "worker_revoked" not in [entry["event"] for entry in read_audit(next_owner)]


def test_a_listing_filter_is_applied_or_refused(team):
    lena, mark = team.create_user("lena"), team.create_user("mark")
    operation_id = lena.call_command("true").id
    (document,) = team.api.list_operations(principal="user:lena")
    assert document["operationId"] == operation_id
    assert mark.list_operations(principal="user:lena") == mark.list_operations(user="lena") == []
    assert lena.list_operations(workerId="other") == []
    assert team.api.get(OPERATIONS, owner="lena").code == "BAD_REQUEST"


def test_token_create_uses_the_admin_token_or_refuses_without_the_database(team):
    state = team.harness.make_unique_path("state")
    refused = team.harness.run_cli("token", "create", state=state)
    assert (refused.returncode, refused.stdout) == (78, "")
    assert not (state / "gateway.db").exists()
    env = {"CODEAPI_BRIDGE_TOKEN": ADMIN_TOKEN, "WORKBRIDGE_URL": team.gateway.url}
    flags = ("--user", "nina", "--worker-id", "local", "--worker-id", "bne", "--expires", "1d")
    created = team.harness.run_cli("token", "create", *flags, state=state, env=env)
    assert "no worker bne is paired" in created.stderr
    assert team.api.with_changes(token=created.stdout.strip()).list_operations() == []


def test_each_viewer_sees_its_part_of_the_audit_log_and_never_contents(team):
    olga, pete = team.create_user("olga"), team.create_user("pete")
    command = "touch audited; exit 3 # " + "x" * 5000
    olga.run(command, env={"KEY": "secret-variable"}, stdin="secret-input")
    olga.call_tool("write_file", path="note", content="secret-content").expect_json()
    olga.call_tool("read_file", path="note").expect_json()
    created, executed, written, read = entries = read_audit(olga)
    assert (created["event"], created["actor"]) == ("token_created", "admin")
    assert (executed["details"], executed["ending"]) == ({"command": command}, "exit 3")
    assert executed["changes"]["files"] == 1
    assert written["details"] == read["details"] == {"paths": ["note"]}
    assert "secret-" not in json.dumps(entries)
    assert read_audit(team.api, user="olga") == entries
    assert read_audit(pete, user="olga") == []
    for entry in entries:
        entry.pop("details", None)
    assert read_audit(team.admin, user="user:olga") == entries
    assert read_audit(team.admin, user="olga", since=written["time"], until=read["time"]) == [
        written
    ]


def test_failed_authentication_is_audited_at_a_limited_rate(team):
    stranger = team.api.with_changes(token="a.b.c")
    assert {stranger.get(OPERATIONS).status for _ in range(10)} == {401}
    entries = [entry for entry in read_audit(team.admin) if "JWT" in entry.get("cause", "")]
    assert [entry["event"] for entry in entries] == ["authentication_failed"]

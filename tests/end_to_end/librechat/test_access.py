"""Authorization of LibreChat's routes, and the worker status that LibreChat reads."""

import json

from tests.end_to_end.librechat.durable_client import DurableRequest, build_wait_command
from tests.harness import librechat_checker
from tests.harness.api import OPERATIONS
from tests.harness.jwts import SIGNER, Signer

STATUS = "/bridge/workers/local/status"


def test_a_bad_token_runs_nothing_on_either_route(gateway, alice):
    claims = {"code_worker_id": "local"}
    tokens = {
        None: 401,
        SIGNER.mint(iat=1, nbf=1, exp=300, **claims): 401,
        SIGNER.mint(iss="another-app", **claims): 401,
        Signer().mint(**claims): 401,
        SIGNER.mint(header={"alg": "none"}, sign=lambda text: b"", **claims): 401,
        SIGNER.mint(code_worker_id="other"): 403,
        SIGNER.mint(): 403,
        gateway.admin.token: 403,
    }
    for token, status in tokens.items():
        api = alice.with_changes(token=token)
        assert api.call_command("touch ran").status == status
        assert DurableRequest(api, command="touch ran").post().status == status
    assert not (gateway.root / "ran").exists()


def test_one_user_or_tenant_never_sees_anothers_operations(gateway, alice):
    own_request = DurableRequest(alice, command=f"echo secret; {build_wait_command('seen')}")
    operation_path = f"{OPERATIONS}/{own_request.post().id}"
    for other in (
        SIGNER.create_user_api(gateway, "bob"),
        SIGNER.create_user_api(gateway, "alice", tenant="acme"),
    ):
        assert other.list_operations() == []
        other_request = DurableRequest(other, "list_files", request_id=own_request.id)
        responses = [
            other_request.get(),
            other_request.delete(),
            other.post(f"{operation_path}/cancel"),
        ]
        responses += [other.get(operation_path), other.get(f"{operation_path}/output")]
        assert {response.status for response in responses} == {404}
        assert "paths" in other_request.submit().wait_for_state("completed")["result"]
        assert "blockedBy" not in other.get_operation(other.start("true"))
    (gateway.root / "seen").touch()
    assert own_request.wait_for_state("completed")["result"]["stdout"] == "secret\n"


def test_a_worker_serves_only_the_tenant_that_paired_it(module_harness, gateway):
    def read_as_tenant(tenant):
        user = SIGNER.create_user_api(gateway, "alice", "acme-vm", tenant).with_changes(
            workspace="acme"
        )
        return user.call_tool("read_file", path="README.md"), user.get(
            "/workspace-tools/workspaces"
        )

    state = module_harness.pair(gateway, "acme-vm", tenant="acme")
    module_harness.start_worker(state, roots=[module_harness.create_repository("acme")], allow=())
    assert [response.status for response in read_as_tenant("acme")] == [200, 200]
    assert [response.code for response in read_as_tenant("legacy")] == ["WORKER_UNAUTHORIZED"] * 2
    tools = gateway.admin.get("/bridge/workers/acme-vm/status").expect_json()["capabilities"][
        "workspaceTools"
    ]
    assert tools["operations"] == ["read_file", "search_text", "list_files"]
    assert not {"programmaticLanguages", "editFileFeatures", "commandFeatures"} & set(tools)

    code = gateway.admin.post("/bridge/pairings", {"workerId": "acme-vm"}).expect_json()["code"]
    enrolment = {"workerId": "acme-vm", "code": code, "publicKey": "A" * 43 + "="}
    gateway.admin.with_changes(token=None).post("/bridge/enrol", enrolment).expect_json()
    assert [response.code for response in read_as_tenant("acme")] == ["WORKER_UNAUTHORIZED"] * 2


def test_a_pairing_code_works_once_for_its_worker_until_revocation(gateway):
    def create_pairing_code():
        return gateway.admin.post("/bridge/pairings", {"workerId": "vm"}).expect_json()["code"]

    def enrol_worker(code, worker_id="vm"):
        body = {"workerId": worker_id, "code": code, "publicKey": "A" * 43 + "="}
        return gateway.admin.with_changes(token=None).post("/bridge/enrol", body).status

    code, unused_code = create_pairing_code(), create_pairing_code()
    assert [enrol_worker(code, "local"), enrol_worker(code), enrol_worker(code)] == [401, 200, 401]
    assert gateway.admin.post("/bridge/workers/vm/revoke").expect_json()["revoked"]
    assert enrol_worker(unused_code) == 401
    assert gateway.admin.post("/bridge/workers/never-seen/revoke").expect_json()["revoked"]


def test_only_the_admin_token_reaches_the_bridge(gateway, alice):
    for api in (alice, gateway.api, alice.with_changes(token=None)):
        assert api.get(STATUS).status == 401
        assert api.post("/bridge/pairings", {"workerId": "vm"}).status == 401
        assert api.post("/bridge/workers/local/revoke").status == 401
    assert gateway.admin.get("/bridge/workers/-vm/status").status == 400
    assert gateway.admin.post("/bridge/pairings", {"workerId": "vm", "binding": {}}).status == 400


def test_the_default_status_is_valid_for_v088_and_lists_every_feature_it_supports(gateway, alice):
    response = gateway.admin.get(STATUS)
    librechat_checker.check_worker_status("local", response.body, late=False)
    limits = alice.get("/workspace-tools/capabilities").expect_json()
    for name in ("requestBudgetMs", "maxOperationTimeoutMs", "maxCommandTimeoutMs"):
        assert response.json[name] == limits[name]
    tools = response.json["capabilities"]["workspaceTools"]
    assert set(tools["operations"]) == librechat_checker.OPERATIONS
    assert tools["programmaticLanguages"] == ["bash"]
    assert tools["commandFeatures"] == ["detached"]
    assert tools["editFileFeatures"] == ["expected_base_sha256", "tolerant_match", "replace_all"]
    assert "commandResultFeatures" not in tools
    assert "laneGit" not in alice.run("true")


def test_one_setting_adds_what_only_later_builds_accept(harness):
    worktrees = ("--conversation-worktree-root", harness.make_unique_path("worktrees"))
    gateway = harness.start_up("--librechat-features=late", "--linked-worktree-lanes", *worktrees)
    tools = gateway.admin.get(STATUS).expect_json()["capabilities"]["workspaceTools"]
    assert "import_file" in tools["operations"]
    assert tools["commandResultFeatures"] == ["lane_git"]
    assert tools["workspaces"][0]["workspaceScopes"] == ["git_linked_worktree"]
    assert tools["workspaces"][0]["workspaceInstances"] == ["git_worktree"]
    assert gateway.api.run("true")["laneGit"]["branch"] == "main"
    assert (
        "librechat-config"
        in SIGNER.create_user_api(gateway).call_command("true").expect_json(401)["error"]
    )


def test_api_keys_are_rejected_with_instructions(alice):
    key = {"X-API-Key": "key"}
    assert (
        "Bearer"
        in alice.with_changes(token=None).call_command("true", key).expect_json(401)["error"]
    )
    assert "Bearer" in alice.call_command("true", key).expect_json(400)["error"]
    assert alice.call_command("true", {"X-CodeAPI-Expected-Profile": "default"}).status == 409


def test_an_api_token_is_bound_to_one_worker_stored_hashed_and_revoked_immediately(
    module_harness, gateway, alice
):
    def run_token_command(*arguments):
        result = module_harness.run_cli("token", *arguments, state=gateway.state)
        assert result.returncode == 0, result.stderr
        return result.stdout

    user_api = gateway.api.with_changes(token=run_token_command("create", "ci").strip())
    created_token = json.loads(run_token_command("create", "--owner", "--json"))
    owner_api = gateway.api.with_changes(token=created_token["token"])
    operation_path = f"{OPERATIONS}/{alice.call_command('true').id}"
    assert user_api.run_for_stdout("echo hi") == "hi\n"
    assert (user_api.get(operation_path).status, owner_api.get(operation_path).status) == (404, 200)
    assert user_api.call_command("true", {"X-LibreChat-Code-Worker-ID": "acme-vm"}).status == 403
    database_bytes = b"".join(path.read_bytes() for path in gateway.state.glob("gateway.db*"))
    assert created_token["id"].encode() in database_bytes
    assert created_token["token"].encode() not in database_bytes

    run_token_command("revoke", created_token["id"])
    assert owner_api.get(operation_path).status == 401
    (remaining_token,) = json.loads(run_token_command("list", "--json"))["tokens"]
    assert (remaining_token["name"], remaining_token["workerId"], remaining_token["owner"]) == (
        "ci",
        "local",
        False,
    )
    second_revocation = module_harness.run_cli(
        "token", "revoke", created_token["id"], state=gateway.state
    )
    assert (second_revocation.returncode, "no such token" in second_revocation.stderr) == (1, True)

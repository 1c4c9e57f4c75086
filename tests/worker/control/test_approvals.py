"""The owner sees what agents were refused, and allows it while the worker runs."""

import ensurepip
import shlex
import shutil
import sys
from pathlib import Path
from urllib.parse import parse_qs

import pytest

from tests.harness.daemons import ADMIN_TOKEN, OWNER_TOKEN
from tests.harness.directories import find_files_containing
from tests.worker.control.support import UNSET_PROXY_VARIABLES, Owner
from tests.worker.network.packages import PackageIndex
from tests.worker.network.servers import EchoHandler, run_server
from workbridge import WorkbridgeError
from workbridge.protocol.control import AddWorkspace, GetDashboardLink, Reload, RemoveWorkspace
from workbridge.worker.approvals import MAX_REQUESTS_PER_KIND

SECRET_HEADER = "X-Workbridge-Approval-Secret"
# Sandboxes send 127.0.0.1 to their own loopback, and every other address to the proxy.
SERVER_ADDRESS = "127.0.0.2"


@pytest.fixture(scope="module")
def up(module_harness):
    roots = [module_harness.create_repository(name) for name in ("api", "web")]
    # The socket's path is longer than `sun_path`.
    state = module_harness.directory / ("state-" + "x" * 110)
    return module_harness.start_up(roots=roots, state=state, env=UNSET_PROXY_VARIABLES)


@pytest.fixture
def owner(module_harness, up):
    owner = Owner(module_harness, up)
    yield owner
    for operation in up.api.list_operations(state="running"):
        up.api.cancel(operation["operationId"])
        up.api.wait_until_finished(operation["operationId"])
    owner.settings_file.unlink(missing_ok=True)
    owner.request_change(Reload())


def fetch_status(api, url, **fields):
    return api.run(f"curl -s -o /dev/null -w '%{{http_code}}' {url}", **fields)["stdout"]


def test_a_flood_of_refusals_gives_a_short_list(up, owner):
    script = """
import socket
for index in range(2000):
    with socket.create_connection(("127.0.0.1", 61080)) as proxy:
        host = f"host{index}.invalid" if index % 2 else "repeated.invalid"
        proxy.sendall(f"CONNECT {host}:443 HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n".encode())
        assert b" 403 " in proxy.recv(4096)
with socket.create_connection(("127.0.0.1", 61080)) as proxy:
    proxy.sendall(b"CONNECT <b>x</b>.invalid:443 HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n")
    assert b" 400 " in proxy.recv(4096)
"""
    operation_id = up.api.start(f"python3 -c {shlex.quote(script)}", workspaceId="web")
    assert up.api.wait_until_finished(operation_id)["result"]["exitCode"] == 0
    listing = owner.run_for_json("requests", "-w", "web")
    counts = {request["target"]: request["count"] for request in listing["requests"]}
    assert len(counts) == MAX_REQUESTS_PER_KIND
    assert counts["repeated.invalid"] == 1000
    assert listing["evicted"] == 1001 - MAX_REQUESTS_PER_KIND
    assert up.log.count(".invalid") < 100

    owner.deny("*.invalid")
    assert owner.list_requests() == []
    assert "has denied" in up.api.run("curl -s http://repeated.invalid")["stderr"]
    assert owner.list_requests() == []
    with pytest.raises(WorkbridgeError, match=r"--deny-domain \*.invalid takes precedence"):
        owner.allow("repeated.invalid")


def test_a_port_and_a_path_are_allowed_beside_a_server(up, owner, tmp_path):
    api = up.api
    (tmp_path / "data.txt").write_text("shared data")
    server_id = api.start("python3 -um http.server -b 127.0.0.1 8000", detached=True)
    api.wait_for_output(server_id, "Serving")
    with run_server(EchoHandler) as database:
        database_url = f"http://127.0.0.1:{database.port}/"
        assert fetch_status(api, database_url) == "000"
        assert api.run(f"cat {tmp_path}/data.txt")["exitCode"] == 1
        request = owner.wait_for_request(f":{database.port}")
        assert (request.kind, request.workspace_id) == ("port", "api")

        owner.allow(request.id)
        assert fetch_status(api, database_url) == "200"
        owner.run("allow", "-w", "api", "./data.txt", cwd=tmp_path)
        assert api.run_for_stdout(f"cat {tmp_path}/data.txt") == "shared data"
        assert api.run(f"echo >> {tmp_path}/data.txt")["exitCode"] == 1
        assert fetch_status(api, database_url) == "200"
        assert fetch_status(api, "http://127.0.0.1:8000/") == "200"
        assert fetch_status(api, database_url, workspaceId="web") == "000"
        assert api.run(f"cat {tmp_path}/data.txt", workspaceId="web")["exitCode"] == 1

        reader_id = api.start(
            f"echo started; until [ -e read ]; do sleep 0.05; done; cat {tmp_path}/data.txt",
            detached=True,
        )
        api.wait_for_output(reader_id, "started")
        # The server holds this port of the sandbox, which must not prevent other commands.
        owner.allow(":8000", workspace="api")
        assert fetch_status(api, "http://127.0.0.1:8000/") == "200"
        (up.root / "read").touch()
        assert api.wait_until_finished(reader_id)["result"]["stdout"] == "started\nshared data"

        owner.deny(f":{database.port}")
        owner.deny(tmp_path / "data.txt")
        assert fetch_status(api, database_url) == "000"
        assert api.run(f"cat {tmp_path}/data.txt")["stdout"] == ""
    assert api.get_operation(server_id)["state"] == "running"


def test_workspaces_change_beside_a_running_command(module_harness, up, owner):
    added = module_harness.create_repository("added")
    operation_id = up.api.start("echo started; until [ -e release ]; do sleep 0.05; done; echo ok")
    up.api.wait_for_output(operation_id, "started")
    assert f"Serving {added} as added" in owner.run("workspace", "add", ".", cwd=added)
    assert "until the worker stops" in owner.run("workspace", "remove", "web")
    listing = owner.run_for_json("workspace", "list")["workspaces"]
    assert [workspace["id"] for workspace in listing] == ["api", "added"]

    (added / "src").mkdir()
    assert owner.run("exec", "pwd", cwd=added / "src") == f"{added}/src\n"
    assert up.api.call_command("true", workspaceId="web").status >= 400
    (up.root / "release").touch()
    assert up.api.wait_until_finished(operation_id)["result"]["stdout"] == "started\nok\n"

    web = module_harness.create_repository("web")
    owner.request_change(AddWorkspace(argument=str(web), should_save=False))
    owner.request_change(RemoveWorkspace(workspace="added"))
    assert 'served-by = ["local"]' not in owner.settings_file.read_text()


def test_a_workspace_table_applies_to_its_workspace_alone(up, owner):
    owner.settings_file.write_text(
        '[workspace.api]\nenv = ["MODE=api"]\n[workspace.web]\nread-only = true\n'
    )
    owner.run("reload")
    assert up.api.run_for_stdout("echo $MODE") == "api\n"
    web = up.api.with_changes(workspace="web")
    assert web.call_command("touch x").code == "COMMAND_DISABLED"
    assert web.call_tool("write_file", path="x", content="").code == "WRITE_DISABLED"
    assert web.call_tool("read_file", path="README.md").status == 200

    owner.settings_file.write_text('[workspace.api]\ndirectory = "/other/api"\nenv = "MODE=api"\n')
    owner.request_change(Reload())
    assert up.api.run_for_stdout("echo $MODE") == "\n"
    with pytest.raises(WorkbridgeError, match="belongs to /other/api"):
        owner.allow("example.invalid", workspace="api")


def test_edits_keep_comments_and_a_refused_change_changes_nothing(up, owner):
    original = '# Mine\n[worker]\nallow-domain = [\n  "a.invalid",  # why\n]\n\n# The end\n'
    owner.settings_file.write_text(original)
    for request, expected_error in [
        (lambda: owner.allow(":61080"), "reserves that port"),
        (lambda: owner.allow(":70000"), "from 1 to 65535"),
        (lambda: owner.allow("https://b.invalid/"), "is not a request's id"),
        (lambda: owner.allow("req-000000"), "No request"),
        (lambda: owner.allow("/no/such/path"), "does not exist"),
        (lambda: owner.allow("b.invalid", workspace="other"), "No workspace other"),
        (lambda: owner.allow(owner.socket_path), "stays hidden"),
        (lambda: owner.allow(owner.settings_file, is_writable=True), "stays hidden"),
        (lambda: owner.request_change(AddWorkspace(argument=str(up.root / ".git"))), "nested"),
    ]:
        with pytest.raises(WorkbridgeError, match=expected_error):
            request()
        assert owner.settings_file.read_text() == original
    owner.allow("once.invalid", should_save=False)
    assert owner.settings_file.read_text() == original
    owner.allow("b.invalid")
    expected = original.replace("# why\n", '# why\n  "b.invalid",\n')
    assert owner.settings_file.read_text() == expected


def test_no_token_can_decide(up, owner):
    fetch_status(up.api, "http://token.invalid/")
    request = owner.wait_for_request("token.invalid")
    path = f"/dashboard/approvals/{request.id}?decision=allow"
    for api in up.api, up.admin:
        for secret in None, "", OWNER_TOKEN, ADMIN_TOKEN:
            headers = {} if secret is None else {SECRET_HEADER: secret}
            assert api.post(path, headers=headers).status in (401, 403)
            assert api.request("GET", "/dashboard/approvals", None, headers).status in (401, 403)
    assert not owner.settings_file.exists()

    link = owner.client.send_request(GetDashboardLink(), str)
    (secret,) = parse_qs(link.partition("#")[2])["approval"]
    headers = {SECRET_HEADER: secret}
    assert up.api.post("/dashboard/approvals/*?decision=allow", headers=headers).status == 404
    up.api.post(path, headers=headers).expect_json()
    assert "token.invalid" in owner.settings_file.read_text()
    assert find_files_containing(up.state, secret) == []
    assert secret not in up.log


def test_pip_waits_for_the_owner_and_the_approval_survives_a_restart(harness):
    roots = [harness.create_repository(name) for name in ("api", "web")]
    up = harness.start_up(roots=roots, env=UNSET_PROXY_VARIABLES)
    owner = Owner(harness, up)
    with run_server(PackageIndex, host=SERVER_ADDRESS) as index:
        authority = f"{SERVER_ADDRESS}:{index.port}"
        # pip runs from its wheel, which is much faster than creating an environment.
        pip_wheel = shutil.copy(next(Path(ensurepip.__file__).parent.glob("*/pip-*.whl")), up.root)
        pip = f"{Path(sys.executable).resolve()} {pip_wheel}/pip"
        owner.list_requests(is_watching=True)
        operation_id = up.api.start(
            f"{pip} install -q --no-compile --disable-pip-version-check --retries 0 --timeout 60 "
            f"--target lib --index-url http://{authority}/simple iniconfig"
        )
        request = owner.wait_for_request(authority, is_watching=True)
        assert request.waiting
        assert f"{request.id}  api  host  {authority}  (waiting)" in owner.run(
            "requests", "--no-json"
        )
        assert not index.seen
        assert "for workspace api" in owner.run("allow", request.id)
        result = up.api.wait_until_finished(operation_id)["result"]
        assert result["exitCode"] == 0, result
        assert (up.root / "lib/iniconfig").is_dir()

        assert owner.run("down") == "Stopped.\n"
        assert up.wait() == 0
        up.start()
        url = f"http://{authority}/simple/iniconfig"
        assert fetch_status(up.api, url) == "200"
        assert fetch_status(up.api, url, workspaceId="web") == "403"


def test_agents_reach_neither_the_settings_file_nor_the_socket(harness):
    root = harness.create_repository()
    state = harness.make_unique_path("state")
    # An owner's mistake mounts the socket's directory, and the settings are in the workspace.
    socket_directory = state / "up/local"
    socket_directory.mkdir(parents=True)
    env = {"XDG_CONFIG_HOME": root / "config"}
    up = harness.start_up("--allow-read", socket_directory, state=state, env=env)
    owner = Owner(harness, up)

    def check_file_is_unreachable():
        path = "config/workbridge/settings.toml"
        assert up.api.call_tool("write_file", path=path, content="x").code == "INVALID_PATH"
        assert up.api.call_tool("read_file", path=path).code == "INVALID_PATH"
        for command in f"cat {path}", f"echo x > {path}", "mv config old", "mv config/* old":
            assert up.api.run(command)["exitCode"] == 1, command

    check_file_is_unreachable()
    assert not owner.settings_file.exists()
    owner.allow("a.invalid")
    check_file_is_unreachable()

    script = """
import socket
connection = socket.socket(socket.AF_UNIX)
connection.connect("control.sock")
connection.sendall(b'{"type": "Decide", "target": "*", "is_allowed": true}\\n')
print(connection.recv(4096))
"""
    stdout = up.api.run_for_stdout(f"cd {socket_directory} && python3 -c {shlex.quote(script)}")
    assert "from outside any sandbox" in stdout
    assert owner.settings_file.read_text() == '[worker]\nallow-domain = ["a.invalid"]\n'


def test_a_remote_gateway_cannot_decide_and_can_revoke(harness):
    gateway = harness.start_gateway()
    worker = harness.start_worker(harness.pair(gateway), env=UNSET_PROXY_VARIABLES)
    owner = Owner(harness, worker)
    assert fetch_status(gateway.api, "http://remote.invalid/") == "403"
    request = owner.wait_for_request("remote.invalid")
    path = f"/dashboard/approvals/{request.id}?decision=allow"
    assert gateway.api.post(path, headers={SECRET_HEADER: ""}).code == "FORBIDDEN"
    with pytest.raises(WorkbridgeError, match="no gateway of its own"):
        owner.client.send_request(GetDashboardLink(), str)

    options = {"state": gateway.state, "env": {"CODEAPI_BRIDGE_TOKEN": ADMIN_TOKEN}}
    listing = harness.run_cli("worker", "list", "--no-json", **options)
    assert listing.stdout.splitlines()[1].split()[:3] == ["local", "connected", "now"]
    assert harness.run_cli("worker", "revoke", "local", **options).stdout == "Revoked local.\n"
    assert worker.wait() == 78

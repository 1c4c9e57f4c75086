"""A command's variables, input, terminal and live output, through the SDK and HTTP."""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
import requests

from tests.client.support import Deployment
from tests.harness.cluster import Cluster
from tests.harness.records import query_sqlite
from tests.harness.waiting import wait_until
from workbridge import NotStarted, WorkbridgeError

DATA = random.Random(0).randbytes(6 << 20)
SMALL_RETENTION = ("--output-head-bytes", 100_000, "--output-tail-bytes", 100_000)


@pytest.fixture(scope="module")
def cluster(module_harness):
    return Cluster(module_harness, *SMALL_RETENTION)


@pytest.fixture(scope="module")
def deployment(module_harness, cluster):
    return Deployment(module_harness, cluster.gateway, cluster.root)


@pytest.fixture
def workspace(deployment):
    with deployment.create_client() as client:
        yield client.workspace()


def post_input(deployment, operation, token=None, **body):
    return requests.post(
        f"{deployment.url}/workspace-tools/operations/{operation.id}/input",
        json=body,
        headers={"Authorization": f"Bearer {token or deployment.token}"},
    )


def wait_for_text(operation, text):
    wait_until(lambda: text.encode() in operation.output().data, f"the output {text!r}")


def test_variables_of_any_name_reach_one_command_only(workspace):
    env = {"a.b": "it's\n$x", "UID": "7", "EMPTY": ""}
    assert workspace.run("printenv a.b UID EMPTY", env=env).stdout == "it's\n$x\n7\n\n"
    assert workspace.run("printenv a.b").exit_code == 1


@pytest.mark.parametrize("env", [{"": "x"}, {"a=b": "x"}, {"a": "\0"}, {"a": "x" * 200_000}])
def test_an_invalid_variable_is_rejected(workspace, env):
    with pytest.raises(NotStarted, match="`env`"):
        workspace.run("true", env=env)


def test_variables_do_not_let_a_job_command_bypass_the_lock(workspace):
    holder = workspace.start("sleep 60")
    with pytest.raises(NotStarted) as error:
        workspace.run("job list", env={"BASH_ENV": "script"}, queue_timeout=0.1)
    assert error.value.code == "WORKSPACE_QUEUE_TIMEOUT"
    holder.cancel()


def test_input_and_variables_are_not_kept_or_logged(workspace, cluster):
    result = workspace.run("wc -c", stdin="secret-input", env={"KEY": "secret-value"})
    assert result.stdout == "12\n"
    rows = query_sqlite(cluster.gateway.state / "gateway.db", "SELECT * FROM operations")
    recorded = f"{rows}{cluster.api.list_operations()}"
    recorded += "".join(map(str, (cluster.gateway.log, cluster.worker.log)))
    assert "wc -c" in recorded
    assert not any(text in recorded for text in ("secret-", "c2VjcmV0"))


@pytest.mark.parametrize("data", [b"", b"\xff\0x", DATA], ids=len)
def test_input_that_is_known_beforehand_arrives_whole(workspace, data):
    result = workspace.run("sha256sum /dev/stdin", stdin=data)
    assert result.stdout.split()[0] == hashlib.sha256(data).hexdigest()


def test_a_command_need_not_read_its_input(workspace):
    assert workspace.run("echo done", stdin=DATA).stdout == "done\n"


def test_a_command_may_be_one_mebibyte(workspace, cluster):
    text = "é$'\\ " * 170_000
    result = workspace.run(f"echo $# $LINENO; sha256sum <<'EOF'\n{text}\nEOF\nexit 3")
    expected_digest = hashlib.sha256(f"{text}\n".encode()).hexdigest()
    assert (result.stdout, result.exit_code) == (f"0 1\n{expected_digest}  -\n", 3)
    assert "event=declined" not in cluster.gateway.log


def test_a_resent_request_adds_no_input_and_a_gap_is_rejected(workspace, deployment):
    operation = workspace.start("cat", open_stdin=True)
    for _ in range(2):
        assert post_input(deployment, operation, data="YWI=").json()["offset"] == 2
    assert post_input(deployment, operation, data="YWI=", offset=3).status_code == 400
    other_token = deployment.create_token("other")
    assert post_input(deployment, operation, other_token, data="YWI=").status_code == 404
    post_input(deployment, operation, data="YmM=", offset=1, end=True)
    assert operation.wait().stdout == "abc"
    with pytest.raises(WorkbridgeError, match="has ended"):
        operation.write("late")


def test_a_broken_binary_request_is_completed_by_resending_it(workspace, deployment):
    operation = workspace.start("cat", open_stdin=True)
    url = urlsplit(f"{deployment.url}/workspace-tools/operations/{operation.id}/input?end=1")
    headers = {
        "Authorization": f"Bearer {deployment.token}",
        "Content-Type": "application/octet-stream",
    }
    with closing(HTTPConnection(url.netloc)) as connection:
        connection.request("POST", f"{url.path}?end=1", b"abc", headers | {"Content-Length": "6"})
        wait_for_text(operation, "abc")
    assert requests.post(url.geturl(), DATA, headers=headers).status_code == 413
    assert requests.post(url.geturl(), b"abcdef", headers=headers).json()["complete"]
    assert operation.wait().stdout == "abcdef"


def test_input_needs_open_stdin(workspace):
    operation = workspace.start("sleep 60")
    with pytest.raises(WorkbridgeError, match="without `openStdin`"):
        operation.write("x")
    operation.cancel()


def test_input_and_output_survive_a_cut_link_and_a_gateway_restart(workspace, cluster):
    operation = workspace.start("cat", open_stdin=True)

    def write_input():
        for _ in range(3):
            operation.write(DATA)
        operation.close_stdin()

    def restart_gateway():
        cluster.gateway.kill()
        cluster.gateway.start()

    received, faults = bytearray(), [cluster.relay.cut, restart_gateway]
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write_input)
        for chunk in operation.stream():
            received += chunk.data
            if faults and len(received) > (3 - len(faults)) * len(DATA) // 2:
                faults.pop(0)()
        writer.result()
    assert (received == DATA * 3, faults) == (True, [])


def test_a_stalled_reader_pauses_its_command_and_no_other(workspace, cluster):
    operation = workspace.start("head -c 30000000 /dev/zero; touch printed", detached=True)
    chunks = operation.stream()
    byte_count = len(next(chunks).data)
    assert workspace.run("sleep 0.5; ls printed").exit_code == 2
    assert byte_count + sum(len(chunk.data) for chunk in chunks) == 30_000_000


def test_a_terminal_is_detached_and_can_be_resized_and_interrupted(workspace):
    script = "stty size; echo $TERM ${PAGER-none} >&2; read; stty size </dev/tty; sleep 60"
    operation = workspace.start(script, terminal=(100, 30))
    wait_for_text(operation, "30 100\r\nxterm-256color none\r\n")
    assert workspace.run("echo unlocked").stdout == "unlocked\n"
    operation.resize(90, 20)
    operation.write("\n")
    wait_for_text(operation, "20 90")
    operation.write("\x03")
    assert operation.wait().signal == "SIGINT"

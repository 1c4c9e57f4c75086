"""An MCP call that ends without a result cancels its operation, or stderr gives the id.

These tests write JSON-RPC themselves, to control the request ids and the order of messages.
"""

import json
import re
import select
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest

from tests.client.support import WAIT_FOR_RELEASE
from tests.harness.waiting import WAIT_TIMEOUT, wait_until

PROTOCOL_VERSION = "2025-06-18"
INITIALIZE = {
    "id": 0,
    "method": "initialize",
    "params": {
        "protocolVersion": PROTOCOL_VERSION,
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}


def build_call(request_id, tool, **arguments):
    params = {"name": tool, "arguments": arguments}
    return {"id": request_id, "method": "tools/call", "params": params}


def build_cancellation(request_id):
    return {"method": "notifications/cancelled", "params": {"requestId": request_id}}


def send_stdio(process, message):
    process.stdin.write(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")


def send_http(url, token, message, session_id=None):
    headers = {
        "Authorization": f"Bearer {token}",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": PROTOCOL_VERSION,
    } | ({"Mcp-Session-Id": session_id} if session_id else {})
    body = {"jsonrpc": "2.0"} | message
    return httpx2.post(url, json=body, headers=headers, timeout=WAIT_TIMEOUT)


def read_line(stream):
    assert select.select([stream], [], [], WAIT_TIMEOUT)[0]
    return stream.readline().decode()


@contextmanager
def start_stdio_server(deployment):
    with deployment.spawn_cli("mcp", stdin=subprocess.PIPE, bufsize=0) as process:
        send_stdio(process, INITIALIZE)
        read_line(process.stdout)
        send_stdio(process, {"method": "notifications/initialized"})
        yield process
        process.stdin.close()


@contextmanager
def start_http_server(deployment):
    with deployment.spawn_cli("mcp", "--http", "--port", "0", bufsize=0) as process:
        yield process, re.search(r"http://\S+", read_line(process.stderr))[0]
        process.terminate()


def wait_for_operation(client, summary):
    """Return the unfinished operation whose summary starts with `summary`."""

    def find_operations():
        documents = client.operations(state=["queued", "running"])
        return [document for document in documents if document.summary.startswith(summary)]

    [document] = wait_until(find_operations)
    return client.operation(document.operation_id)


def wait_for_command(deployment, client):
    """Return the operation of `touch started; …`, after the MCP server has received its id."""
    wait_until((deployment.directory / "started").exists)
    return wait_for_operation(client, "touch started")


def test_http_cancellation_applies_to_its_token_session_and_request_id(deployment, client):
    token, other_token = deployment.token, deployment.create_token("other")
    with ThreadPoolExecutor() as executor, start_http_server(deployment) as (_, url):
        session_id = send_http(url, token, INITIALIZE).headers["Mcp-Session-Id"]
        callers = {
            "target": (token, None, 1),
            "other-request": (token, None, 2),
            "other-session": (token, session_id, 1),
            "other-token": (other_token, None, 1),
        }
        responses = {}
        for name, (caller_token, caller_session_id, request_id) in callers.items():
            command = f"touch {name}; {WAIT_FOR_RELEASE}"
            call = build_call(request_id, "run", command=command, workspace="api", detached=True)
            responses[name] = executor.submit(send_http, url, caller_token, call, caller_session_id)
            wait_until((deployment.directory / name).exists)
        operation = wait_for_operation(client, "touch target")

        assert send_http(url, token, build_cancellation(1)).status_code == 202
        assert "result" not in responses.pop("target").result().text
        assert operation.join(WAIT_TIMEOUT).state == "cancelled"
        deployment.release_commands()
        for response in responses.values():
            assert "Exit code 0" in response.result().text


def test_cancellation_outlasts_a_gateway_outage_on_both_transports(split_deployment):
    deployment = split_deployment
    with (
        ThreadPoolExecutor() as executor,
        deployment.create_client() as client,
        start_stdio_server(deployment) as stdio_process,
        start_http_server(deployment) as (http_process, url),
    ):
        call = build_call(1, "run", command="touch http; sleep 600", detached=True)
        executor.submit(send_http, url, deployment.token, call)
        wait_until((deployment.directory / "http").exists)
        send_stdio(stdio_process, build_call(1, "run", command="touch started; sleep 600"))
        operations = {
            stdio_process: wait_for_command(deployment, client),
            http_process: wait_for_operation(client, "touch http"),
        }
        deployment.gateway.kill()
        send_stdio(stdio_process, build_cancellation(1))
        assert send_http(url, deployment.token, build_cancellation(1)).status_code == 202
        for process, operation in operations.items():
            assert operation.id in read_line(process.stderr)
        # Another call fails only after retrying for 3 s, which exceeds the SDK's cancel timeout.
        assert send_http(url, deployment.token, INITIALIZE).status_code == 503
        deployment.gateway.start()
        for operation in operations.values():
            assert operation.join(WAIT_TIMEOUT).state == "cancelled"


@pytest.mark.parametrize("stop", [subprocess.Popen.terminate, lambda server: server.stdin.close()])
def test_stdio_shutdown_cancels_only_the_unfinished_calls(deployment, client, stop):
    with start_stdio_server(deployment) as process:
        arguments = {"command": "sleep 600", "wait_seconds": 0, "workspace": "web"}
        send_stdio(process, build_call(1, "run", **arguments))
        report = json.loads(read_line(process.stdout))["result"]["structuredContent"]
        send_stdio(process, build_call(2, "wait", operation_id=report["operation_id"]))
        send_stdio(
            process, build_call(3, "run", command="touch started; sleep 600", workspace="api")
        )
        command = wait_for_command(deployment, client)
        send_stdio(process, build_call(4, "write_file", path="file", content="", workspace="web"))
        write = wait_for_operation(client, "file")
        stop(process)
        process.wait(WAIT_TIMEOUT)
    assert [command.join(WAIT_TIMEOUT).state, write.join(WAIT_TIMEOUT).state] == ["cancelled"] * 2
    assert not client.operation(report["operation_id"]).poll().cancel_requested


def test_sigterm_over_http_cancels_an_unfinished_call(deployment, client):
    with ThreadPoolExecutor() as executor, start_http_server(deployment) as (process, url):
        call = build_call(1, "run", command="touch started; sleep 600", workspace="api")
        executor.submit(send_http, url, deployment.token, call)
        operation = wait_for_command(deployment, client)
    assert process.returncode == -signal.SIGTERM
    assert operation.join(WAIT_TIMEOUT).state == "cancelled"


def test_sigterm_prints_the_id_if_the_gateway_does_not_respond(deployment, client):
    with start_stdio_server(deployment) as process:
        send_stdio(
            process, build_call(1, "run", command="touch started; sleep 600", workspace="api")
        )
        operation = wait_for_command(deployment, client)
        with deployment.suspend_gateway():
            process.terminate()
            process.wait(WAIT_TIMEOUT)
        assert operation.id in process.stderr.read().decode()

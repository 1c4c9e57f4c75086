"""What the SDK resends, and which exception it raises, when a response is lost or is an error.

A scripted server replaces the gateway, to produce every sequence of faults deterministically.
"""

import asyncio
import json
import pickle
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest

from workbridge import AsyncClient, Client, NotStarted, OutcomeUnknown, state
from workbridge.client.transport import HttpRequest
from workbridge.client.transport.blocking import BlockingTransport
from workbridge.protocol.api.documents import OPERATION_ID_HEADER
from workbridge.protocol.errors import Failure

OPERATION_HEADERS = {OPERATION_ID_HEADER: "op_1"}
RESULT = {"operation": "execute_command", "workspaceId": "api", "exitCode": 0, "stdout": "hi"}
RESULT |= {"stderr": "", "truncated": False, "timedOut": False}
DOCUMENT = {"operationId": "op_1", "state": "running", "operation": "execute_command"}
DOCUMENT |= {"workerId": "w", "workspaceId": "api", "summary": "", "via": "", "principal": ""}
DOCUMENT |= {"createdAt": "2030-01-01T00:00:00Z"}

DROP_CONNECTION = None
COMPLETED = (200, OPERATION_HEADERS, json.dumps(RESULT).encode())
ACCEPTED = (202, OPERATION_HEADERS, json.dumps(DOCUMENT).encode())
PROXY_ERROR = (502, {}, b"<h1>Bad Gateway</h1>")


def build_error_response(code, headers=None):
    failure = Failure(code, "the reason")
    return failure.spec.status, headers or {}, msgspec.json.encode(failure.to_body())


class ScriptedServer(ThreadingHTTPServer):
    """Sends `responses` in order, and then repeats the last one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ScriptedHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.responses, self.requests, self.peers = [], [], set()

    def get_idempotency_keys(self):
        return [headers["Idempotency-Key"] for headers in self.requests]


class ScriptedHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        server = self.server
        server.last_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = server.responses[min(len(server.requests), len(server.responses) - 1)]
        server.requests.append(self.headers)
        server.peers.add(self.client_address)
        if response is DROP_CONNECTION:
            self.close_connection = True
            return
        status, headers, body = response
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def empty_state(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBRIDGE_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.delenv("WORKBRIDGE_URL", raising=False)
    monkeypatch.delenv("WORKBRIDGE_TOKEN", raising=False)


@pytest.fixture
def server():
    with ScriptedServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["blocking", "async"])
def call_sdk(request):
    def call_blocking(url, method, *arguments, **options):
        with Client(url, "token", **options) as client:
            return getattr(client.workspace("api"), method)(*arguments)

    async def call_async(url, method, *arguments, **options):
        async with AsyncClient(url, "token", **options) as client:
            return await getattr(client.workspace("api"), method)(*arguments)

    if request.param == "blocking":
        return call_blocking
    return lambda *arguments, **options: asyncio.run(call_async(*arguments, **options))


@pytest.mark.parametrize(
    "failure",
    [
        Failure("BAD_REQUEST", "Expected `int` <= 500 - at `$.maxResults`"),
        Failure("WORKER_MISMATCH", "The worker lacks the feature `search_options`"),
    ],
)
def test_walk_uses_small_pages_if_large_ones_are_refused(server, failure):
    page = {"operation": "list_files", "workspaceId": "api", "paths": ["a"], "truncated": False}
    server.responses = [
        (failure.spec.status, {}, msgspec.json.encode(failure.to_body())),
        (200, {}, json.dumps(page).encode()),
    ]
    with Client(server.url, "token") as client:
        assert list(client.workspace("api").walk()) == ["a"]
    assert json.loads(server.last_body)["maxResults"] == 500


@pytest.mark.parametrize(
    "response", [DROP_CONNECTION, PROXY_ERROR, build_error_response("OUTCOME_UNKNOWN")]
)
def test_a_call_without_a_key_is_not_resent_once_it_may_have_arrived(server, call_sdk, response):
    rejections = map(build_error_response, ("KEY_UNAVAILABLE", "STORE_UNAVAILABLE"))
    server.responses = [*rejections, response, COMPLETED]
    with pytest.raises(OutcomeUnknown) as raised:
        call_sdk(server.url, "run", "true")
    assert raised.value.idempotency_key is None
    assert [bool(key) for key in server.get_idempotency_keys()] == [True, False, False]


def test_the_key_is_kept_if_an_attempt_with_it_may_have_arrived(server, call_sdk):
    server.responses = [DROP_CONNECTION, build_error_response("KEY_UNAVAILABLE"), COMPLETED]
    with pytest.raises(OutcomeUnknown) as raised:
        call_sdk(server.url, "run", "true")
    assert server.get_idempotency_keys() == [raised.value.idempotency_key] * 2


def test_every_resend_of_a_command_carries_the_same_key(server, call_sdk):
    transient_errors = [
        build_error_response("WORKER_QUEUE_FULL"),
        build_error_response("STORE_UNAVAILABLE"),
    ]
    server.responses = [DROP_CONNECTION, PROXY_ERROR, *transient_errors, COMPLETED]
    assert call_sdk(server.url, "run", "true").stdout == "hi"
    assert len(server.get_idempotency_keys()) == 5
    assert len(set(server.get_idempotency_keys()) - {None}) == 1


@pytest.mark.parametrize(
    ("responses", "expected_error", "code", "operation_id"),
    [
        ([build_error_response("WORKER_OFFLINE")], NotStarted, "WORKER_OFFLINE", None),
        ([(404, {}, b"Not Found")], NotStarted, "BAD_ANSWER", None),
        ([(200, {}, b"<p>Sign in</p>")], OutcomeUnknown, "BAD_ANSWER", None),
        (
            [build_error_response("OUTCOME_UNKNOWN", OPERATION_HEADERS)],
            OutcomeUnknown,
            "OUTCOME_UNKNOWN",
            "op_1",
        ),
        # An error applies only to its own attempt, unless it is the outcome of the operation.
        (
            [DROP_CONNECTION, build_error_response("UNAUTHENTICATED")],
            OutcomeUnknown,
            "UNAUTHENTICATED",
            None,
        ),
        (
            [PROXY_ERROR, build_error_response("WORKER_OFFLINE")],
            OutcomeUnknown,
            "WORKER_OFFLINE",
            None,
        ),
        (
            [DROP_CONNECTION, build_error_response("STORE_UNAVAILABLE", OPERATION_HEADERS)],
            NotStarted,
            "STORE_UNAVAILABLE",
            "op_1",
        ),
        (
            [ACCEPTED, build_error_response("UNKNOWN_RESOURCE")],
            OutcomeUnknown,
            "UNKNOWN_RESOURCE",
            "op_1",
        ),
    ],
)
def test_not_started_is_raised_only_when_certain(
    server, call_sdk, responses, expected_error, code, operation_id
):
    server.responses = responses
    with pytest.raises(expected_error) as raised:
        call_sdk(server.url, "run", "true")
    assert (raised.value.code, raised.value.operation_id) == (code, operation_id)
    assert len(server.requests) == len(responses)
    assert vars(pickle.loads(pickle.dumps(raised.value))) == vars(raised.value)


def test_an_unavailable_store_during_a_poll_leaves_the_outcome_unknown(server, call_sdk):
    server.responses = [ACCEPTED, build_error_response("STORE_UNAVAILABLE")]
    with pytest.raises(OutcomeUnknown) as raised:
        call_sdk(server.url, "run", "true", reconnect_timeout=0.05)
    assert raised.value.operation_id == "op_1"


def test_outcome_unknown_after_lost_responses_has_the_idempotency_key(server, call_sdk):
    server.responses = [DROP_CONNECTION]
    with pytest.raises(OutcomeUnknown) as raised:
        call_sdk(server.url, "write_file", "a", "text", reconnect_timeout=0.05)
    assert set(server.get_idempotency_keys()) == {raised.value.idempotency_key}


def test_a_lost_read_is_resent_without_a_key_and_raises_not_started(server, call_sdk):
    server.responses = [DROP_CONNECTION]
    with pytest.raises(NotStarted):
        call_sdk(server.url, "read_file", "a", reconnect_timeout=0.05)
    assert len(server.requests) > 1
    assert set(server.get_idempotency_keys()) == {None}


def test_a_gateway_that_was_never_reached_started_nothing(call_sdk):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(NotStarted, match="Cannot reach") as raised:
            call_sdk(
                f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}",
                "run",
                "true",
                reconnect_timeout=0,
            )
    assert raised.value.retryable


def test_quick_commands_take_one_round_trip_on_one_connection(server):
    server.responses = [COMPLETED]
    with Client(server.url, "token") as client:
        for _ in range(3):
            client.workspace("api").run("true")
    assert (len(server.requests), len(set(server.get_idempotency_keys())), len(server.peers)) == (
        3,
        3,
        1,
    )


def test_a_large_body_is_sent_in_chunks_so_that_its_timeout_restarts(server, monkeypatch):
    """The timeout of `sendall` limits the whole call, however steadily the data is sent."""
    data, sizes, send_all = bytes(range(256)) * 20_000, [], socket.socket.sendall

    def record_size(connection, chunk):
        sizes.append(len(chunk))
        send_all(connection, chunk)

    monkeypatch.setattr(socket.socket, "sendall", record_size)
    server.responses = [COMPLETED]
    BlockingTransport().send_blocking(HttpRequest("POST", server.url, {}, data, 60))
    assert server.last_body == data
    assert max(sizes) <= 2**18


def test_an_upload_that_the_server_does_not_read_times_out(call_sdk, monkeypatch):
    monkeypatch.setattr("workbridge.client.session.READ_GRACE_SECONDS", 0.05)
    monkeypatch.setattr("workbridge.client.transfer.contents.TRANSFER_WAIT_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(NotStarted, match="timed out"):
            call_sdk(url, "write_bytes", "a", bytes(2**25), reconnect_timeout=0)


@pytest.mark.parametrize("page", [b"<html>Sign in to continue</html>", bytes(8) + b"\1\0\0\0\2x"])
def test_a_live_page_that_is_not_from_a_gateway_is_not_output(server, page):
    output = {"stdout": "aGk=", "stderr": "", "cursor": "2", "more": False}
    final_document = DOCUMENT | {"state": "completed", "result": RESULT, "output": output}
    server.responses = [ACCEPTED, (200, {}, page), (200, {}, json.dumps(final_document).encode())]
    with Client(server.url, "token") as client:
        assert [chunk.data for chunk in client.operation("op_1").stream()] == [b"hi"]


def test_the_stored_token_goes_only_to_the_stored_url(server):
    server.responses = [COMPLETED]
    state.write_private_file(state.get_token_file(), "secret\n")
    state.write_private_file(state.get_url_file(), f"{server.url}/elsewhere/v1\n")
    with pytest.raises(NotStarted, match="No token"):
        Client(server.url).workspace("api").run("true")
    assert not server.requests

    state.write_private_file(state.get_url_file(), f"{server.url}\n")
    Client(server.url.removesuffix("v1")).workspace("api").run("true")
    assert server.requests[0]["Authorization"] == "Bearer secret"


@pytest.mark.parametrize(
    ("url", "token"),
    [("http://me:secret@{}", "t"), ("{}", "t"), ("http://{}x", "t"), ("http://{}", "secret\nA: b")],
)
def test_a_malformed_address_is_rejected_without_quoting_it(server, url, token):
    with pytest.raises(NotStarted, match="must") as raised:
        Client(url.format(f"127.0.0.1:{server.server_port}"), token).workspaces()
    assert "secret" not in str(raised.value)
    assert not server.requests

"""An HTTP client that shares no code with the product and validates responses as LibreChat does."""

import http.client
import json
import socket
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from tests.harness import librechat_checker
from tests.harness.waiting import WAIT_TIMEOUT, wait_until

EXECUTE = "/workspace-tools/execute"
OPERATIONS = "/workspace-tools/operations"
QUEUE_WAIT = "X-LibreChat-Workspace-Queue-Wait-Ms"


@dataclass
class Response:
    """An HTTP response. `code` is its error code and `id` is its operation id."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def code(self):
        return self.json.get("code")

    @property
    def id(self):
        return self.headers["X-Workbridge-Operation-Id"]

    def expect_json(self, status=200):
        """Assert that the HTTP status is `status`, and return the decoded body."""
        assert self.status == status, (self.status, self.body[:2000])
        return self.json


class PendingRequest:
    """A request that has been sent and whose response has not been read."""

    def __init__(self, connection, path, request_body):
        self.connection, self.path, self.request_body = connection, path, request_body

    def read_response(self):
        try:
            raw = self.connection.getresponse()
            response = Response(raw.status, raw.headers, raw.read())
        finally:
            self.connection.close()
        _validate_response(self.path, self.request_body, response)
        return response

    def drop(self):
        """Close the connection without reading the response."""
        self.connection.sock.shutdown(socket.SHUT_RDWR)
        self.connection.close()


def _validate_response(path, request_body, response):
    """Apply the checks that LibreChat applies to a response from `path`."""
    if response.headers.get_content_type() != "application/json" or not response.body:
        return
    if response.status >= 400:
        librechat_checker.check_error(response.status, response.body)
    elif path == EXECUTE and response.status == 200 and isinstance(request_body, dict):
        librechat_checker.check_result(request_body, response.body)
    elif path.startswith("/workspace-tools/requests") and isinstance(response.json, dict):
        request_id = path.partition("/requests/")[2] or response.json["requestId"]
        librechat_checker.check_durable(request_id, request_body, response.body)
    elif path == "/bridge/pairings":
        librechat_checker.check_pairing(request_body["workerId"], response.body)
    elif path.startswith("/bridge/workers/") and path.endswith("/status"):
        librechat_checker.check_worker_status(path.split("/")[3], response.body, late=True)


class Api:
    """A client for the gateway at `url`, which ends in /v1. Request paths are relative to `url`.

    Every request opens a new connection. `workspace` is the default workspace id.
    """

    def __init__(self, url, token=None, workspace=None, headers=None):
        self.url, self.token, self.workspace, self.headers = url, token, workspace, headers or {}

    def with_changes(self, **changes):
        """Return a copy in which `changes` replace the constructor's arguments."""
        return Api(**vars(self) | changes)

    def send(self, method, path, body=None, headers=None, timeout=WAIT_TIMEOUT):
        """Send a request without reading the response. `body` is bytes or a JSON value."""
        parts = urlsplit(self.url)
        auth = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        content_type = {} if body is None else {"Content-Type": "application/json"}
        connection = http.client.HTTPConnection(parts.hostname, parts.port, timeout=timeout)
        connection.request(
            method, parts.path + path, data, auth | content_type | self.headers | (headers or {})
        )
        return PendingRequest(connection, path, body)

    def request(self, method, path, body=None, headers=None):
        return self.send(method, path, body, headers).read_response()

    def get(self, path, **query):
        return self.request("GET", f"{path}?{urlencode(query)}" if query else path)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, body, headers)

    def build_body(self, operation, **fields):
        return {
            "protocolVersion": 1,
            "operation": operation,
            "workspaceId": self.workspace,
        } | fields

    def call_tool(self, operation, headers=None, **fields):
        """Make one synchronous call. `fields` have their wire names, such as `workspaceId`."""
        return self.post(EXECUTE, self.build_body(operation, **fields), headers)

    def send_command(self, command, headers=None, **fields):
        body = self.build_body("execute_command", command=command, **fields)
        return self.send("POST", EXECUTE, body, headers)

    def call_command(self, command, headers=None, **fields):
        return self.send_command(command, headers, **fields).read_response()

    def run(self, command, **fields):
        """Run `command` synchronously and return its result."""
        return self.call_command(command, **fields).expect_json()

    def run_for_stdout(self, command, **fields):
        """Run `command`, assert that it exits with 0, and return its stdout."""
        result = self.run(command, **fields)
        assert result["exitCode"] == 0, result
        return result["stdout"]

    def start(self, command, headers=None, **fields):
        """Submit `command` asynchronously and return its operation id."""
        headers = {"Prefer": "respond-async, wait=0"} | (headers or {})
        response = self.call_command(command, headers, **{"timeoutMs": 120_000} | fields)
        return response.expect_json(202)["operationId"]

    def get_operation(self, operation_id, **query):
        return self.get(f"{OPERATIONS}/{operation_id}", **query).expect_json()

    def list_operations(self, **query):
        return self.get(OPERATIONS, **query).expect_json()["operations"]

    def wait_for_state(self, operation_id, *states):
        """Return the operation once it is in one of `states`. Fail if it ends in another."""

        def get_document_in_state():
            document = self.get_operation(operation_id)
            assert document["state"] in ("queued", "running", *states), document
            return document["state"] in states and document

        return wait_until(get_document_in_state, f"{operation_id} to be {states}")

    def wait_until_finished(self, operation_id):
        def get_finished_document():
            document = self.get_operation(operation_id, waitMs=5000)
            return document["state"] not in ("queued", "running") and document

        return wait_until(get_finished_document, f"{operation_id} to end")

    def get_output(self, operation_id, stream="stdout"):
        response = self.get(f"{OPERATIONS}/{operation_id}/output", stream=stream)
        assert response.status == 200, response.body
        return response.body

    def wait_for_output(self, operation_id, text):
        wait_until(
            lambda: text.encode() in self.get_output(operation_id), f"{text!r} to be printed"
        )

    def cancel(self, operation_id):
        return self.post(f"{OPERATIONS}/{operation_id}/cancel").expect_json()

    def list_workspaces(self):
        return self.get("/workspace-tools/workspaces").expect_json()["workspaces"]

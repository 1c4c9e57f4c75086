"""LibreChat's side of a durable request."""

import uuid

from tests.harness import librechat_checker
from tests.harness.api import QUEUE_WAIT
from tests.harness.waiting import wait_until

REQUESTS = "/workspace-tools/requests"
REQUEST_ID = "X-LibreChat-Workspace-Request-Id"


class DurableRequest:
    """One durable request, which `api` can post, poll and delete by its `id`."""

    def __init__(self, api, operation="execute_command", request_id=None, **fields):
        self.api, self.body = api, api.build_body(operation, **fields)
        self.id = request_id or str(uuid.uuid4())

    def send_post(self, queue_wait_ms=279_500):
        headers = {REQUEST_ID: self.id, QUEUE_WAIT: str(queue_wait_ms)}
        return self.api.send("POST", REQUESTS, self.body, headers)

    def post(self, **options):
        return self.send_post(**options).read_response()

    def submit(self, **options):
        """Post the request, assert that it is accepted, and return `self`."""
        self.post(**options).expect_json(202)
        return self

    def send(self, method):
        return self.api.send(
            method, f"{REQUESTS}/{self.id}", None, {"Content-Type": "application/json"}
        )

    def get(self):
        return self.send("GET").read_response()

    def delete(self):
        return self.send("DELETE").read_response()

    def wait_for_state(self, state):
        """Poll until the request is in `state`. Any HTTP error is fatal, as in LibreChat."""

        def get_status_in_state():
            response = self.get()
            status = response.expect_json()
            librechat_checker.check_durable(self.id, self.body, response.body)
            assert status["state"] in ("queued", "admitted", state), status
            return status["state"] == state and status

        return wait_until(get_status_in_state, f"request {self.id} to be {state}")


def build_wait_command(name):
    """Return a shell command that blocks until the file `name` exists in its workspace."""
    return f"until [ -e {name} ]; do sleep 0.02; done"

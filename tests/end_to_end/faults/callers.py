"""Clients that make calls during fault injection, with the retry rules of each kind of call."""

import http.client
import time
from dataclasses import dataclass

from tests.harness.api import EXECUTE, OPERATIONS, QUEUE_WAIT

REQUESTS = "/workspace-tools/requests"
REQUEST_ID = "X-LibreChat-Workspace-Request-Id"
CALL_KINDS = ("plain", "keyed", "asynchronous", "keyed asynchronous", "durable")
BACKGROUND_PROCESS_NAME = "fault-test-background-process"
CALL_TIMEOUT_SECONDS = 600


@dataclass
class Call:
    """One generated command, how it is submitted, and what its caller observed."""

    tag: str
    kind: str
    workspace: str
    line_count: int
    sleep_seconds: float
    queue_wait_ms: int
    should_cancel: bool
    has_background_process: bool
    expires_at: float
    """The `time.monotonic()` after which the gateway may have deleted the operation."""
    id: str | None = None
    """The operation id, if the caller received it."""
    reported_outcome: str = "lost"
    """`completed`, `cancelled`, `not_started`, `unknown`, or `lost` if no response arrived."""

    @classmethod
    def create_random(cls, tag, workspaces, rng, lifetime_seconds):
        return cls(
            tag,
            kind=rng.choice(CALL_KINDS),
            workspace=rng.choice(workspaces),
            line_count=rng.choices([1, 40, 20_000], [80, 19, 1])[0],
            sleep_seconds=rng.choices([0, 0.02, 0.3], [70, 27, 3])[0],
            queue_wait_ms=rng.choices([20, 300_000], [1, 9])[0],
            should_cancel=rng.random() < 0.08,
            has_background_process=rng.random() < 0.05,
            expires_at=time.monotonic() + lifetime_seconds,
        )

    @property
    def may_have_expired(self):
        return time.monotonic() > self.expires_at

    @property
    def command(self):
        """A shell command that appends `tag` to `runs`, and to `overlaps` if another is running."""
        steps = [
            f": {self.tag} ",
            "exec 9> lock",
            f"flock --nonblock 9 || echo {self.tag} >> overlaps",
            f"echo {self.tag} >> runs",
            f"echo {self.tag}",
            f"(exec -a {BACKGROUND_PROCESS_NAME} sleep 600) & :"
            if self.has_background_process
            else ":",
            f"sleep {self.sleep_seconds}" if self.sleep_seconds else ":",
            f"printf '%s\\n' {{1..{self.line_count}}}",
        ]
        return "; ".join(steps)

    @property
    def stdout(self):
        """The expected stdout of `command`."""
        return "".join(f"{line}\n" for line in [self.tag, *range(1, self.line_count + 1)])


def get_outcome(document):
    """Return the outcome of an operation's error, or its state if it has no error."""
    return document["error"]["outcome"] if "error" in document else document["state"]


class Caller:
    """Sends every request to a gateway chosen at random from `apis`."""

    def __init__(self, apis, rng):
        self._apis = apis
        self._rng = rng

    def perform_call(self, call):
        """Submit `call`, wait for it to finish, and set its `id` and `reported_outcome`."""
        self._deadline = time.monotonic() + CALL_TIMEOUT_SECONDS
        response = self._submit(call)
        if response is None:
            return
        call.id = response.headers["X-Workbridge-Operation-Id"]
        if response.status == 202:
            if document := self._poll_until_finished(call):
                call.reported_outcome = get_outcome(document)
        else:
            call.reported_outcome = (
                "completed" if response.status == 200 else response.json["outcome"]
            )

    def _submit(self, call):
        """Return the response, or None if it was lost. Only idempotent calls are resent."""
        headers, path = {QUEUE_WAIT: str(call.queue_wait_ms)}, EXECUTE
        if "asynchronous" in call.kind:
            headers["Prefer"] = "respond-async, wait=0"
        if "keyed" in call.kind:
            headers["Idempotency-Key"] = call.tag
        if call.kind == "durable":
            headers[REQUEST_ID], path = call.tag.ljust(16, "_"), REQUESTS
        body = self._apis[0].build_body(
            "execute_command", command=call.command, workspaceId=call.workspace, timeoutMs=300_000
        )
        while True:
            response = self._send_request("POST", path, body, headers)
            is_outcome_unknown = response is None or (
                response.status in (500, 502) and not response.id
            )
            if not is_outcome_unknown or call.kind in ("plain", "asynchronous"):
                return response
            if call.may_have_expired:  # and its key with it
                return None

    def _poll_until_finished(self, call):
        """Return the final document, or None if it has expired."""
        path = f"{OPERATIONS}/{call.id}"
        if call.should_cancel:
            response = self._request_with_retries("POST", f"{path}/cancel")
            assert response.status == 200 or call.may_have_expired, response
        while True:
            response = self._request_with_retries("GET", f"{path}?waitMs=30000")
            if response.status == 404 and call.may_have_expired:
                return None
            if (document := response.expect_json())["state"] not in ("queued", "running"):
                return document

    def _request_with_retries(self, method, path):
        while (response := self._send_request(method, path)) is None or response.status in (
            500,
            502,
            503,
        ):
            pass
        return response

    def _send_request(self, method, path, body=None, headers=None):
        """Return the response, or None if it was lost. A refused connection is retried."""
        while True:
            assert time.monotonic() < self._deadline, f"timed out retrying {method} {path}"
            try:
                response = (
                    self._rng.choice(self._apis).send(method, path, body, headers).read_response()
                )
            except ConnectionRefusedError:
                time.sleep(0.05)
                continue
            except OSError, http.client.HTTPException:
                return None
            if response.status >= 500 and not response.id:
                time.sleep(0.1)
            return response

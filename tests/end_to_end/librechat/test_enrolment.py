"""Browser enrolment: the gateway's routes, and `workbridge enrol` against a mock LibreChat."""

import shlex
import signal
from datetime import UTC, datetime

import pytest

from tests.end_to_end.librechat.mock_setup_server import (
    BINDING,
    ENROLMENTS,
    MockSetupServer,
    build_contract,
    build_redemption_message,
)
from tests.harness.daemons import ALLOW_ALL, Daemon
from tests.harness.deployed_nginx import DeployedNginx
from tests.harness.jwts import SIGNER, Signer, encode_base64url
from tests.harness.waiting import wait_until

BASE_URL = "https://code.example.com/v1"


class Enrolment:
    """LibreChat's calls to the gateway for one approved machine."""

    def __init__(self, admin, **changes):
        self.admin, self.machine, self.contract = admin, Signer(), build_contract(**changes)

    def post(self, route, **fields):
        return self.admin.post(ENROLMENTS + route, self.contract | {"protocolVersion": 1} | fields)

    def issue(self, **fields):
        return self.post("", **{"publicKey": self.machine.public_pem, "binding": BINDING} | fields)

    def redeem(self, signer=None):
        signature = (signer or self.machine).sign(build_redemption_message(self.contract))
        return self.post("/redeem", signature=encode_base64url(signature))

    def get_state(self):
        return self.post("/status").expect_json()["status"]

    def revoke(self):
        self.admin.post(f"/bridge/workers/{self.contract['workerId']}/revoke").expect_json()


def test_an_enrolment_is_idempotent_and_needs_the_approved_key(harness, database_url):
    enrolment = Enrolment(harness.start_gateway("--database-url", database_url).admin)
    assert enrolment.post("/status").status == 409
    assert enrolment.issue().expect_json() == enrolment.issue().expect_json()
    assert enrolment.issue(publicKey=Signer().public_pem).status == 409
    assert enrolment.post("/status", requestHash="f" * 64).status == 409
    assert enrolment.redeem(Signer()).status == 401
    assert enrolment.get_state() == "pending"
    for _ in range(2):
        credential = enrolment.redeem().expect_json()
        assert credential["workerId"] == enrolment.contract["workerId"]
        assert 32 <= len(credential["credential"]) <= 4096
        assert datetime.fromisoformat(credential["expiresAt"]) > datetime.now(UTC)
    assert enrolment.get_state() == "completed"
    enrolment.revoke()
    assert (enrolment.redeem().status, enrolment.get_state()) == (409, "revoked")


def test_a_revoked_or_expired_enrolment_cannot_be_redeemed(gateway):
    revoked, expired = Enrolment(gateway.admin), Enrolment(gateway.admin, lifetime_seconds=2)
    for enrolment in (expired, revoked):
        enrolment.issue().expect_json()
    revoked.revoke()
    wait_until(lambda: expired.get_state() == "revoked")
    assert [expired.redeem().status, revoked.redeem().status, revoked.issue().status] == [409] * 3


def test_invalid_enrolments_are_rejected(gateway, alice):
    assert Enrolment(gateway.admin, workerId="local").issue().status == 409
    assert Enrolment(gateway.admin).issue(publicKey="not a key").status == 400
    for changes in (
        {"lifetime_seconds": -1},
        {"lifetime_seconds": 86_400},
        {"expiresAt": "2030-13-01T00:00:00.000Z"},
        {"attemptId": "two\nlines"},
    ):
        assert Enrolment(gateway.admin, **changes).issue().status == 400
    assert alice.get(f"{ENROLMENTS}/capabilities").status == 401
    enrolment = Enrolment(alice)
    responses = (enrolment.issue(), enrolment.redeem(), enrolment.post("/status"))
    assert [response.status for response in responses] == [401] * 3


def test_an_approved_machine_serves_commands_although_a_response_was_lost(harness, gateway):
    proxy = harness.register_cleanup(
        DeployedNginx(harness.directory / "nginx", [gateway] * 2, tls=True)
    )
    librechat = harness.register_cleanup(MockSetupServer(gateway.admin, proxy.url, "approved"))
    librechat.should_lose_completion = True
    state, root = harness.make_unique_path("state"), harness.create_repository("project")
    flags = ("--machine-name", "My laptop", "--worker-dir", root, *ALLOW_ALL)
    result = harness.run_cli("enrol", f"{librechat.url}/", *flags, state=state)
    assert result.returncode == 0, result.stderr
    assert f"{librechat.url}/code/setup/{librechat.contract['attemptId']}" in result.stdout
    assert "ABC123-DEF456" in result.stdout
    assert librechat.actions == ["start", "poll", "complete", "complete"]
    assert librechat.request_fields["workspace"] == {"type": "directory"}

    run_arguments = shlex.split(result.stdout.splitlines()[-1])[1:]
    env = {"SSL_CERT_FILE": proxy.certificate}
    harness.create_daemon(Daemon, run_arguments, state, env).start()
    worker_id = librechat.contract["workerId"]
    user = SIGNER.create_user_api(gateway, worker_id=worker_id).with_changes(workspace="primary")
    assert user.run_for_stdout("cat README.md") == "# project\n"
    outsider = SIGNER.create_user_api(gateway, worker_id=worker_id, tenant="other")
    assert outsider.call_command("true").code == "WORKER_UNAUTHORIZED"


@pytest.mark.parametrize(
    ("decision", "approval_changes", "path", "cause"),
    [
        ("denied", {}, "", "denied"),
        ("approved", {"requestHash": "f" * 64}, "", "not for this attempt"),
        ("approved", {"codeApiUrl": "https://code.example.com.test/v1"}, "", "`codeApiUrl`"),
        ("approved", {}, "/other", "pair with a code"),
        ("approved", {}, "?query", "no credentials, query"),
    ],
    ids=["denied", "other-attempt", "other-gateway", "unsupported", "bad-url"],
)
def test_a_failed_enrolment_names_its_cause_and_saves_nothing(
    harness, gateway, decision, approval_changes, path, cause
):
    librechat = harness.register_cleanup(MockSetupServer(gateway.admin, BASE_URL, decision))
    librechat.approval_changes = approval_changes
    state = harness.make_unique_path("state")
    result = harness.run_cli("enrol", librechat.url + path, "--machine-name", "vm", state=state)
    assert result.returncode != 0
    assert cause in result.stderr
    assert not list(state.rglob("identity.json"))


def test_an_interrupt_cancels_the_attempt(harness, gateway):
    librechat = harness.register_cleanup(MockSetupServer(gateway.admin, BASE_URL, "pending"))
    arguments = ["enrol", librechat.url, "--machine-name", "vm"]
    process = harness.create_daemon(
        Daemon,
        arguments,
        harness.make_unique_path("state"),
        prefix=("env", "--default-signal=INT"),
    ).start(wait=False)
    wait_until(lambda: "poll" in librechat.actions)
    process.signal(signal.SIGINT)
    assert (process.wait(), librechat.actions[-1]) == (130, "cancel")

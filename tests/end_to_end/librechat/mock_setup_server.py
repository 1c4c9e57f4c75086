"""A mock of LibreChat's browser-enrolment API, with its checks. It calls a real gateway."""

import base64
import hashlib
import json
import re
import threading
import uuid
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

from cryptography.hazmat.primitives.serialization import load_pem_public_key

ENROLMENTS = "/bridge/enrollments"
REQUEST_KEYS = [
    "version",
    "instance",
    "attemptId",
    "createdAt",
    "publicKey",
    "machineName",
    "workspace",
    "allowWorkspaceWrites",
    "allowWorkspaceCommands",
]
PROOF_KEYS = ["operation", "instance", "attemptId", "requestHash", "timestamp", "nonce"]
TIMESTAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"
BINDING = {"tenantId": "legacy", "principal": {"type": "user", "id": "alice"}}


def build_contract(lifetime_seconds=600, **changes):
    expiry = datetime.now(UTC) + timedelta(seconds=lifetime_seconds)
    return {
        "operation": "enrollment.redeem",
        "serverId": "https://code.example.com",
        "instance": "https://chat.example.com",
        "attemptId": "A" * 43,
        "requestHash": "0" * 64,
        "workerId": f"code-{uuid.uuid4()}",
        "expiresAt": expiry.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
    } | changes


def build_redemption_message(contract):
    return "\n".join(["librechat-code:browser-enrollment-redeem:v1", *contract.values()]).encode()


class MockSetupServer(HTTPServer):
    """The user's `decision` is `pending`, `approved` or `denied`. `base_url` is the gateway's."""

    def __init__(self, admin, base_url, decision):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.admin, self.base_url, self.decision = admin, base_url, decision
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.actions, self.nonces, self.contract = [], set(), None
        self.approval_changes = {}
        self.should_lose_completion = False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def verify_proof(self, action, body):
        request, proof = body["request"], body["proof"]
        assert (set(request), set(proof)) == (set(REQUEST_KEYS), set(PROOF_KEYS))
        canonical = json.dumps({key: request[key] for key in REQUEST_KEYS}, separators=(",", ":"))
        assert proof["requestHash"] == hashlib.sha256(canonical.encode()).hexdigest()
        assert proof["operation"] == f"setup.{action}"
        assert proof["instance"] == request["instance"] == self.url
        assert proof["attemptId"] == request["attemptId"]
        assert all(re.fullmatch(r"[\w-]{43}", proof[key]) for key in ("attemptId", "nonce"))
        assert all(re.fullmatch(TIMESTAMP, t) for t in (proof["timestamp"], request["createdAt"]))
        assert proof["nonce"] not in self.nonces
        self.nonces.add(proof["nonce"])
        assert re.fullmatch(r"[\w-]{86}", body["signature"])
        message = "\n".join(["librechat-code:browser-setup:v1", *map(proof.get, PROOF_KEYS)])
        load_pem_public_key(request["publicKey"].encode()).verify(
            base64.urlsafe_b64decode(body["signature"] + "=="), message.encode()
        )

    def handle_action(self, action, body):
        """Return the HTTP status and the body of the response."""
        self.verify_proof(action, body)
        self.actions.append(action)
        self.request_fields = body["request"]
        response = {"version": 1, "status": "pending", "verificationCode": "ABC123-DEF456"}
        if action == "cancel":
            return 200, response | {"status": "cancelled"}
        if action == "start" or self.decision != "approved":
            return 200, response | {"status": "pending" if action == "start" else self.decision}
        self.contract = self.contract or self.issue_enrolment(body)
        response["approval"] = self.contract | {"codeApiUrl": self.base_url} | self.approval_changes
        if action == "poll":
            return 200, response | {"status": "approved"}
        redemption = {"protocolVersion": 1, "signature": body["redemptionSignature"]}
        credential = self.admin.post(f"{ENROLMENTS}/redeem", self.contract | redemption)
        if self.should_lose_completion:
            self.should_lose_completion = False
            return 503, {"code": "SETUP_RETRY_REQUIRED"}
        return 200, response | {"status": "completed", "credential": credential.expect_json()}

    def issue_enrolment(self, body):
        host = urlsplit(self.base_url).netloc
        response = self.admin.request("GET", f"{ENROLMENTS}/capabilities", None, {"Host": host})
        assert response.json == {"browserEnrollmentVersion": 1, "serverId": f"https://{host}"}
        fields = {key: body["proof"][key] for key in ("instance", "attemptId", "requestHash")}
        contract = build_contract(serverId=f"https://{host}", **fields)
        key_fields = {"publicKey": body["request"]["publicKey"], "binding": BINDING}
        approval = contract | {"protocolVersion": 1} | key_fields
        assert self.admin.post(ENROLMENTS, approval).expect_json() == approval
        return contract


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = self.path == "/api/code-environments/setup/capabilities"
        self.send_json(*((200, {"browserEnrollmentVersion": 1}) if is_known else (404, {})))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        action = self.path.removeprefix("/api/code-environments/setup/")
        try:
            self.send_json(*self.server.handle_action(action, body))
        except Exception:
            self.send_json(401, {"code": "SETUP_PROOF_INVALID"})
            raise

    def send_json(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

"""The machine's side of LibreChat's browser enrolment: signed calls to LibreChat's setup API."""

import hashlib
import secrets
import time
from datetime import UTC, datetime
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from workbridge.client.transport import HttpRequest, NoResponseError
from workbridge.client.transport.blocking import BlockingTransport
from workbridge.protocol.api.enrolment import EnrolmentContract, Url, encode_signature
from workbridge.state import SetupError
from workbridge.worker.link.identity import Identity

ATTEMPT_LIFETIME_SECONDS = 600
POLL_SECONDS = 2.0
RESPONSE_TIMEOUT_SECONDS = 30

type SetupAction = Literal["start", "poll", "complete", "cancel"]

_REMEDIES = {
    401: "compare the URL with `browserSetup.instance` in librechat.yaml, and check this clock",
    404: "this LibreChat may have no browser enrolment; pair with a code",
    410: "check this machine's clock",
    503: "`browserSetup` may be off in librechat.yaml, or LibreChat cannot reach the gateway",
}


class TransientSetupError(SetupError):
    """A repeated call may succeed. The failed one may have had its effect."""


class Approval(EnrolmentContract, kw_only=True):
    code_api_url: Url


class AttemptStatus(msgspec.Struct, rename="camel"):
    status: Literal["pending", "approved", "completed", "denied", "cancelled", "expired"]
    verification_code: Annotated[str, msgspec.Meta(pattern=r"^[A-Z0-9-]{6,20}\Z")]
    approval: Approval | None = None


class _SetupFailure(msgspec.Struct):
    code: Annotated[str, msgspec.Meta(pattern=r"^[A-Z_]{1,64}\Z")]


def normalize_instance_url(url: str) -> str:
    """Return `url` in the form that LibreChat signs. Raises `SetupError`."""
    try:
        parts = urlsplit(url.strip())
        default_port = 443 if parts.scheme == "https" else 80
        host = parts.netloc.lower().removesuffix(f":{default_port}")
        is_secure = parts.scheme == "https" or (
            parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1")
        )
        has_extras = "@" in host or parts.query or parts.fragment or parts.port == 0
        if is_secure and parts.hostname and not has_extras:
            return str(msgspec.convert(f"{parts.scheme}://{host}{parts.path.rstrip('/')}", Url))
    except ValueError:
        pass
    raise SetupError(
        "LibreChat's URL must be ASCII, start with https:// unless the host is localhost, "
        "and have no credentials, query or fragment."
    )


class SetupAttempt:
    """One attempt to enrol the key of `identity` with the LibreChat at `instance`."""

    def __init__(
        self,
        instance: str,
        identity: Identity,
        machine_name: str,
        *,
        has_directory: bool,
        allows_writes: bool,
        allows_commands: bool,
    ) -> None:
        self._instance, self._identity = instance, identity
        self._attempt_id = secrets.token_urlsafe(32)
        self._deadline = time.monotonic() + ATTEMPT_LIFETIME_SECONDS
        self._transport = BlockingTransport()
        self.verification_url = f"{instance}/code/setup/{self._attempt_id}"
        public_key = Ed25519PublicKey.from_public_bytes(identity.public_key)
        pem = public_key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        # LibreChat hashes the compact JSON of these keys, in this order.
        self._request = {
            "version": 1,
            "instance": instance,
            "attemptId": self._attempt_id,
            "createdAt": _format_current_time(),
            "publicKey": pem.decode(),
            "machineName": machine_name,
            "workspace": {"type": "directory" if has_directory else "private"},
            "allowWorkspaceWrites": allows_writes,
            "allowWorkspaceCommands": allows_commands,
        }
        self._request_hash = hashlib.sha256(msgspec.json.encode(self._request)).hexdigest()

    def start(self) -> AttemptStatus:
        capabilities = self._send_request("capabilities", None, dict[str, object])
        if capabilities.get("browserEnrollmentVersion") != 1:
            raise SetupError("This LibreChat has another version of enrolment; pair with a code.")
        return self.send_action("start")

    def wait_for_approval(self) -> Approval:
        """Poll until the user approves. Raises `SetupError` if the attempt ends otherwise."""
        approval = self._repeat_until("poll", ("approved", "completed")).approval
        if approval is None or (
            (approval.instance, approval.attempt_id, approval.request_hash)
            != (self._instance, self._attempt_id, self._request_hash)
        ):
            raise SetupError("LibreChat's approval is not for this attempt.")
        gateway_url = normalize_instance_url(approval.code_api_url)
        if not f"{gateway_url}/".startswith(f"{approval.server_id}/"):
            raise SetupError("LibreChat's approval has a `codeApiUrl` outside its `serverId`.")
        return approval

    def complete(self, approval: Approval) -> None:
        """Have LibreChat redeem `approval` at the gateway."""
        signature = self._sign(approval.build_signed_message())
        self._repeat_until("complete", ("completed",), redemptionSignature=signature)

    def send_action(self, action: SetupAction, **fields: str) -> AttemptStatus:
        """Send `action` once, with a new proof and the additional body `fields`."""
        proof = {
            "operation": f"setup.{action}",
            "instance": self._instance,
            "attemptId": self._attempt_id,
            "requestHash": self._request_hash,
            "timestamp": _format_current_time(),
            "nonce": secrets.token_urlsafe(32),
        }
        message = "\n".join(("librechat-code:browser-setup:v1", *proof.values())).encode()
        body = {"request": self._request, "proof": proof, "signature": self._sign(message)}
        return self._send_request(action, msgspec.json.encode(body | fields), AttemptStatus)

    def _repeat_until(
        self, action: SetupAction, expected_statuses: tuple[str, ...], **fields: str
    ) -> AttemptStatus:
        while True:
            cause = "The enrolment expired."
            try:
                response = self.send_action(action, **fields)
                if response.status in expected_statuses:
                    return response
                if response.status in ("denied", "cancelled", "expired"):
                    raise SetupError(f"LibreChat reports the enrolment as {response.status}.")
            except TransientSetupError as error:
                cause = str(error)
            if time.monotonic() >= self._deadline:
                raise TransientSetupError(cause)
            time.sleep(POLL_SECONDS)

    def _sign(self, message: bytes) -> str:
        return encode_signature(self._identity.sign(message))

    def _send_request[T](self, route: str, body: bytes | None, response_type: type[T]) -> T:
        url = f"{self._instance}/api/code-environments/setup/{route}"
        method, headers = "POST" if body else "GET", {"Content-Type": "application/json"}
        try:
            response = self._transport.send_blocking(
                HttpRequest(method, url, headers, body, RESPONSE_TIMEOUT_SECONDS)
            )
        except NoResponseError as error:
            raise TransientSetupError(f"Cannot reach {url}: {error}") from None
        status = response.status
        try:
            if status == 200:
                return msgspec.json.decode(response.body, type=response_type)
            code = msgspec.json.decode(response.body, type=_SetupFailure).code
        except msgspec.DecodeError:
            code = "and an unexpected body"
            status = 404 if status == 200 else status  # LibreChat's page for an unknown route.
        remedy = f": {_REMEDIES[status]}" if status in _REMEDIES else ""
        is_transient = status >= 500 or status == 429 or code == "SETUP_BUSY"
        error_type = TransientSetupError if is_transient else SetupError
        raise error_type(f"{url} responded with HTTP {response.status} {code}{remedy}.")


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

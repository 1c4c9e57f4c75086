"""LibreChat's browser enrolment: the contract that a user approves and a machine signs."""

import base64
from typing import Annotated, Literal

from msgspec import Meta, Struct

from workbridge.protocol.fields import AsciiToken, Digest, WorkerId

Timestamp = Annotated[str, Meta(pattern=r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$(?!\n)")]
Url = Annotated[str, Meta(pattern=r"^https?://[!-~]{1,2040}$(?!\n)")]
Signature = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{86}$(?!\n)")]


class EnrolmentContract(Struct, rename="camel", kw_only=True):
    """No value contains a line feed, so the signed message is unambiguous."""

    operation: Literal["enrollment.redeem"]
    server_id: Url
    """The gateway's origin."""
    instance: Url
    """LibreChat's URL."""
    attempt_id: AsciiToken
    request_hash: Digest
    worker_id: WorkerId
    expires_at: Timestamp

    def build_signed_message(self) -> bytes:
        values = (getattr(self, name) for name in EnrolmentContract.__struct_fields__)
        return "\n".join(("librechat-code:browser-enrollment-redeem:v1", *values)).encode()


def encode_signature(signature: bytes) -> str:
    return base64.urlsafe_b64encode(signature, padded=False).decode()


def decode_signature(text: Signature) -> bytes:
    return base64.urlsafe_b64decode(text, padded=False)

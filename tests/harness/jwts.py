"""Signs user tokens as LibreChat does, without the library that the gateway verifies them with.

gateway = harness.start_up(env=SIGNER.env)
alice = SIGNER.create_user_api(gateway, "alice")
"""

import base64
import json
import time
import uuid

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, padding, rsa


def encode_base64url(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Signer:
    def __init__(self, key=None, kid="tests"):
        self.key, self.kid = key or ed25519.Ed25519PrivateKey.generate(), kid
        self.algorithm = "RS256" if isinstance(self.key, rsa.RSAPrivateKey) else "EdDSA"

    @classmethod
    def from_librechat_env(cls, env):
        pem = base64.b64decode(env["CODEAPI_JWT_PRIVATE_KEY_BASE64"])
        return cls(serialization.load_pem_private_key(pem, None), env["CODEAPI_JWT_KID"])

    @property
    def public_pem(self):
        key_format = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        return self.key.public_key().public_bytes(*key_format).decode()

    @property
    def env(self):
        """The environment variables that make a gateway trust this signer's key."""
        return {"CODEAPI_JWT_PUBLIC_KEY": self.public_pem, "CODEAPI_JWT_KID": self.kid}

    def sign(self, text):
        scheme = (padding.PKCS1v15(), hashes.SHA256()) if self.algorithm == "RS256" else ()
        return self.key.sign(text, *scheme)

    def mint(self, sub="alice", header=None, sign=None, **changes):
        """Return a signed token. `changes` replace claims, and a value of None omits the claim."""
        now = int(time.time())
        claims = {
            "iss": "librechat",
            "aud": "codeapi",
            "sub": sub,
            "iat": now,
            "nbf": now,
            "exp": now + 300,
            "jti": str(uuid.uuid4()),
            "tenant_id": "legacy",
            "role": "USER",
            "principal_source": "librechat_jwt",
            "auth_context_hash": "0" * 64,
        } | changes
        header = {"alg": self.algorithm, "typ": "JWT", "kid": self.kid} | (header or {})
        parts = ({k: v for k, v in part.items() if v is not None} for part in (header, claims))
        text = ".".join(encode_base64url(json.dumps(part).encode()) for part in parts)
        return f"{text}.{encode_base64url((sign or self.sign)(text.encode()))}"

    def create_user_api(self, gateway, sub="alice", worker_id="local", tenant="legacy"):
        """Return an `Api` that sends the token and headers that LibreChat sends for user `sub`."""
        headers = {
            "X-LibreChat-Code-Worker-ID": worker_id,
            "X-CodeAPI-Expected-Profile": "stateful",
        }
        token = self.mint(sub, code_worker_id=worker_id, tenant_id=tenant)
        return gateway.api.with_changes(token=token, headers=headers)


SIGNER = Signer()

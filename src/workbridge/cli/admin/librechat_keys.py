"""The signing keys that `librechat-config` generates or is given. None is ever overwritten."""

import base64
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from workbridge.gateway.auth.keys import VerificationKey, list_key_files, parse_key, read_key
from workbridge.gateway.settings import JwtSettings
from workbridge.state import SetupError, get_state_directory, write_private_file
from workbridge.text_input import read_variable

# In the order in which LibreChat tries them; the last is its Code API's.
KEY_VARIABLES = (
    "CODEAPI_JWT_PRIVATE_KEY",
    "CODEAPI_JWT_PRIVATE_KEY_BASE64",
    "CODEAPI_JWT_PRIVATE_JWK_JSON",
    "CODEAPI_JWT_PUBLIC_KEY",
)


class SigningKey(NamedTuple):
    kid: str
    algorithm: str
    private_pem: str | None
    """Set only for a generated key, so that it can be printed again."""


def get_trusted_keys_directory() -> Path:
    return get_state_directory() / "librechat-keys"


def list_other_trusted_files(key: SigningKey) -> list[Path]:
    return [path for path in list_key_files(get_trusted_keys_directory()) if path.stem != key.kid]


def select_signing_key(
    file: Path | None, kid: str | None, last_kid: str | None, rotate: bool
) -> SigningKey:
    """Trust and return the first available of: the operator's key, the previous one, a new one."""
    if rotate:
        return _generate_key(kid)
    if key := read_key(file) if file else _read_key_from_environment():
        configured_kid = (
            kid or read_variable("CODEAPI_JWT_KID") or read_variable("CODEAPI_JWT_KEY_ID")
        )
        return _trust_key(configured_kid or JwtSettings().jwt_kid, key)
    if (existing_kid := kid or last_kid) and _get_public_key_file(existing_kid).exists():
        return _load_signing_key(existing_kid)
    return _generate_key(kid)


def _read_key_from_environment() -> VerificationKey | None:
    for name in KEY_VARIABLES:
        if text := read_variable(name):
            is_base64 = name.endswith("_BASE64")
            try:
                return parse_key(base64.b64decode(text).decode() if is_base64 else text, name)
            except ValueError:
                raise SetupError(f"{name} is not the base64 of a PEM key") from None
    return None


def _generate_key(kid: str | None) -> SigningKey:
    kid, private_key = kid or f"workbridge-{secrets.token_hex(4)}", Ed25519PrivateKey.generate()
    _trust_key(kid, VerificationKey("EdDSA", private_key.public_key()))
    pem = private_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    write_private_file(_get_private_key_file(kid), pem.decode())
    return _load_signing_key(kid)


def _trust_key(kid: str, key: VerificationKey) -> SigningKey:
    path = _get_public_key_file(kid)
    if not path.exists():
        # A removed key with the same id may have left its private half.
        _get_private_key_file(kid).unlink(missing_ok=True)
        pem = key.public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        write_private_file(path, pem.decode())
    elif read_key(path) != key:
        raise SetupError(f"Another key has the id {kid}. Choose another --kid, or delete {path}.")
    return _load_signing_key(kid)


def _load_signing_key(kid: str) -> SigningKey:
    private_file = _get_private_key_file(kid)
    algorithm = read_key(_get_public_key_file(kid)).algorithm
    return SigningKey(kid, algorithm, private_file.read_text() if private_file.exists() else None)


def _get_public_key_file(kid: str) -> Path:
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9._:-]{0,127}", kid):
        raise SetupError("A key's id may hold letters, digits and . _ : - (at most 128).")
    return get_trusted_keys_directory() / f"{kid}.pem"


def _get_private_key_file(kid: str) -> Path:
    return get_state_directory() / "librechat-private-keys" / f"{kid}.pem"

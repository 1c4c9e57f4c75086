"""The public keys that may sign a user's token, by key id."""

import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey, RSAPublicKey

from workbridge import logs
from workbridge.gateway.settings import JwtSettings
from workbridge.state import SetupError
from workbridge.text_input import read_text_file

MIN_RSA_BITS = 2048
RESCAN_SECONDS = 1.0


class VerificationKey(NamedTuple):
    algorithm: str
    """The only algorithm accepted with this key, whatever a token's header says."""
    public: Ed25519PublicKey | RSAPublicKey


def parse_key(source: str | dict[str, Any], name: str) -> VerificationKey:
    """Return the public key of the PEM or JWK `source`. Errors refer to it as `name`."""
    try:
        key = _load_key(source)
    except ValueError, TypeError, KeyError, UnsupportedAlgorithm, jwt.PyJWTError:
        # The cause is left out because it may quote the key.
        raise SetupError(f"{name} is not an unencrypted key in PEM or JWK form") from None
    if isinstance(key, Ed25519PrivateKey | RSAPrivateKey):
        key = key.public_key()
    if isinstance(key, Ed25519PublicKey):
        return VerificationKey("EdDSA", key)
    if isinstance(key, RSAPublicKey) and key.key_size >= MIN_RSA_BITS:
        return VerificationKey("RS256", key)
    raise SetupError(f"{name} must be an Ed25519 key, or an RSA key of {MIN_RSA_BITS} bits or more")


def _load_key(source: str | dict[str, Any]) -> object:
    if isinstance(source, dict):
        return jwt.PyJWK(source).key
    if source.lstrip().startswith("{"):
        return _load_key(json.loads(source))
    pem = source.replace("\\n", "\n").encode()  # as an environment file holds it
    if b"PRIVATE KEY" in pem:
        return serialization.load_pem_private_key(pem, password=None)
    return serialization.load_pem_public_key(pem)


def read_key(path: Path) -> VerificationKey:
    try:
        return parse_key(read_text_file(path), str(path))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None


def _iter_configured_keys(settings: JwtSettings) -> Iterator[tuple[str, VerificationKey]]:
    if settings.jwt_jwks_json:
        try:
            entries = {str(jwk["kid"]): jwk for jwk in json.loads(settings.jwt_jwks_json)["keys"]}
        except ValueError, TypeError, KeyError:
            raise SetupError('--jwt-jwks-json must be {"keys":[…]}, each with a `kid`') from None
        for kid, jwk in entries.items():
            yield kid, parse_key(jwk, f"Key {kid} of --jwt-jwks-json")
    if settings.jwt_public_key:
        yield settings.jwt_kid, parse_key(settings.jwt_public_key, "--jwt-public-key")


def list_key_files(directory: Path) -> list[Path]:
    """List the files, whose stems are key ids. Editors and Kubernetes create hidden entries."""
    return sorted(
        path for path in directory.iterdir() if not path.name.startswith(".") and path.is_file()
    )


class KeyRing:
    """The keys in the settings, and those in the key directory, at most `RESCAN_SECONDS` old."""

    def __init__(self, settings: JwtSettings) -> None:
        self._configured_keys = dict(_iter_configured_keys(settings))
        directory_name = settings.jwt_public_keys_dir
        self._directory = Path(directory_name) if directory_name else None
        self._directory_keys: dict[str, VerificationKey] = {}
        self._error_messages: set[str] = set()
        self._scanned_at = 0.0
        if self._directory:
            if not self._directory.is_dir():
                raise SetupError(f"--jwt-public-keys-dir: {self._directory} is not a directory")
            self._scan_directory(self._directory)

    def get_key(self, kid: str) -> VerificationKey | None:
        if key := self._configured_keys.get(kid):
            return key
        if self._directory and time.monotonic() - self._scanned_at > RESCAN_SECONDS:
            self._scan_directory(self._directory)
        return self._directory_keys.get(kid)

    def _scan_directory(self, directory: Path) -> None:
        """Reload the key files. An invalid file is logged once, and does not affect the others."""
        self._scanned_at, self._directory_keys = time.monotonic(), {}
        error_messages = set()
        try:
            files = list_key_files(directory)
        except OSError as error:
            files, error_messages = [], {f"Cannot read {directory}: {error.strerror}"}
        for path in files:
            try:
                self._directory_keys[path.stem] = read_key(path)
            except SetupError as error:
                error_messages.add(str(error))
        for message in error_messages - self._error_messages:
            logs.log_event("jwt_key_ignored", logging.WARNING, cause=message)
        self._error_messages = error_messages

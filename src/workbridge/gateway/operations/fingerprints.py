"""The stored hash of a request, by which a repeated call is recognised.

A plain hash would let a reader of the store test guesses at a weak secret in `env`. Its values are
therefore hashed with a key that exists only in this process's memory. Another process compares
everything but those values.
"""

import hashlib
import hmac
import os
import zlib

import msgspec

from workbridge.protocol.tools import ExecuteCommand

_KEY = os.urandom(32)
_KEY_ID = os.urandom(8).hex()


def compute_fingerprint(encoded_work: bytes, worker_id: str, has_key: bool) -> str:
    if not has_key:
        # A cheap hash suffices: a collision only reuses the caller's earlier queue position.
        return str(zlib.crc32(encoded_work))
    return hashlib.sha256(worker_id.encode() + encoded_work).hexdigest()


def compute_env_fingerprint(work: ExecuteCommand, worker_id: str) -> str:
    """Return the fingerprint of `work`, which has an `env`."""
    redacted = msgspec.structs.replace(work, env=dict.fromkeys(work.env or (), ""))
    public_hash = compute_fingerprint(msgspec.json.encode(redacted), worker_id, has_key=True)
    secret_hash = hmac.digest(_KEY, msgspec.json.encode(work), "sha256").hex()
    return f"{public_hash}:{_KEY_ID}:{secret_hash}"


def is_same_request(stored_fingerprint: str, fingerprint: str) -> bool:
    if f":{_KEY_ID}:" in stored_fingerprint:
        return stored_fingerprint == fingerprint
    return stored_fingerprint.partition(":")[0] == fingerprint.partition(":")[0]

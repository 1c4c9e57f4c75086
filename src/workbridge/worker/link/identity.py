"""A paired worker's identity: its id, its private key and its gateway's URL."""

from pathlib import Path
from typing import Annotated

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from workbridge.protocol.fields import WorkerId
from workbridge.state import SetupError, get_state_directory, write_private_file

_IDENTITY_FILE = "identity.json"


class Identity(msgspec.Struct):
    worker_id: str
    url: str
    private_key: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]

    @classmethod
    def generate(cls, worker_id: str, url: str) -> Identity:
        return cls(worker_id, url, Ed25519PrivateKey.generate().private_bytes_raw())

    @property
    def public_key(self) -> bytes:
        return (
            Ed25519PrivateKey.from_private_bytes(self.private_key).public_key().public_bytes_raw()
        )

    def sign(self, message: bytes) -> bytes:
        return Ed25519PrivateKey.from_private_bytes(self.private_key).sign(message)

    def save(self, directory: Path) -> None:
        write_private_file(directory / _IDENTITY_FILE, msgspec.json.encode(self).decode())

    @classmethod
    def load(cls, directory: Path) -> Identity | None:
        """Return the identity saved in `directory`, or None if there is none."""
        try:
            return msgspec.json.decode((directory / _IDENTITY_FILE).read_bytes(), type=cls)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise SetupError(
                f"{directory / _IDENTITY_FILE} is damaged ({error}); pair again."
            ) from None


def get_worker_directory(worker_id: str) -> Path:
    """Return the directory of a paired worker's identity, journal, spool and sandboxes."""
    try:
        return get_state_directory() / "workers" / str(msgspec.convert(worker_id, WorkerId))
    except msgspec.ValidationError:
        raise SetupError(
            f"{worker_id!r} is not a worker id: use letters, digits, `.`, `_` and `-`."
        ) from None


def load_paired_identity(worker_id: str | None) -> Identity:
    """Load the identity of `worker_id` or, if that is None, of the only paired worker."""
    paired_ids = sorted(
        file.parent.name for file in get_state_directory().glob(f"workers/*/{_IDENTITY_FILE}")
    )
    if worker_id is None and len(paired_ids) > 1:
        raise SetupError(f"Choose a worker with --worker-id: {', '.join(paired_ids)}.")
    worker_id = worker_id or next(iter(paired_ids), None)
    if worker_id and (identity := Identity.load(get_worker_directory(worker_id))):
        return identity
    raise SetupError(
        f"This machine is not paired{f' as {worker_id}' if worker_id else ''}. "
        "Run `workbridge pair`, or `workbridge up` to have a gateway of your own."
    )

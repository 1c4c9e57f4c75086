"""Moves contents to and from a worker: for `read_bytes`, `write_bytes` and `workbridge cp`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from workbridge.client.errors import NotStarted, OutcomeUnknown

# The gateway waits this long for a worker that is reconnecting, or for the worker's disk.
TRANSFER_WAIT_SECONDS = 30


def generate_transfer_id() -> str:
    return os.urandom(16).hex()


def build_transfer_route(transfer_id: str) -> str:
    return f"transfers/{transfer_id}"


@contextmanager
def classify_as_not_started() -> Iterator[None]:
    """A transfer changes no workspace, so its failure never has an unknown outcome."""
    try:
        yield
    except OutcomeUnknown as error:
        raise NotStarted(str(error), error.code, retryable=True) from error

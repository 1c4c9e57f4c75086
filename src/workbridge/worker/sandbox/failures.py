"""Classifies startup errors as transient (`SandboxBusyError`) or permanent (`SandboxBrokenError`).

The gateway retries after a transient error, so only resource exhaustion and SIGKILL count as one.
Anything else would be retried until the call's deadline, and its cause would never be shown.
"""

import errno
import os
from collections.abc import Callable

from workbridge.worker.sandbox.inside.wire import MAX_ERROR_BYTES
from workbridge.worker.sandbox.interface import SandboxBrokenError, SandboxBusyError

_RESOURCE_ERRNOS = (
    errno.EAGAIN,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ENOBUFS,
    errno.ENOSPC,
    errno.ETOOMANYREFS,
)


class SupervisorFailedError(Exception):
    """A supervisor reported an exception or crashed. `error_number` is its errno, or 0."""

    def __init__(self, error_number: int, error_message: str) -> None:
        super().__init__(error_message)
        self.error_number = error_number


def build_os_error(error_number: int) -> OSError:
    return OSError(error_number, os.strerror(error_number))


def build_killed_error() -> SandboxBusyError:
    return SandboxBusyError("the sandbox's processes were killed")


def classify_exception(error: Exception) -> SandboxBusyError | SandboxBrokenError:
    """Classify an exception that the worker's own process raised while it prepared a command."""
    if isinstance(error, MemoryError):
        error = build_os_error(errno.ENOMEM)
    if isinstance(error, OSError) and error.errno in _RESOURCE_ERRNOS:
        return SandboxBusyError(f"cannot prepare a command: {error.strerror}")
    cause = error if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    return SandboxBrokenError(f"The sandbox cannot be prepared: {cause}. Run `workbridge doctor`.")


def classify_process_error(
    error_message: str, suggest_fix: Callable[[str], str], error_number: int = 0
) -> SandboxBusyError | SandboxBrokenError:
    """Classify the failure of a process in the sandbox.

    `error_message` is what it reported or wrote to stderr, and `error_number` its errno if that is
    known. `suggest_fix` maps the message of a permanent failure to advice for the owner.
    """
    error_message = error_message.strip()[-MAX_ERROR_BYTES:]
    # The kernel also returns ENOSPC to bubblewrap if user namespaces are disabled.
    patterns = [os.strerror(number) for number in _RESOURCE_ERRNOS if number != errno.ENOSPC]
    if error_number in _RESOURCE_ERRNOS or any(
        pattern in error_message for pattern in (*patterns, "MemoryError")
    ):
        return SandboxBusyError(f"cannot start a sandbox: {error_message}")
    fix = suggest_fix(error_message)
    return SandboxBrokenError(f"The sandbox does not start: {error_message}\n{fix}")

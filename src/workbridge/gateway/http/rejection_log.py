"""Logs why credentials are rejected, because LibreChat shows only the status of a 401."""

import logging
import time

from workbridge import logs
from workbridge.gateway.operations.audit import AuditLog

WINDOW_SECONDS = 60.0
MAX_CAUSES_PER_WINDOW = 20


class RequestRejectionLog:
    """Logs each cause at most once per window, so that no client can flood the log."""

    def __init__(self, audit_log: AuditLog) -> None:
        self._audit_log = audit_log
        self._window_end = 0.0
        self._logged_causes: set[str] = set()

    def log_rejection(self, cause: str, remote_address: str | None) -> None:
        """`cause` is the message of an `UNAUTHENTICATED` error, which never quotes a credential."""
        if (now := time.monotonic()) >= self._window_end:
            self._window_end = now + WINDOW_SECONDS
            self._logged_causes.clear()
        if cause not in self._logged_causes and len(self._logged_causes) < MAX_CAUSES_PER_WINDOW:
            self._logged_causes.add(cause)
            logs.log_event("credential_rejected", logging.WARNING, cause=cause)
            self._audit_log.buffer_event(
                "authentication_failed", cause=cause, remote_address=remote_address
            )

"""Reports to an agent why the proxy or the GitHub relay rejected a request.

Most clients hide the body of a proxy's error response, and some hide its status line too. So each
rejection is also recorded, and appended to the stderr of the commands that were running then.
"""

import time
from collections import deque

from workbridge import logs
from workbridge.protocol.claims import IsolationKey
from workbridge.worker.approvals import ApprovalKind

_MAX_RECORDED_REJECTIONS = 8
_MAX_MESSAGE_LENGTH = 600
_MAX_LOG_LINES_PER_MINUTE = 30


class RequestRejectedError(Exception):
    """A request failed with HTTP `status`. The agent sees `message`, so it holds no secret."""

    def __init__(self, message: str, status: int = 403) -> None:
        # Escaped, because it may quote the request and goes to a status line, a terminal and a log.
        super().__init__(message[:_MAX_MESSAGE_LENGTH].encode("unicode_escape").decode())
        self.status = status


class ApprovalRequiredError(RequestRejectedError):
    """A rejection that the owner can lift by allowing `target`."""

    def __init__(self, message: str, kind: ApprovalKind, target: str) -> None:
        super().__init__(message)
        self.message = message
        self.kind: ApprovalKind = kind
        self.target = target


class RejectionLog:
    """The most recent distinct rejections of one sandbox."""

    def __init__(self, key: IsolationKey) -> None:
        self._key = key
        self._timestamps: dict[str, float] = {}
        self._log_times: deque[float] = deque(maxlen=_MAX_LOG_LINES_PER_MINUTE)

    def record(self, error: RequestRejectedError) -> None:
        message, now, log_times = str(error), time.monotonic(), self._log_times
        should_log = len(log_times) != log_times.maxlen or now - log_times[0] > 60
        if self._timestamps.pop(message, None) is None and should_log:
            log_times.append(now)
            logs.log_event("connection_refused", key=self._key, cause=message)
        self._timestamps[message] = now
        if len(self._timestamps) > _MAX_RECORDED_REJECTIONS:
            del self._timestamps[next(iter(self._timestamps))]

    def get_messages_since(self, start_time: float) -> list[str]:
        """Return a stderr line for each rejection since `start_time`, a `time.monotonic()`."""
        return [
            f"workbridge: {message}"
            for message, timestamp in self._timestamps.items()
            if timestamp >= start_time
        ]

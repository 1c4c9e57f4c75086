"""What the checks of `workbridge doctor` share, including those of each backend."""

import subprocess
from typing import Literal, NamedTuple

CHECK_TIMEOUT_SECONDS = 20


class Finding(NamedTuple):
    """The result of one check. The field names are the keys of `doctor --json`."""

    verdict: Literal["ok", "note", "warning", "failed"]
    topic: str
    text: str
    """For a warning or a failure, this includes the fix."""


def run_check_command(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run a program. If it cannot start or times out, the status is 1 and stderr has the cause."""
    try:
        return subprocess.run(
            arguments,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=CHECK_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(arguments, 1, "", str(error))

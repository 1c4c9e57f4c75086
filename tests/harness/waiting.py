"""Polling helpers, so that tests wait for a state instead of a fixed delay."""

import time

import psutil

# In seconds. It is long because only a failing test reaches it.
WAIT_TIMEOUT = 60


def wait_until(condition, description="the expected state", timeout=WAIT_TIMEOUT):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(0.02)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

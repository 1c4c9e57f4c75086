"""The validation that LibreChat applies to responses. Every `check_*` raises AssertionError.

This is an independent check of the server, so it imports nothing from it.
"""

from tests.harness.librechat_checker.errors import check_error
from tests.harness.librechat_checker.results import check_durable, check_result
from tests.harness.librechat_checker.workers import OPERATIONS, check_pairing, check_worker_status

__all__ = [
    "OPERATIONS",
    "check_durable",
    "check_error",
    "check_pairing",
    "check_result",
    "check_worker_status",
]

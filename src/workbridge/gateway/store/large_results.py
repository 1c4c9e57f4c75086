"""Results that count toward `--max-total-output-bytes`, and what remains of one when evicted."""

import msgspec

from workbridge.protocol.fields import KIB
from workbridge.protocol.results import CommandResult

# A smaller result takes about as much space as the rest of its row.
LARGE_RESULT_BYTES = 4 * KIB


def remove_result_output(result: bytes, cause: str) -> bytes:
    """Return the encoded `CommandResult` with `cause` instead of its output."""
    stderr = f"workbridge: the output is not stored: {cause}\n"
    decoded = msgspec.json.decode(result, type=CommandResult)
    return msgspec.json.encode(
        msgspec.structs.replace(decoded, stdout="", stderr=stderr, truncated=True)
    )

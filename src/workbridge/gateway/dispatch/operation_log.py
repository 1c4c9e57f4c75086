"""The log lines of an operation. They omit commands, paths and output, which may hold secrets."""

from workbridge import logs
from workbridge.gateway.store.operation_record import OperationRecord


def _format_key(operation: OperationRecord) -> str:
    return f"{operation.worker_id}/{operation.claim.key}"


def _format_common_fields(operation: OperationRecord) -> str:
    # Only the principal can contain arbitrary text, so only it is quoted.
    return (
        f"id={operation.id} operation={operation.name} key={_format_key(operation)} "
        f"via={operation.via} principal={logs.quote_value(operation.principal)}"
    )


def log_waiting(operation: OperationRecord, position: int, blocker: OperationRecord | None) -> None:
    """Log that `operation` is queued at `position`, behind `blocker`."""
    line = f"event=waiting {_format_common_fields(operation)} position={position}"
    if blocker:
        line += (
            f" behind_id={blocker.id} behind_key={_format_key(blocker)} behind_via={blocker.via}"
        )
    logs.write_lines([line])


def _format_end_line(operation: OperationRecord) -> str:
    return (
        f"event=operation {_format_common_fields(operation)} status={operation.status} "
        f"ending={logs.quote_value(operation.ending)} "
        f"queued_ms={round(operation.queue_seconds * 1000)} "
        f"ran_ms={round(operation.run_seconds * 1000)}"
    )


def log_ended(operations: list[OperationRecord]) -> None:
    """Log one line for each of `operations`, with a single write."""
    logs.write_lines(map(_format_end_line, operations))

"""Inserts operation records into a store, and queries SQLite files."""

import sqlite3
import time
from contextlib import closing

from workbridge.gateway.store.operation_record import OperationRecord, generate_operation_id

PUBLIC_KEY = bytes(range(32))


def query_sqlite(path, sql, *arguments):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql, arguments).fetchall()


def build_operation(**fields) -> OperationRecord:
    now = fields.pop("created_at", time.time())
    defaults = {
        "id": generate_operation_id(now),
        "worker_id": "laptop",
        "principal": "ada",
        "idempotency_key": None,
        "fingerprint": "f" * 64,
        "via": "execute",
        "name": "execute_command",
        "summary": "echo 'héllo' $1",
        "workspace_id": "api",
        "instance": "",
        "worktree": "",
        "pool": "command",
        "timeout_ms": 2**40,
        "durable": False,
        "bound_gateway_id": None,
        "created_at": now,
        "queue_deadline": now + 30,
        "retry_deadline": float("inf"),
        "work": b"\0\xffwork",
    }
    return OperationRecord(**defaults | fields)


async def insert_operation(store, **fields) -> OperationRecord:
    operation = build_operation(**fields)
    assert await store.operations.insert(operation)
    return operation

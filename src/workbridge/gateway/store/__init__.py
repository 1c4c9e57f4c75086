"""The gateway's persistent state, in SQLite or PostgreSQL."""

from pathlib import Path

from workbridge.gateway.store.audit import AuditStore
from workbridge.gateway.store.credentials import CredentialStore
from workbridge.gateway.store.database import Database
from workbridge.gateway.store.enrolments import EnrolmentStore
from workbridge.gateway.store.operations import OperationStore
from workbridge.gateway.store.output import OutputStore
from workbridge.gateway.store.programs import ProgramStore
from workbridge.gateway.store.sqlite import SqliteDatabase
from workbridge.gateway.store.uploads import UploadStore
from workbridge.gateway.store.workers import WorkerStore
from workbridge.protocol.output import OutputRetention
from workbridge.state import SetupError, get_state_directory, make_private_directory
lazy from workbridge.gateway.store.postgres import PostgresDatabase


class Store:
    """One object for each group of tables, all on the same `database`."""

    def __init__(self, database: Database, retention: OutputRetention) -> None:
        self.database = database
        self.operations = OperationStore(database)
        self.output = OutputStore(database, retention)
        self.workers = WorkerStore(database)
        self.programs = ProgramStore(database)
        self.uploads = UploadStore(database)
        self.enrolments = EnrolmentStore(database)
        self.credentials = CredentialStore(database)
        self.audit = AuditStore(database)


async def open_database(url: str | None, serving: bool) -> Database:
    """Open and migrate the database at `url`, by default a SQLite file in the state directory.

    Only one process with `serving` set may use a SQLite file. Raises `SetupError`.
    """
    if url is None:
        return SqliteDatabase(make_private_directory(get_state_directory()) / "gateway.db", serving)
    if url.startswith("sqlite:///"):
        return SqliteDatabase(Path(url.removeprefix("sqlite://")), serving)
    if not url.startswith(("postgresql://", "postgres://")):
        raise SetupError("--database-url must start with postgresql:// or sqlite:///")
    try:
        open_postgres = PostgresDatabase.open  # resolves the lazy import
    except ModuleNotFoundError:
        raise SetupError(
            "PostgreSQL needs Workbridge installed with its `postgres` extra"
        ) from None
    return await open_postgres(url)

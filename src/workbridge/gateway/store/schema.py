"""The schema, in SQL that SQLite and PostgreSQL both accept.

Times are seconds since the epoch. Format N is the first N migrations. A released migration never
changes, not even its comments, which SQLite stores: add another one.
"""

MIGRATIONS = (
    """
    CREATE TABLE gateways (
        id TEXT PRIMARY KEY,
        seen_at DOUBLE PRECISION NOT NULL
    );
    CREATE TABLE workers (
        id TEXT PRIMARY KEY,
        public_key BYTEA, -- NULL once revoked
        tenant TEXT,
        holder TEXT, -- the gateway that runs its scheduler
        epoch BIGINT NOT NULL DEFAULT 0, -- rises with each new holder, and fences the last
        away_since DOUBLE PRECISION, -- NULL while it is linked
        incarnation TEXT,
        offer BYTEA
    );
    CREATE TABLE pairings (
        worker_id TEXT NOT NULL,
        code_hash TEXT PRIMARY KEY,
        tenant TEXT,
        expires_at DOUBLE PRECISION NOT NULL
    );
    CREATE TABLE tokens (
        id TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        worker_id TEXT NOT NULL,
        owner BOOLEAN NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        hash TEXT NOT NULL UNIQUE
    );
    CREATE TABLE operations (
        id TEXT PRIMARY KEY, -- sorts by creation
        worker_id TEXT NOT NULL,
        principal TEXT NOT NULL,
        idempotency_key TEXT,
        fingerprint TEXT NOT NULL,
        via TEXT NOT NULL,
        name TEXT NOT NULL,
        summary TEXT NOT NULL,
        workspace_id TEXT NOT NULL,
        instance TEXT NOT NULL,
        worktree TEXT NOT NULL,
        pool TEXT NOT NULL,
        timeout_ms BIGINT NOT NULL,
        durable BOOLEAN NOT NULL,
        tether TEXT,
        created_at DOUBLE PRECISION NOT NULL,
        queue_deadline DOUBLE PRECISION NOT NULL,
        retry_deadline DOUBLE PRECISION NOT NULL,
        status TEXT NOT NULL,
        attempt BIGINT NOT NULL,
        incarnation TEXT,
        dispatched_at DOUBLE PRECISION,
        started_at DOUBLE PRECISION,
        finished_at DOUBLE PRECISION,
        cancel_requested BOOLEAN NOT NULL,
        ending TEXT,
        output_end BIGINT NOT NULL,
        output_kept BIGINT NOT NULL,
        error BYTEA,
        result BYTEA,
        work BYTEA -- dropped when it ends
    );
    CREATE UNIQUE INDEX operations_by_key ON operations (principal, idempotency_key)
        WHERE idempotency_key IS NOT NULL;
    CREATE INDEX operations_by_worker ON operations (worker_id, id);
    CREATE INDEX operations_by_principal ON operations (principal, id);
    CREATE INDEX operations_unfinished ON operations (worker_id, id) WHERE finished_at IS NULL;
    CREATE INDEX operations_with_output ON operations (finished_at, output_kept)
        WHERE output_kept > 0;
    CREATE TABLE output (
        operation_id TEXT NOT NULL,
        position BIGINT NOT NULL,
        size BIGINT NOT NULL,
        stream INTEGER NOT NULL,
        data BYTEA NOT NULL,
        PRIMARY KEY (operation_id, position)
    );
    CREATE TABLE rounds (
        operation_id TEXT NOT NULL,
        number BIGINT NOT NULL,
        asked_at DOUBLE PRECISION NOT NULL,
        digest TEXT, -- NULL until it is answered
        calls BYTEA NOT NULL,
        reply BYTEA, -- dropped when the program ends
        PRIMARY KEY (operation_id, number)
    );
    CREATE TABLE deliveries (
        operation_id TEXT PRIMARY KEY,
        delivery BYTEA NOT NULL
    );
    CREATE TABLE program_requests (
        id TEXT PRIMARY KEY,
        principal TEXT NOT NULL,
        operation_id TEXT,
        cancelled BOOLEAN NOT NULL DEFAULT FALSE,
        created_at DOUBLE PRECISION NOT NULL
    );
    CREATE TABLE job_cursors (
        operation_id TEXT PRIMARY KEY,
        position BIGINT NOT NULL -- how far `job wait` has printed
    );
    CREATE TABLE uploads (
        id TEXT PRIMARY KEY,
        session_id TEXT NOT NULL,
        principal TEXT NOT NULL,
        tenant TEXT, -- set if the file is shared with it
        name TEXT,
        size BIGINT NOT NULL,
        sha256 TEXT, -- NULL until it is whole
        created_at DOUBLE PRECISION NOT NULL
    );
    CREATE INDEX uploads_by_session ON uploads (session_id);
    CREATE INDEX uploads_by_principal ON uploads (principal, created_at, size);
    CREATE TABLE upload_pieces (
        upload_id TEXT NOT NULL,
        position BIGINT NOT NULL,
        data BYTEA NOT NULL,
        PRIMARY KEY (upload_id, position)
    );
    """,
    """
    CREATE TABLE enrolments (
        worker_id TEXT PRIMARY KEY,
        contract BYTEA NOT NULL, -- the message that the machine signs
        public_key BYTEA NOT NULL,
        tenant TEXT NOT NULL,
        expires_at DOUBLE PRECISION NOT NULL,
        revoked BOOLEAN NOT NULL
    );
    """,
    """
    ALTER TABLE operations ADD COLUMN by_owner BOOLEAN NOT NULL DEFAULT FALSE;
    ALTER TABLE operations ADD COLUMN changes BYTEA;
    """,
    """
    ALTER TABLE gateways ADD COLUMN url TEXT;
    """,
    """
    ALTER TABLE tokens ADD COLUMN user_name TEXT;
    ALTER TABLE tokens ADD COLUMN read_only BOOLEAN NOT NULL DEFAULT FALSE;
    ALTER TABLE tokens ADD COLUMN expires_at DOUBLE PRECISION;
    ALTER TABLE tokens ADD COLUMN last_used_at DOUBLE PRECISION;
    CREATE INDEX tokens_by_user ON tokens (user_name);
    DELETE FROM tokens
        WHERE owner AND worker_id IN (SELECT id FROM workers WHERE public_key IS NULL);
    ALTER TABLE workers ADD COLUMN owner_changed_at DOUBLE PRECISION NOT NULL DEFAULT 0;
    ALTER TABLE operations ADD COLUMN user_name TEXT NOT NULL DEFAULT '';
    ALTER TABLE operations ADD COLUMN audited_status TEXT NOT NULL DEFAULT '';
    ALTER TABLE operations ADD COLUMN audit_details BYTEA;
    UPDATE operations SET user_name = tokens.name FROM tokens
        WHERE operations.principal = 'token:' || tokens.id AND tokens.name <> '';
    CREATE INDEX operations_unaudited ON operations (finished_at)
        WHERE finished_at IS NOT NULL AND audited_status <> status;
    CREATE TABLE audit (
        id TEXT PRIMARY KEY, -- sorts by time
        principal TEXT NOT NULL,
        user_name TEXT NOT NULL,
        worker_id TEXT NOT NULL,
        size BIGINT NOT NULL,
        entry BYTEA NOT NULL,
        details BYTEA
    );
    CREATE INDEX audit_by_principal ON audit (principal, id);
    CREATE INDEX audit_by_user ON audit (user_name, id);
    CREATE INDEX audit_by_worker ON audit (worker_id, id);
    """,
    """
    ALTER TABLE operations ADD COLUMN is_wait_extensible BOOLEAN NOT NULL DEFAULT FALSE;
    """,
)

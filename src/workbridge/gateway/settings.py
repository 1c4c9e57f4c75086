"""The gateway's settings. Each field is also a flag and a key of the TOML file."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from workbridge.protocol.fields import MIB, WorkerId
from workbridge.settings import PositiveInt, define_setting
from workbridge.state import DEFAULT_PORT

HOUR_MS = 3_600_000
# LibreChat rejects a worker whose status advertises more.
LIBRECHAT_MAX_TIMEOUT_MS = 300_000
MAX_PROGRAM_BODY_BYTES = 50_000_000

LibreChatLevel = Literal["0.8.8", "0.8.9", "stable", "late"]


class JwtSettings(Struct, frozen=True, kw_only=True):
    jwt_public_key: Annotated[
        str | None,
        define_setting("LibreChat's public key, as PEM or JWK", "CODEAPI_JWT_PUBLIC_KEY"),
    ] = None
    jwt_kid: Annotated[
        str, define_setting("The id of that key", "CODEAPI_JWT_KID", "CODEAPI_JWT_KEY_ID")
    ] = "lc-codeapi-2026-05"
    jwt_jwks_json: Annotated[
        str | None, define_setting("Several public keys, as a JWK set", "CODEAPI_JWT_JWKS_JSON")
    ] = None
    jwt_public_keys_dir: Annotated[
        str | None,
        define_setting(
            "A directory of public keys, each named after its id; changes apply without a restart",
            "CODEAPI_JWT_PUBLIC_KEYS_DIR",
            metavar="DIR",
        ),
    ] = None
    jwt_issuer: Annotated[str, define_setting("The required `iss`", "CODEAPI_JWT_ISSUER")] = (
        "librechat"
    )
    jwt_audience: Annotated[str, define_setting("The required `aud`", "CODEAPI_JWT_AUDIENCE")] = (
        "codeapi"
    )
    jwt_single_tenant_id: Annotated[
        str, define_setting("The tenant of a token that names none", "CODEAPI_JWT_SINGLE_TENANT_ID")
    ] = "legacy"
    jwt_allowed_algs: Annotated[
        str,
        define_setting("The accepted algorithms, separated by commas", "CODEAPI_JWT_ALLOWED_ALGS"),
    ] = "EdDSA,RS256"
    jwt_clock_skew_seconds: Annotated[
        int,
        Meta(ge=0, le=30),
        define_setting("How far clocks may differ", "CODEAPI_JWT_CLOCK_SKEW_SECONDS"),
    ] = 30
    jwt_max_ttl_seconds: Annotated[
        int,
        Meta(ge=1, le=300),
        define_setting("The longest token lifetime", "CODEAPI_JWT_MAX_TTL_SECONDS"),
    ] = 300


class StoreSettings(Struct, frozen=True, kw_only=True):
    database_url: Annotated[
        str | None,
        define_setting(
            "postgresql://… for replicas, or sqlite:///PATH; "
            "by default SQLite in the state directory",
            "WORKBRIDGE_DATABASE_URL",
            metavar="URL",
        ),
    ] = None


class Limits(Struct, frozen=True, kw_only=True):
    max_queued: Annotated[PositiveInt, define_setting("Queued operations for each worker")] = 1024
    max_queued_per_principal: Annotated[
        PositiveInt, define_setting("Queued operations for each principal on a worker")
    ] = 256
    max_body_bytes: Annotated[
        PositiveInt, define_setting("The largest JSON body of a tool call")
    ] = 8 * MIB
    output_head_bytes: Annotated[
        PositiveInt, define_setting("Output kept from a command's start")
    ] = 4 * MIB
    output_tail_bytes: Annotated[
        PositiveInt, define_setting("Output kept from a command's end")
    ] = 12 * MIB
    retention_ms: Annotated[
        PositiveInt, define_setting("How long finished operations are kept")
    ] = 24 * HOUR_MS
    max_total_output_bytes: Annotated[
        PositiveInt,
        define_setting("Output and results kept in all; the oldest are deleted first"),
    ] = 2048 * MIB
    max_upload_bytes: Annotated[
        PositiveInt,
        define_setting("The largest uploaded file, and the most that a program delivers"),
    ] = 100 * MIB
    max_stored_bytes: Annotated[
        PositiveInt, define_setting("Uploads and artifacts kept for each principal")
    ] = 2048 * MIB
    upload_retention_ms: Annotated[
        PositiveInt,
        define_setting("How long uploads and artifacts are kept; LibreChat assumes 23 h"),
    ] = 24 * HOUR_MS


class ProgramSettings(Struct, frozen=True, kw_only=True):
    program_queue_wait_ms: Annotated[
        PositiveInt, define_setting("How long a program may queue")
    ] = 600_000
    tool_wait_ms: Annotated[
        PositiveInt, define_setting("How long a program waits for the results of its tool calls")
    ] = 600_000
    contended_tool_wait_ms: Annotated[
        PositiveInt,
        define_setting("The same, once other work waits for the program's lock or slot"),
    ] = 120_000
    max_program_body_bytes: Annotated[
        PositiveInt,
        Meta(le=MAX_PROGRAM_BODY_BYTES),
        define_setting("The largest program or continuation"),
    ] = MAX_PROGRAM_BODY_BYTES


class AuditSettings(Struct, frozen=True, kw_only=True):
    audit_days: Annotated[
        PositiveInt, Meta(le=36_500), define_setting("How many days audit entries are kept")
    ] = 90
    max_audit_bytes: Annotated[
        PositiveInt, define_setting("The audit log's size; the oldest entries are deleted first")
    ] = 1024 * MIB
    audit_admin_details: Annotated[
        bool, define_setting("Show commands and paths in the audit log to the admin token")
    ] = False


class GatewaySettings(Struct, frozen=True, kw_only=True):
    host: Annotated[str, define_setting("The address to listen on", "WORKBRIDGE_HOST")] = (
        "127.0.0.1"
    )
    port: Annotated[
        int, Meta(ge=0, le=65535), define_setting("The port; 0 picks a free one", "WORKBRIDGE_PORT")
    ] = DEFAULT_PORT
    advertise_url: Annotated[
        str | None,
        define_setting(
            "Where other replicas reach this one, as http://HOST:PORT; by default its own address",
            "WORKBRIDGE_ADVERTISE_URL",
            metavar="URL",
        ),
    ] = None
    store: StoreSettings = StoreSettings()
    token: Annotated[
        str | None,
        define_setting("The token of the default worker's owner", "WORKBRIDGE_TOKEN", secret=True),
    ] = None
    admin_token: Annotated[
        str | None,
        define_setting("Manages workers, tokens and users", "CODEAPI_BRIDGE_TOKEN", secret=True),
    ] = None
    default_worker_id: Annotated[
        WorkerId,
        define_setting(
            "The worker of a call that names none", "CODEAPI_BRIDGE_WORKER_ID", metavar="ID"
        ),
    ] = "local"
    request_budget_ms: Annotated[
        PositiveInt, define_setting("The longest wait before a response starts", "JOB_TIMEOUT")
    ] = 45_000
    max_operation_timeout_ms: Annotated[
        PositiveInt, define_setting("The longest timeout of a command")
    ] = 24 * HOUR_MS
    max_command_timeout_ms: Annotated[
        int,
        Meta(ge=1, le=LIBRECHAT_MAX_TIMEOUT_MS),
        define_setting("The longest timeout of a synchronous command"),
    ] = LIBRECHAT_MAX_TIMEOUT_MS
    librechat_features: Annotated[
        LibreChatLevel,
        define_setting(
            "The LibreChat version to serve; 0.8.9 adds import_file, lanes and laneGit, which "
            "v0.8.8 rejects. `stable` means 0.8.8 and `late` 0.8.9"
        ),
    ] = "0.8.8"
    ping_interval_ms: Annotated[
        PositiveInt,
        define_setting("How often each end pings a link; three missed pings close it"),
    ] = 15_000
    offline_after_ms: Annotated[
        PositiveInt, define_setting("How long calls queue for a disconnected worker")
    ] = 60_000
    replica_timeout_ms: Annotated[
        PositiveInt, define_setting("How long a replica counts as alive after its last heartbeat")
    ] = 10_000
    drain_timeout_ms: Annotated[
        int, Meta(ge=0), define_setting("How long to finish open work after SIGTERM")
    ] = 300_000
    limits: Limits = Limits()
    programs: ProgramSettings = ProgramSettings()
    audit: AuditSettings = AuditSettings()
    jwt: JwtSettings = JwtSettings()

    @property
    def has_late_features(self) -> bool:
        """Whether `librechat_features` enables what LibreChat v0.8.8 rejects."""
        return self.librechat_features in ("0.8.9", "late")

    @property
    def request_budget_seconds(self) -> float:
        """`request_budget_ms` in seconds."""
        return self.request_budget_ms / 1000

    @property
    def sync_timeout_ms(self) -> int:
        """The longest timeout that a synchronous command may have."""
        return min(self.max_command_timeout_ms, self.max_operation_timeout_ms)

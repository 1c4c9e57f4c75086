"""API tokens and pairing codes. Both are random, so a plain hash is all that the store keeps."""

import hashlib
import secrets
import time
from typing import NamedTuple

from workbridge.gateway.store.database import Database, Row

TOKEN_PREFIX = "wb_"
PAIRING_TTL_SECONDS = 600
_TOKEN_COLUMNS = (
    "id, name, worker_id, owner, created_at, user_name, read_only, expires_at, last_used_at"
)


class Token(NamedTuple):
    id: str
    name: str
    worker_ids: tuple[str, ...]
    """The column `worker_id` holds them, separated by spaces."""
    owner: bool
    created_at: float
    user: str | None
    read_only: bool
    expires_at: float | None
    last_used_at: float | None = None

    @property
    def principal(self) -> str:
        return get_user_principal(self.user) if self.user else f"token:{self.id}"

    @property
    def display_name(self) -> str:
        return self.user or self.name

    @property
    def is_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


def get_user_principal(user: str) -> str:
    return f"user:{user}"


def is_token_principal(principal: str) -> bool:
    """Whether API tokens authenticate `principal`. A JWT's is `user:TENANT:SUBJECT`."""
    return principal.startswith(("token:", "user:")) and principal.count(":") == 1


def _decode_token(row: Row) -> Token:
    token_id, name, worker_ids, owner, created_at, user, read_only, *times = row
    return Token(
        token_id,
        name,
        tuple(worker_ids.split()),
        bool(owner),
        created_at,
        user,
        bool(read_only),
        *times,
    )


class Pairing(NamedTuple):
    tenant: str | None


def generate_secret() -> str:
    return TOKEN_PREFIX + secrets.token_urlsafe(32)


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class CredentialStore:
    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch

    async def create_token(
        self,
        name: str,
        worker_ids: tuple[str, ...],
        owner: bool,
        *,
        user: str | None = None,
        read_only: bool = False,
        expires_at: float | None = None,
    ) -> tuple[Token, str]:
        """Return a new token's record and its secret, which cannot be retrieved later."""
        token_id, secret = f"tok_{secrets.token_hex(6)}", generate_secret()
        token = Token(token_id, name, worker_ids, owner, time.time(), user, read_only, expires_at)
        await self._fetch(
            f"""INSERT INTO tokens ({_TOKEN_COLUMNS}, hash)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)""",
            *(token_id, name, " ".join(worker_ids), *token[3:], _hash_secret(secret)),
        )
        return token, secret

    async def _select_tokens(self, clause: str, *arguments: str) -> list[Token]:
        rows = await self._fetch(f"SELECT {_TOKEN_COLUMNS} FROM tokens {clause}", *arguments)
        return [_decode_token(row) for row in rows]

    async def find_token(self, secret: str) -> Token | None:
        """Return the token with `secret`, even if it has expired."""
        return next(iter(await self._select_tokens("WHERE hash = $1", _hash_secret(secret))), None)

    async def get_token(self, token_id: str) -> Token | None:
        return next(iter(await self._select_tokens("WHERE id = $1", token_id)), None)

    async def list_tokens(self) -> list[Token]:
        return await self._select_tokens("ORDER BY created_at")

    async def list_principal_tokens(self, principal: str) -> list[Token]:
        kind, _, value = principal.partition(":")
        column = "user_name" if kind == "user" else "id"
        return await self._select_tokens(f"WHERE {column} = $1", value)

    async def has_access(self, principal: str, worker_id: str) -> bool:
        """Whether `principal` has an unexpired token for `worker_id`."""
        tokens = await self.list_principal_tokens(principal)
        return any(worker_id in token.worker_ids and not token.is_expired for token in tokens)

    async def record_use(self, token_id: str, timestamp: float) -> None:
        await self._fetch("UPDATE tokens SET last_used_at = $2 WHERE id = $1", token_id, timestamp)

    async def replace_secret(self, token: Token) -> str | None:
        """Store a new secret and `token.expires_at`. Return the secret, or None if revoked."""
        secret = generate_secret()
        rows = await self._fetch(
            "UPDATE tokens SET hash = $2, expires_at = $3 WHERE id = $1 RETURNING id",
            *(token.id, _hash_secret(secret), token.expires_at),
        )
        return secret if rows else None

    async def remove_worker(self, token_id: str, worker_id: str) -> None:
        """Remove `worker_id` from a token, and delete the token if that was its only worker."""
        await self._fetch(
            """UPDATE tokens SET worker_id = trim(replace(' ' || worker_id || ' ', $2, ' '))
            WHERE id = $1 AND worker_id <> $3""",
            *(token_id, f" {worker_id} ", worker_id),
        )
        await self._fetch(
            "DELETE FROM tokens WHERE id = $1 AND worker_id = $2", token_id, worker_id
        )

    async def revoke_token(self, token_id: str) -> bool:
        return bool(await self._fetch("DELETE FROM tokens WHERE id = $1 RETURNING id", token_id))

    async def create_pairing(self, worker_id: str, tenant: str | None) -> tuple[str, float]:
        """Return a new single-use code and its expiry time."""
        # Hexadecimal, so that it never starts with `-` and reads as a flag.
        code, expires_at = secrets.token_hex(16), time.time() + PAIRING_TTL_SECONDS
        await self._fetch("DELETE FROM pairings WHERE expires_at < $1", time.time())
        await self._fetch(
            "INSERT INTO pairings VALUES ($1, $2, $3, $4)",
            worker_id,
            _hash_secret(code),
            tenant,
            expires_at,
        )
        return code, expires_at

    async def redeem_pairing(self, worker_id: str, code: str) -> Pairing | None:
        """Consume `code`. Returns None unless it is unused, unexpired and for `worker_id`."""
        rows = await self._fetch(
            """DELETE FROM pairings WHERE code_hash = $1 AND worker_id = $2 AND expires_at > $3
            RETURNING tenant""",
            _hash_secret(code),
            worker_id,
            time.time(),
        )
        return Pairing(*rows[0]) if rows else None

    async def delete_pairings(self, worker_id: str) -> None:
        await self._fetch("DELETE FROM pairings WHERE worker_id = $1", worker_id)

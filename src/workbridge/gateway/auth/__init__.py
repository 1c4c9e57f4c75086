"""Authenticates a bearer credential: the owner's or admin token, an API token, or a JWT."""

import hmac
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store.credentials import TOKEN_PREFIX, CredentialStore, Token
from workbridge.gateway.store.database import StoreError
from workbridge.protocol.errors import Failure
lazy from workbridge.gateway.auth.jwts import JwtVerifier

LAST_USED_RESOLUTION_SECONDS = 60.0


def _is_secret_equal(credential: str, secret: str | None) -> bool:
    return secret is not None and hmac.compare_digest(
        credential.encode(errors="surrogateescape"), secret.encode(errors="surrogateescape")
    )


def _parse_bearer(authorization: str | None) -> str:
    scheme, _, credential = (authorization or "").partition(" ")
    if scheme.lower() != "bearer" or not credential.strip():
        raise Failure("UNAUTHENTICATED", "Send a credential as `Authorization: Bearer <token>`.")
    return credential.strip()


def _reject_jwt(token: str, worker_id: str | None) -> NoReturn:
    raise Failure(
        "UNAUTHENTICATED",
        "The gateway has no key with which to check a JWT; see `workbridge librechat-config`.",
    )


def _create_jwt_authenticator(settings: GatewaySettings) -> Callable[[str, str | None], Caller]:
    jwt = settings.jwt
    if not (jwt.jwt_public_key or jwt.jwt_jwks_json or jwt.jwt_public_keys_dir):
        return _reject_jwt
    return JwtVerifier(jwt, settings.default_worker_id).identify_caller


class Authenticator:
    def __init__(self, settings: GatewaySettings, credentials: CredentialStore) -> None:
        self._settings = settings
        self._credentials = credentials
        worker_id = settings.default_worker_id
        self._owner = Caller(f"owner:{worker_id}", worker_id, owner=True)
        self._authenticate_jwt = _create_jwt_authenticator(settings)

    def is_admin(self, authorization: str | None) -> bool:
        return _is_secret_equal(_parse_bearer(authorization), self._settings.admin_token)

    def require_admin(self, authorization: str | None) -> None:
        if self._settings.admin_token is None:
            raise Failure(
                "NOT_CONFIGURED", "The gateway has no admin token: set CODEAPI_BRIDGE_TOKEN."
            )
        if not self.is_admin(authorization):
            raise Failure("UNAUTHENTICATED", "This route needs the gateway's admin token.")

    async def identify_caller(self, authorization: str | None, worker_id: str | None) -> Caller:
        """Return the caller for the header value `authorization`, or raise a `Failure`.

        `worker_id` is the worker that the request names, if any. It must be the credential's.
        """
        credential = _parse_bearer(authorization)
        if _is_secret_equal(credential, self._settings.token):
            caller = self._owner
        elif _is_secret_equal(credential, self._settings.admin_token):
            raise Failure("FORBIDDEN", "The admin token cannot run tools; see `workbridge token`.")
        elif credential.count(".") == 2:
            return self._authenticate_jwt(credential, worker_id)
        elif credential.startswith(TOKEN_PREFIX) and (
            token := await self._credentials.find_token(credential)
        ):
            caller = await self._accept_token(token)
        else:
            raise Failure("UNAUTHENTICATED", "That token is wrong or was revoked.")
        return caller.select_worker(worker_id)

    async def _accept_token(self, token: Token) -> Caller:
        if token.is_expired:
            raise Failure("UNAUTHENTICATED", f"Token {token.id} has expired.")
        if (now := time.time()) - (token.last_used_at or 0) >= LAST_USED_RESOLUTION_SECONDS:
            with suppress(StoreError):  # Reads must work on a full disk.
                await self._credentials.record_use(token.id, now)
        return Caller(
            token.principal,
            token.worker_ids[0],
            token.owner,
            user_name=token.display_name,
            worker_ids=token.worker_ids,
            read_only=token.read_only,
            verified_at=time.monotonic(),
        )

"""Creates, rotates and revokes tokens, and removes users, for the API and the command line.

A user exists while a token names it. This module only writes to the store, because it may run
outside a gateway: `OperationService.enforce_revocations` delivers the cancellations.
"""

import time
from datetime import UTC, datetime
from typing import Literal

from workbridge.gateway.store import Store
from workbridge.gateway.store.audit import build_event_row
from workbridge.gateway.store.credentials import Token, get_user_principal, is_token_principal
from workbridge.protocol.api.accounts import (
    RemovedUser,
    RevokedToken,
    TokenDocument,
    TokenList,
    TokenRequest,
    TokenRotation,
    TokenSelection,
    UserDocument,
    UserList,
)
from workbridge.protocol.errors import Failure


def _convert_timestamp(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(int(timestamp), UTC)


def _build_token_document(token: Token, secret: str | None = None) -> TokenDocument:
    return TokenDocument(
        id=token.id,
        name=token.name,
        user=token.user,
        worker_id=token.worker_ids[0],
        worker_ids=list(token.worker_ids),
        owner=token.owner,
        read_only=token.read_only,
        created_at=datetime.fromtimestamp(int(token.created_at), UTC),
        expires_at=_convert_timestamp(token.expires_at),
        last_used_at=_convert_timestamp(token.last_used_at),
        token=secret,
    )


def _build_unknown_token_error() -> Failure:
    return Failure("UNKNOWN_RESOURCE", "There is no such token; see `workbridge token list`.")


async def cancel_unauthorized_operations(store: Store) -> list[str]:
    """Request the cancellation of each unstarted operation whose principal has lost its access.

    Returns the ids of such principals' operations that have a cancellation pending.
    """
    operation_ids = []
    for principal, worker_id in await store.operations.list_active_principals():
        if is_token_principal(principal) and not await store.credentials.has_access(
            principal, worker_id
        ):
            operation_ids += await store.operations.request_cancel_unstarted(principal, worker_id)
    return operation_ids


class AccountService:
    """`actor` names the caller in the audit log. Methods raise `Failure` and `StoreError`."""

    def __init__(
        self, store: Store, default_worker_id: str, actor: Literal["admin", "database"]
    ) -> None:
        self._store = store
        self._credentials = store.credentials
        self._default_worker_id = default_worker_id
        self._actor = actor

    async def create_token(self, request: TokenRequest) -> TokenDocument:
        worker_ids = tuple(dict.fromkeys(request.worker_ids or [self._default_worker_id]))
        token, secret = await self._credentials.create_token(
            request.name,
            worker_ids,
            request.owner,
            user=request.user,
            read_only=request.read_only,
            expires_at=request.expires_in_seconds and time.time() + request.expires_in_seconds,
        )
        await self._record_token_event("token_created", token)
        document = _build_token_document(token, secret)
        for worker_id in worker_ids:
            worker = await self._store.workers.get_worker(worker_id)
            if not (worker and worker.public_key):
                document.unpaired_worker_ids.append(worker_id)
        return document

    async def list_tokens(self) -> TokenList:
        return TokenList([*map(_build_token_document, await self._credentials.list_tokens())])

    async def rotate_token(self, rotation: TokenRotation) -> TokenDocument:
        """Replace a token's secret. Its id, and therefore its principal, is unchanged."""
        token = await self._get_token(rotation)
        if rotation.expires_in_seconds:
            token = token._replace(expires_at=time.time() + rotation.expires_in_seconds)
        elif token.is_expired:
            raise Failure("BAD_REQUEST", f"{token.id} has expired; rotate it with --expires.")
        if (secret := await self._credentials.replace_secret(token)) is None:
            raise _build_unknown_token_error()
        await self._record_token_event("token_rotated", token)
        return _build_token_document(token, secret)

    async def revoke_token(self, selection: TokenSelection) -> RevokedToken:
        token = await self._get_token(selection)
        await self._revoke_tokens([token])
        return RevokedToken(token.id, revoked=True)

    async def list_users(self) -> UserList:
        tokens_by_user: dict[str, list[Token]] = {}
        for token in await self._credentials.list_tokens():
            if token.user:
                tokens_by_user.setdefault(token.user, []).append(token)
        users = [
            UserDocument(
                name=name,
                token_count=len(tokens),
                worker_ids=sorted({worker for token in tokens for worker in token.worker_ids}),
                last_used_at=_convert_timestamp(
                    max(token.last_used_at or 0 for token in tokens) or None
                ),
            )
            for name, tokens in sorted(tokens_by_user.items())
        ]
        return UserList(users)

    async def remove_user(self, name: str) -> RemovedUser:
        """Revoke the tokens of the user `name`, and cancel its queued and running operations."""
        principal = get_user_principal(name)
        tokens = await self._credentials.list_principal_tokens(principal)
        cancelled_count = await self._store.operations.request_cancel_all(principal)
        if not tokens and not cancelled_count:
            raise Failure(
                "UNKNOWN_RESOURCE", f"There is no user {name}; see `workbridge user list`."
            )
        await self._revoke_tokens(tokens)
        # The user may have started another operation before its tokens were deleted.
        cancelled_count += await self._store.operations.request_cancel_all(principal)
        await self._store.audit.append_event(
            "user_removed", principal=principal, user=name, actor=self._actor
        )
        await self._store.database.sync()
        return RemovedUser(
            name=name, revoked_token_count=len(tokens), cancelled_operation_count=cancelled_count
        )

    async def revoke_worker_access(self, worker_id: str, *, owners_only: bool = False) -> None:
        """Remove `worker_id` from every token, because another machine may take that id."""
        for token in await self._credentials.list_tokens():
            if worker_id in token.worker_ids and (token.owner or not owners_only):
                await self._credentials.remove_worker(token.id, worker_id)
                await self._record_token_event(
                    "token_revoked", token._replace(worker_ids=(worker_id,))
                )
        await self._store.workers.record_owner_change(worker_id)

    async def _get_token(self, selection: TokenSelection) -> Token:
        token = await self._credentials.get_token(selection.token)
        if token := token or await self._credentials.find_token(selection.token):
            return token
        raise _build_unknown_token_error()

    async def _revoke_tokens(self, tokens: list[Token]) -> None:
        for token in tokens:
            await self._credentials.revoke_token(token.id)
        await cancel_unauthorized_operations(self._store)
        for token in tokens:
            await self._record_token_event("token_revoked", token)

    async def _record_token_event(self, event: str, token: Token) -> None:
        """Append one entry per worker, so that each worker's owner sees it, and sync the store."""
        rows = [
            build_event_row(
                event,
                principal=token.principal,
                user=token.display_name,
                worker_id=worker_id,
                token_id=token.id,
                actor=self._actor,
            )
            for worker_id in token.worker_ids
        ]
        await self._store.audit.append_rows(rows)
        await self._store.database.sync()  # A power failure must not restore a revoked token.

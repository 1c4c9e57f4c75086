"""Turns a call into a queued operation, or rejects it.

Every route and every job enters here, so all of them share one queue, one set of limits and one
meaning of an idempotency key. The order of the steps matters:

1. The key is looked up first, so a retry gets its original operation even if the worker has since
   gone offline or the queue has filled.
2. All checks precede the insert, so a rejected call has had no effect and may be retried.
3. The store's unique index decides between concurrent calls with one key. So the key is looked up
   again before any rejection, in case such a call was accepted meanwhile.
"""

import math
import time

import msgspec

from workbridge import clock
from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.dispatch.deadlines import build_worker_offline_error
from workbridge.gateway.dispatch.dispatcher_registry import DispatcherRegistry
from workbridge.gateway.dispatch.notifier import ChangeNotifier
from workbridge.gateway.operations.audit import encode_audit_details
from workbridge.gateway.operations.fingerprints import (
    compute_env_fingerprint,
    compute_fingerprint,
    is_same_request,
)
from workbridge.gateway.operations.uploads import UploadService
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store.credentials import CredentialStore, is_token_principal
from workbridge.gateway.store.database import DISK_FULL, StoreError
from workbridge.gateway.store.operation_record import OperationRecord, generate_operation_id
from workbridge.gateway.store.operations import OperationStore
from workbridge.gateway.store.workers import WorkerRecord
from workbridge.protocol.claims import Pool
from workbridge.protocol.errors import Failure, build_unknown_outcome_error
from workbridge.protocol.link.command_io import COMMAND_IO_FEATURE
from workbridge.protocol.link.offer import ENVIRONMENT_ACTIONS_FEATURE, Offer
from workbridge.protocol.operation_types import (
    build_claim,
    find_missing_feature,
    find_missing_option_feature,
    find_missing_permission,
    summarize_work,
)
from workbridge.protocol.tools import (
    DEFAULT_TIMEOUT_MS,
    ChangeSelection,
    ExecuteCommand,
    ImportFile,
    ReadFile,
)
from workbridge.protocol.work import RunJob, Work

MAX_SUMMARY_LENGTH = 2000
# A caller that was authenticated longer ago, such as one with a slow body, is checked again.
MAX_VERIFICATION_AGE_SECONDS = 1.0


class AdmissionRequest(msgspec.Struct):
    caller: Caller
    work: Work
    via: str
    """The name of the entry point, for logs and listings."""
    queue_wait: float
    """How many seconds the operation may stay queued."""
    key: str | None = None
    """The idempotency key. Without one, the operation is bound to the caller's open request."""
    durable: bool = False
    """The caller will receive the operation's id. A `key` implies this."""
    response_timeout: float | None = None
    """Seconds after which a declined start is not retried, because the response is due."""
    may_be_followed: bool = False
    """The caller receives the id at once, and so may be about to read the output."""
    is_wait_extensible: bool = False
    """As in `OperationRecord`."""
    operation_id: str = ""
    """Set by `Admission.submit` as soon as the operation may be in the store."""


def check_tenant(caller: Caller, worker: WorkerRecord, default_worker_id: str) -> None:
    """Raise if `caller` has a tenant that may not use `worker`."""
    is_shared_default = worker.tenant is None and worker.id == default_worker_id
    if caller.tenant is not None and caller.tenant != worker.tenant and not is_shared_default:
        raise Failure("WORKER_UNAUTHORIZED", f"Worker {worker.id} is not paired with your tenant.")


def build_store_failure(error: StoreError, uncertain: bool) -> Failure:
    """Return the error for a store outage. `uncertain` means that the call may have been stored."""
    cause = error.reason
    if uncertain:
        return build_unknown_outcome_error(cause)
    return Failure("STORE_UNAVAILABLE", f"{cause}. This call had no effect; try again soon.")


def _check_offer(work: Work, offer: Offer, pool: str) -> None:
    """Raise unless the worker that sent `offer` can run `work`."""
    workspace, name = offer.find_workspace(work.workspace_id), work.operation
    if workspace is None:
        workspace_ids = ", ".join(workspace.id for workspace in offer.workspaces)
        mismatch = f"has no workspace {work.workspace_id}; it has {workspace_ids}"
    elif permission := find_missing_permission(name, offer):
        mismatch = f"does not allow {name}; start it with --allow-workspace-{permission}"
    elif feature := find_missing_feature(name, offer):
        mismatch = (
            f"lacks the feature `{feature}` that {name} needs; upgrade it or enable the feature"
        )
    elif feature := find_missing_option_feature(work, offer):
        mismatch = f"lacks the feature `{feature}` that an option of this {name} needs; upgrade it"
    elif (
        isinstance(work, ExecuteCommand)
        and work.environment_action
        and ENVIRONMENT_ACTIONS_FEATURE not in offer.features
    ):
        mismatch = f"lacks the feature `{ENVIRONMENT_ACTIONS_FEATURE}`; upgrade it"
    elif work.workspace_instance_id and not workspace.conversation_worktrees:
        mismatch = (
            f"creates no conversation worktrees in workspace {workspace.id}; "
            "see --conversation-worktree-root"
        )
    elif work.worktree and not workspace.lanes:
        mismatch = f"has no worktree lanes in workspace {workspace.id}; see --linked-worktree-lanes"
    elif pool == Pool.DETACHED and not offer.detached_slots:
        mismatch = "runs no detached commands; see --detached-slots"
    else:
        return
    raise Failure("WORKER_MISMATCH", f"The worker {mismatch}.")


def _set_await_reader(operation: OperationRecord) -> None:
    """The fingerprint stays, so that a synchronous call with the same key joins `operation`."""
    if operation.name == "execute_command" and operation.work:
        work = msgspec.json.decode(operation.work, type=ExecuteCommand)
        operation.work = msgspec.json.encode(msgspec.structs.replace(work, await_reader=True))


class Admission:
    def __init__(
        self,
        settings: GatewaySettings,
        store: OperationStore,
        notifier: ChangeNotifier,
        dispatchers: DispatcherRegistry,
        uploads: UploadService,
        credentials: CredentialStore,
    ) -> None:
        self._settings = settings
        self._store = store
        self._notifier = notifier
        self._dispatchers = dispatchers
        self._uploads = uploads
        self._credentials = credentials
        self._pending_inserts: dict[str, OperationRecord] = {}
        """Operations that passed the queue limits and are not in the queue yet."""

    async def submit(self, request: AdmissionRequest) -> OperationRecord:
        """Return a new operation, or the existing one with `request.key`. Must not be cancelled."""
        operation = self._build_record(request, await self._find_target(request))
        if operation.pool != Pool.READ:
            request.caller.require_write_access()
        if existing := request.key and await self._find_by_key(operation):
            return existing
        try:
            await self._validate_request(request, operation)
            request.operation_id = operation.id
            is_awaited_here = request.via == "execute" and not request.may_be_followed
            operation.is_local = is_awaited_here and bool(
                self._dispatchers.get_dispatcher(operation.worker_id)
            )
            if await self.enqueue(operation):
                return operation
            rejection = build_unknown_outcome_error(
                "A concurrent call used the same idempotency key, and its record has expired"
            )
        except StoreError as error:
            rejection = build_store_failure(
                error, bool(request.operation_id) and error.maybe_applied
            )
            if error.reason == DISK_FULL and self._store.would_fit_without_key(operation):
                rejection = Failure(
                    "KEY_UNAVAILABLE",
                    f"{DISK_FULL}, so it cannot store an idempotency key. This call had no effect. "
                    "A call without a key still runs, and can free space.",
                )
        except Failure as failure:
            rejection = failure
        if existing := await self._find_by_key(operation):
            return existing
        for observer in self._notifier.on_rejection:
            observer(operation, rejection)
        raise rejection

    async def enqueue(self, operation: OperationRecord) -> bool:
        """Store `operation` and pass it to its dispatcher. Return False if its key is in use.

        A read that is not durable is not stored if the dispatcher runs on this gateway.
        """
        operation.recorded = (
            operation.durable
            or operation.pool != Pool.READ
            or not self._dispatchers.get_dispatcher(operation.worker_id)
        )
        if operation.recorded:
            self._pending_inserts[operation.id] = operation
            try:
                if not await self._store.insert(operation):
                    return False
            finally:
                del self._pending_inserts[operation.id]
            operation.work = None
            if operation.pool != Pool.READ:  # The row of a read may be deleted when it ends.
                operation.audit_details = None
        self._dispatchers.admit(operation)
        return True

    async def _find_target(self, request: AdmissionRequest) -> OperationRecord | None:
        """Return the operation that a `diff` or an `undo` names, if its caller may see it."""
        work, caller = request.work, request.caller
        if not isinstance(work, ChangeSelection) or not work.operation_id:
            return None
        try:
            target = await self._store.get(work.operation_id)
        except StoreError as error:
            raise build_store_failure(error, uncertain=request.key is not None) from error
        is_visible = target and caller.has_access_to(target)
        is_in_workspace = target and target.workspace_id == work.workspace_id
        return target if is_visible and is_in_workspace else None

    def _build_record(
        self, request: AdmissionRequest, target: OperationRecord | None
    ) -> OperationRecord:
        """The new operation runs in the checkout of `target`, if there is one."""
        work, now = request.work, clock.get_time()
        if isinstance(work, ReadFile) and work.instruction_sha256:
            # The digest describes the source directory, and LibreChat waits only 2 s for this read.
            work = msgspec.structs.replace(work, workspace_instance_id=msgspec.UNSET)
        if target:
            work = msgspec.structs.replace(
                work,
                workspace_instance_id=target.instance or msgspec.UNSET,
                worktree=target.worktree or msgspec.UNSET,
            )
        # A job inherits its parent command's instance id, which is scoped to the caller already.
        elif work.workspace_instance_id and not isinstance(work, RunJob):
            instance_id = request.caller.derive_instance_id(work.workspace_instance_id)
            work = msgspec.structs.replace(work, workspace_instance_id=instance_id)
        encoded_work, claim = msgspec.json.encode(work), build_claim(work)
        timeout_ms = work.timeout_ms if isinstance(work, ExecuteCommand) else None
        worker_id, has_secret = request.caller.worker_id, False
        if isinstance(work, ExecuteCommand) and work.env:
            fingerprint, has_secret = compute_env_fingerprint(work, worker_id), True
        else:
            fingerprint = compute_fingerprint(encoded_work, worker_id, request.key is not None)
        return OperationRecord(
            id=generate_operation_id(now),
            worker_id=worker_id,
            principal=request.caller.principal,
            idempotency_key=request.key,
            fingerprint=fingerprint,
            has_secret=has_secret,
            via=request.via,
            name=work.operation,
            summary=summarize_work(work)[:MAX_SUMMARY_LENGTH].replace("\0", ""),
            workspace_id=claim.key.workspace,
            instance=claim.key.instance,
            worktree=claim.key.worktree,
            pool=str(claim.pool),
            timeout_ms=timeout_ms or min(DEFAULT_TIMEOUT_MS, self._settings.sync_timeout_ms),
            durable=request.durable or request.key is not None,
            bound_gateway_id=self._dispatchers.gateway_id if request.key is None else None,
            created_at=now,
            queue_deadline=now + request.queue_wait,
            retry_deadline=now + (request.response_timeout or math.inf),
            is_wait_extensible=request.is_wait_extensible,
            by_owner=request.caller.owner,
            user_name=request.caller.user_name,
            work=encoded_work,
            audit_details=encode_audit_details(work),
        )

    async def _find_by_key(self, operation: OperationRecord) -> OperationRecord | None:
        """Return the stored operation with the same key. Raise if its request was different."""
        if operation.idempotency_key is None:
            return None
        try:
            existing = await self._store.get_by_key(operation.principal, operation.idempotency_key)
        except StoreError as error:
            raise build_store_failure(error, uncertain=True) from error
        if existing and not is_same_request(existing.fingerprint, operation.fingerprint):
            raise Failure(
                "REQUEST_CONFLICT",
                f"That key belongs to {existing.id}, whose worker or body differs. Use a new key.",
            )
        if existing and existing.status == "queued":
            # The first request may have failed before it notified the dispatcher.
            self._dispatchers.notify_dispatcher(existing)
        return existing

    async def _validate_request(
        self, request: AdmissionRequest, operation: OperationRecord
    ) -> None:
        if operation.timeout_ms > (limit := self._settings.max_operation_timeout_ms):
            raise Failure("BAD_REQUEST", f"`timeoutMs` is over maxOperationTimeoutMs ({limit}).")
        await self._check_not_revoked(request.caller)
        worker = await self._dispatchers.get_worker(operation.worker_id)
        if worker and worker.public_key:
            check_tenant(request.caller, worker, self._settings.default_worker_id)
        if not worker or not worker.offer or not self._dispatchers.is_online(worker):
            raise build_worker_offline_error(operation.worker_id)
        _check_offer(request.work, worker.offer, operation.pool)
        operation.may_use_reserve = worker.offer.low_disk_space
        if request.may_be_followed and COMMAND_IO_FEATURE in worker.offer.features:
            _set_await_reader(operation)
        if isinstance(request.work, ImportFile):
            await self._uploads.check_import(request.caller, request.work)
        await self._check_queue_limits(operation, worker)

    async def _check_not_revoked(self, caller: Caller) -> None:
        """A job has no token of its own, and may be started long after its parent command."""
        if (
            time.monotonic() - caller.verified_at > MAX_VERIFICATION_AGE_SECONDS
            and is_token_principal(caller.principal)
            and not await self._credentials.has_access(caller.principal, caller.worker_id)
        ):
            raise Failure("UNAUTHENTICATED", "The caller's token has expired or was revoked.")

    async def _check_queue_limits(self, operation: OperationRecord, worker: WorkerRecord) -> None:
        """Raise if a queue limit is reached, unless `operation` would not have to queue."""
        worker_id, principal = operation.worker_id, operation.principal
        if dispatcher := self._dispatchers.get_dispatcher(worker_id):
            waiting_counts = dispatcher.live_operations.scheduler.waiting_counts
            total_count, own_count = waiting_counts.total(), waiting_counts[principal]
        else:
            total_count, own_count = await self._store.count_queued(worker_id, principal)
        for pending in self._pending_inserts.values():
            if pending.worker_id == worker_id:
                total_count += 1
                own_count += pending.principal == principal
        limits = self._settings.limits
        if own_count >= limits.max_queued_per_principal:
            cause = (
                f"You have {own_count} operations queued on this worker "
                "(--max-queued-per-principal)"
            )
        elif total_count >= limits.max_queued:
            cause = f"This worker has {total_count} operations queued (--max-queued)"
        else:
            return
        if not await self._can_start_now(operation, worker):
            raise Failure("WORKER_QUEUE_FULL", f"{cause}. Nothing ran; try again soon.")

    async def _can_start_now(self, operation: OperationRecord, worker: WorkerRecord) -> bool:
        if worker.away_since is not None:
            return False
        scheduler = (await self._dispatchers.load_live_operations(worker)).scheduler
        pending_claims = [
            pending.claim
            for pending in self._pending_inserts.values()
            if pending.worker_id == worker.id
        ]
        return scheduler.can_start_now(operation.principal, operation.claim, pending_claims)

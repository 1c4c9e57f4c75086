"""The authenticated identity of a request, and its access to operations."""

import hashlib
from dataclasses import dataclass, replace

from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.errors import Failure


@dataclass(frozen=True, slots=True)
class Caller:
    principal: str
    worker_id: str
    """The worker that this request uses."""
    owner: bool = False
    """Whether it has access to every principal's operations on that worker."""
    tenant: str | None = None
    """A JWT's tenant, which must be the worker's too."""
    user_name: str = ""
    worker_ids: tuple[str, ...] = ()
    """The workers that its token allows. Empty for a JWT and for a job."""
    read_only: bool = False
    verified_at: float = 0.0
    """When its API token was checked, on the monotonic clock."""

    @property
    def is_librechat_user(self) -> bool:
        return self.tenant is not None

    def has_access_to(self, operation: OperationRecord) -> bool:
        if self.worker_ids and operation.worker_id not in self.worker_ids:
            return False
        is_own_worker = operation.worker_id in (self.worker_id, *self.worker_ids)
        return operation.principal == self.principal or (self.owner and is_own_worker)

    def select_worker(self, worker_id: str | None) -> Caller:
        """Return this caller on `worker_id`, if given. Raise unless its token allows that."""
        if worker_id is None or worker_id == self.worker_id:
            return self
        if worker_id not in self.worker_ids:
            allowed_ids = ", ".join(self.worker_ids or [self.worker_id])
            raise Failure("WORKER_UNAUTHORIZED", f"This token is for worker {allowed_ids} only.")
        return replace(self, worker_id=worker_id)

    def require_write_access(self) -> None:
        if self.read_only:
            raise Failure("FORBIDDEN", "This token is read-only.")

    def derive_instance_id(self, instance_id: str) -> str:
        """Scope `instance_id` to this principal, so that no two share a conversation worktree."""
        return hashlib.sha256(f"{self.principal}\0{instance_id}".encode()).hexdigest()

"""Constructs a gateway's components, except its HTTP server, and routes worker RPCs to them."""

from collections.abc import Awaitable

import msgspec

from workbridge.gateway.auth import Authenticator
from workbridge.gateway.auth.accounts import AccountService
from workbridge.gateway.dashboard.approvals import LocalApprovals
from workbridge.gateway.dispatch.dispatcher_registry import DispatcherRegistry
from workbridge.gateway.dispatch.notifier import ChangeNotifier
from workbridge.gateway.dispatch.operation_log import log_ended
from workbridge.gateway.maintenance import Maintenance
from workbridge.gateway.metrics import OperationMetrics
from workbridge.gateway.operations.admission import Admission
from workbridge.gateway.operations.audit import AuditLog
from workbridge.gateway.operations.service import OperationService
from workbridge.gateway.operations.uploads import UploadService
from workbridge.gateway.programs.jobs import JobService
from workbridge.gateway.programs.rounds import RoundService
from workbridge.gateway.programs.service import ProgramService
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store import Store
from workbridge.gateway.store.database import Database
from workbridge.gateway.store.health import StoreProbe
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.link import rpc
from workbridge.protocol.output import OutputRetention
from workbridge.tasks import Batcher

_rpc_decoder = msgspec.msgpack.Decoder(rpc.AnyRpcCall)


class Gateway:
    def __init__(self, settings: GatewaySettings, database: Database) -> None:
        limits = settings.limits
        store = Store(database, OutputRetention(limits.output_head_bytes, limits.output_tail_bytes))
        notifier = ChangeNotifier(database)
        dispatchers = DispatcherRegistry(settings, store, notifier, self._handle_rpc)
        self.settings = settings
        self.store = store
        self.store_probe = StoreProbe(database)
        self.notifier = notifier
        self.dispatchers = dispatchers
        self.local_approvals: LocalApprovals | None = None
        """Set only by `workbridge up`."""
        self.auth = Authenticator(settings, store.credentials)
        self.accounts = AccountService(store, settings.default_worker_id, "admin")
        self.audit_log = AuditLog(settings.audit, store)

        self.ended_operations = Batcher(self._record_ended)
        self.metrics = OperationMetrics()
        notifier.on_end += [self.ended_operations.add, self.audit_log.record_end]
        notifier.on_rejection.append(self.metrics.record_rejection)

        self.uploads = UploadService(store.uploads, limits)
        admission = Admission(
            settings, store.operations, notifier, dispatchers, self.uploads, store.credentials
        )
        self.operations = OperationService(settings, store, notifier, dispatchers, admission)
        rounds = RoundService(settings, store.programs, notifier, dispatchers)
        self.programs = ProgramService(
            settings, store, notifier, self.operations, self.uploads, rounds
        )
        self.jobs = JobService(settings, store, notifier, self.operations)
        sweeps = [
            self.uploads.delete_expired,
            self.programs.delete_expired,
            self.audit_log.delete_expired,
        ]
        self.maintenance = Maintenance(
            settings, store, dispatchers, self.operations, self.audit_log, sweeps
        )

    def _record_ended(self, operations: list[OperationRecord]) -> None:
        log_ended(operations)
        self.metrics.record_ended(operations)

    async def _handle_rpc(self, operation: OperationRecord, payload: bytes) -> bytes:
        result = await self._route_rpc(operation, _rpc_decoder.decode(payload))
        return msgspec.msgpack.encode(result)

    def _route_rpc(self, operation: OperationRecord, call: rpc.AnyRpcCall) -> Awaitable[object]:
        match call:
            case rpc.CallTools():
                return self.programs.rounds.call_tools(operation, call)
            case rpc.AwaitContention():
                return self.programs.rounds.wait_for_contention(operation)
            case rpc.ReadUpload():
                return self.uploads.read_for_worker(operation, call)
            case rpc.WriteArtifact():
                return self.programs.artifacts.write_chunk(operation, call)
            case rpc.PublishArtifacts():
                return self.programs.artifacts.publish_all(operation, call)
            case rpc.StartJob():
                return self.jobs.start_job(operation, call)
            case rpc.ReadJob():
                return self.jobs.read_output(operation, call)
            case rpc.MarkRead():
                return self.jobs.mark_read(operation, call)
            case rpc.CancelJob():
                return self.jobs.cancel_job(operation, call)
            case rpc.ListJobs():
                return self.jobs.list_jobs(operation)

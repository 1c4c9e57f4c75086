"""The worker status, from which LibreChat learns what it may send.

LibreChat discards a status that has an unknown operation name or workspace field. So the features
that only its later builds support are omitted, unless `--librechat-features` is 0.8.9.
"""

from typing import Literal

from aiohttp import web

from workbridge import clock
from workbridge.gateway.http.requests import (
    convert_value,
)
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routes.specs import (
    WORKER_ID_PARAMETER,
)
from workbridge.gateway.http.routing import Request, ResponseSpec, RouteTable
from workbridge.protocol.api.documents import ApiDocument
from workbridge.protocol.fields import WorkerId
from workbridge.protocol.link.offer import EnvironmentOffer, Instructions, Offer, WorkspaceOffer
from workbridge.protocol.operation_types import OPERATION_TYPES, list_offered_operations

MAX_LEASE_MS = 60_000

routes = RouteTable("Workers")


class WorkspaceEntry(ApiDocument, kw_only=True):
    id: str
    name: str
    instructions: list[Instructions]
    environment: EnvironmentOffer | None = None
    workspace_instances: list[Literal["git_worktree"]] | None = None
    workspace_scopes: list[Literal["git_linked_worktree"]] | None = None


class WorkspaceTools(ApiDocument, kw_only=True):
    protocol_version: Literal[1]
    operations: list[str]
    workspaces: list[WorkspaceEntry]
    list_file_features: list[str]
    write_file_modes: list[str] | None = None
    edit_file_modes: list[str] | None = None
    edit_file_features: list[str] | None = None
    programmatic_languages: list[str] | None = None
    command_features: list[str] | None = None
    command_result_features: list[str] | None = None


class WorkerCapabilities(ApiDocument, kw_only=True):
    stateful_workspace: bool
    sandbox_profile: str
    runtimes: list[str]
    workspace_lease_slots: int
    workspace_tools: WorkspaceTools


class WorkerStatus(ApiDocument, kw_only=True):
    """Everything after `ready` is present exactly when the worker is online."""

    protocol_version: Literal[1]
    worker_id: str
    online: bool
    ready: bool
    lease_expires_in_ms: int | None = None
    request_budget_ms: int | None = None
    max_operation_timeout_ms: int | None = None
    max_command_timeout_ms: int | None = None
    capabilities: WorkerCapabilities | None = None


@routes.add(
    "GET",
    "/v1/bridge/workers/{id}/status",
    name="getWorkerStatus",
    summary="Read whether a worker is online, and what it offers",
    responses={200: ResponseSpec("The status; an unknown worker is offline", WorkerStatus)},
    credentials=["admin"],
    parameters=[WORKER_ID_PARAMETER],
)
async def get_worker_status(request: Request) -> web.Response:
    gateway = request.gateway
    settings = gateway.settings
    gateway.auth.require_admin(request.headers.get("Authorization"))
    worker_id = convert_value(request.match_info["id"], WorkerId, "The worker id")
    worker = await gateway.dispatchers.get_worker(worker_id)
    status = WorkerStatus(protocol_version=1, worker_id=worker_id, online=False, ready=False)
    if worker and worker.offer and gateway.dispatchers.is_online(worker):
        # It stays ready through a short outage, in which calls queue.
        status.online = status.ready = True
        remaining_ms = (
            worker.get_offline_time(settings.offline_after_ms) - clock.get_time()
        ) * 1000
        status.lease_expires_in_ms = max(1, int(min(remaining_ms, MAX_LEASE_MS)))
        status.request_budget_ms = settings.request_budget_ms
        status.max_operation_timeout_ms = settings.max_operation_timeout_ms
        status.max_command_timeout_ms = settings.sync_timeout_ms
        status.capabilities = WorkerCapabilities(
            stateful_workspace=False,
            sandbox_profile=worker.offer.sandbox,
            runtimes=[],
            workspace_lease_slots=worker.offer.slots,
            workspace_tools=_build_workspace_tools(worker.offer, settings.has_late_features),
        )
    return build_json_response(status)


def _build_workspace_tools(offer: Offer, has_late_features: bool) -> WorkspaceTools:
    tools = WorkspaceTools(
        protocol_version=1,
        # A type that needs a feature is Workbridge's own, and unknown to LibreChat.
        operations=[
            name
            for name in list_offered_operations(offer)
            if not OPERATION_TYPES[name].feature and (has_late_features or name != "import_file")
        ],
        workspaces=[
            _build_workspace_entry(workspace, has_late_features) for workspace in offer.workspaces
        ],
        list_file_features=["after_path"],
    )
    if offer.writes:
        tools.write_file_modes = ["replace", "create"]
        tools.edit_file_modes = ["single", "batch"]
        tools.edit_file_features = ["expected_base_sha256", "tolerant_match", "replace_all"]
    if offer.commands:
        tools.programmatic_languages = ["bash"]
        tools.command_features = ["detached"] if offer.detached_slots else None
        tools.command_result_features = ["lane_git"] if has_late_features else None
    return tools


def _build_workspace_entry(workspace: WorkspaceOffer, has_late_features: bool) -> WorkspaceEntry:
    return WorkspaceEntry(
        id=workspace.id,
        name=workspace.name,
        instructions=[workspace.instructions] if workspace.instructions else [],
        environment=workspace.environment or None,
        workspace_instances=["git_worktree"] if workspace.conversation_worktrees else None,
        workspace_scopes=["git_linked_worktree"] if has_late_features and workspace.lanes else None,
    )

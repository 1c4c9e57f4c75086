"""The routes to the TCP ports of a sandbox. Its bytes pass only inside a stream's messages."""

import msgspec
from aiohttp import web

from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.http.requests import authenticate_caller, convert_value, parse_query
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routing import ParameterSpec, Request, ResponseSpec, RouteTable
from workbridge.gateway.http.streams import StreamQuery, serve_websocket, serve_with_stream
from workbridge.link.stream import Stream, build_stream_error
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.fields import Digest, WorkspaceId, WorktreeName
from workbridge.protocol.link.ports import Port, PortList, PortListTarget, PortTarget

routes = RouteTable("Ports")

_ERRORS = ("BAD_REQUEST", "WORKER_OFFLINE", "WORKER_MISMATCH", "OUTCOME_UNKNOWN")


class SandboxQuery(msgspec.Struct, rename="camel", kw_only=True):
    workspace_id: WorkspaceId
    workspace_instance_id: Digest | None = None
    worktree: WorktreeName | None = None


def _parse_key(request: Request, caller: Caller) -> IsolationKey:
    query = parse_query(request, SandboxQuery)
    instance_id = query.workspace_instance_id
    instance = caller.derive_instance_id(instance_id) if instance_id else ""
    return IsolationKey(query.workspace_id, instance, query.worktree or "")


@routes.add(
    "GET",
    "/v1/workspace-tools/ports",
    name="listPorts",
    summary="List the ports on which the commands of a workspace or a worktree listen",
    responses={200: ResponseSpec("The ports", PortList)},
    query=SandboxQuery,
    errors=(*_ERRORS, "COMMAND_DISABLED", "WORKER_QUEUE_FULL"),
)
async def list_ports(request: Request) -> web.StreamResponse:
    async def respond(stream: Stream) -> web.StreamResponse:
        stream.write_eof()
        try:
            return build_json_response(msgspec.json.decode(await stream.read(), type=PortList))
        except msgspec.DecodeError as error:
            raise build_stream_error(f"the worker's list of ports is invalid ({error})") from None

    caller = await authenticate_caller(request)
    target = PortListTarget(_parse_key(request, caller))
    return await serve_with_stream(request, caller, caller.worker_id, target, respond)


@routes.add(
    "GET",
    "/v1/workspace-tools/ports/{port}",
    name="connectToPort",
    summary="Open one TCP connection to a port of a sandbox",
    responses={101: ResponseSpec("The WebSocket of a stream")},
    parameters=[
        ParameterSpec("path", "port", Port),
        *(
            ParameterSpec("query", field.name, field.type)
            for field in msgspec.structs.fields(StreamQuery)
        ),
    ],
    query=SandboxQuery,
    errors=_ERRORS,
)
async def connect_to_port(request: Request) -> web.StreamResponse:
    caller = await authenticate_caller(request)
    port = convert_value(request.match_info["port"], Port, "The port")
    target = PortTarget(_parse_key(request, caller), port)
    return await serve_websocket(request, caller, caller.worker_id, target)

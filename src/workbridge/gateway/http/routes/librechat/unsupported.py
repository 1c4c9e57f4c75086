"""Explains that `/exec`, a route of LibreChat's Code API, is not implemented."""

from aiohttp import web

from workbridge.gateway.http.requests import (
    authenticate_caller,
)
from workbridge.gateway.http.responses import build_json_response
from workbridge.gateway.http.routing import Request, RouteTable

# LibreChat reads "no such file", "cannot access" and similar phrases as a missing file.
EXEC_HINT = (
    "Nothing ran: this attached environment has only the workspace tools. "
    "Start a file's path with `workspace/`, as in `workspace/README.md`."
)

routes = RouteTable(tag=None)


@routes.add(
    "POST",
    "/v1/exec",
    name="rejectExec",
    summary="Reject code execution outside a workspace",
)
async def reject_exec(request: Request) -> web.Response:
    await authenticate_caller(request)
    # Of an HTTP error, the model sees only the status. It sees `stderr` as the tool's error.
    return build_json_response({"stdout": "", "stderr": EXEC_HINT})

"""The routes of the dashboard's static files, which need no credential."""

from pathlib import Path
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from workbridge.gateway.http.routing import (
    ParameterSpec,
    RawBody,
    Request,
    ResponseSpec,
    RouteTable,
)

STATIC_DIRECTORY = Path(__file__).parents[2] / "dashboard" / "static"
CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Trusted Types make the browser refuse to parse any string as markup, even for our own scripts.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)

routes = RouteTable("Dashboard")


def _build_file_response(name: str) -> web.FileResponse:
    path = next((path for path in STATIC_DIRECTORY.iterdir() if path.name == name), None)
    if path is None or path.suffix not in CONTENT_TYPES:
        raise web.HTTPNotFound
    headers = {
        "Content-Type": f"{CONTENT_TYPES[path.suffix]}; charset=utf-8",
        "Content-Security-Policy": CONTENT_SECURITY_POLICY,
        "Cache-Control": "no-cache",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }
    return web.FileResponse(path, headers=headers)


@routes.add(
    "GET",
    "/",
    name="getDashboard",
    summary="Load the dashboard",
    responses={200: ResponseSpec("The page", RawBody(["text/html"]))},
    credentials=[],
    allow_head=True,
)
async def get_dashboard(request: Request) -> web.FileResponse:
    return _build_file_response("index.html")


@routes.add(
    "GET",
    "/dashboard/{name}",
    name="getDashboardFile",
    summary="Load one of the dashboard's files",
    responses={200: ResponseSpec("The file", RawBody(list(CONTENT_TYPES.values())))},
    credentials=[],
    parameters=[ParameterSpec("path", "name", Annotated[str, Meta(pattern=r"^\w+\.\w+$")])],
    allow_head=True,
)
async def get_dashboard_file(request: Request) -> web.FileResponse:
    return _build_file_response(request.match_info["name"])

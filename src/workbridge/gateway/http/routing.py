"""Route declarations. Both the router and the OpenAPI document are built from them.

A module creates a `RouteTable` and decorates each of its handlers with `RouteTable.add`. A
declaration only documents credentials and inputs: the handler itself checks them.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, cast

from aiohttp import web
from msgspec import Struct

from workbridge.gateway.app import Gateway
from workbridge.gateway.http.rejection_log import RequestRejectionLog
from workbridge.limits.byte_budget import ByteBudget

type Handler = Callable[[Request], Awaitable[web.StreamResponse]]


class ServerContext(Struct, frozen=True):
    """What all requests to one server share, besides the gateway."""

    routes: Sequence[RouteSpec]
    body_budget: ByteBudget
    link_rejection_log: RequestRejectionLog


class Request(web.BaseRequest):
    """`RequestMiddleware` sets its attributes before it calls a handler."""

    gateway: Gateway
    context: ServerContext
    match_info: Mapping[str, str]
    """The path parameters, if the route has any."""


class ParameterSpec(Struct, frozen=True):
    location: Literal["path", "query", "header"]
    name: str
    annotation: Any
    """The type from which its schema is derived."""
    description: str = ""
    required: bool = False


class RawBody(Struct, frozen=True):
    """A body that is not JSON."""

    media_types: Sequence[str]
    schema: Mapping[str, Any] | None = None


class ResponseSpec(Struct, frozen=True):
    description: str
    body: Any = None
    """A type that is encoded as JSON, or a `RawBody`."""
    headers: Mapping[str, str] = {}
    """The description of each response header, by name."""


class RouteSpec(Struct, frozen=True, eq=False, kw_only=True):
    handler: Handler
    tag: str | None
    """Its section of the OpenAPI document. None omits it from the document."""
    method: str
    path: str
    name: str
    """Its OpenAPI `operationId`."""
    summary: str
    responses: Mapping[int, ResponseSpec] = {}
    """The successful responses, by status."""
    credentials: Sequence[Literal["caller", "admin"]] = ("caller",)
    """Any one of them is sufficient. Empty for a public route."""
    parameters: Sequence[ParameterSpec] = ()
    query: type[Struct] | None = None
    body: Any = None
    """As `ResponseSpec.body`, or a tuple of untagged alternative types."""
    errors: Sequence[str] = ()
    """Error codes in addition to those that `credentials` and `body` imply."""
    allow_head: bool = False


class RouteTable(list[RouteSpec]):
    """One module's routes, which share the OpenAPI `tag`."""

    def __init__(self, tag: str | None) -> None:
        self._tag = tag

    def add[H: Handler](self, method: str, path: str, **fields: Any) -> Callable[[H], H]:
        """Return a decorator that registers its handler. `fields` are those of `RouteSpec`."""

        def register_handler(handler: H) -> H:
            route = RouteSpec(handler=handler, tag=self._tag, method=method, path=path, **fields)
            self.append(route)
            return handler

        return register_handler


class Router:
    def __init__(self, routes: Sequence[RouteSpec]) -> None:
        self.url_dispatcher = web.UrlDispatcher()
        self.handlers: dict[tuple[str, str], Handler] = {}
        """By method and path, for the routes without a path parameter."""
        for route in routes:
            for method in (route.method, "HEAD") if route.allow_head else (route.method,):
                self.url_dispatcher.add_route(method, route.path, cast(Any, route.handler))
                if "{" not in route.path:
                    self.handlers[method, route.path] = route.handler

    async def match_pattern(self, request: Request) -> Handler:
        """Set `request.match_info`. If no route matches, the handler raises a 404 or a 405."""
        match_info = request.match_info = await self.url_dispatcher.resolve(cast(Any, request))
        return cast(Handler, match_info.handler)

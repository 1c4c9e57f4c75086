"""Builds the OpenAPI 3.1 document from the route declarations and the error table."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from workbridge.gateway.http.responses import JSON_MEDIA_TYPE
from workbridge.gateway.http.routing import ParameterSpec, RawBody, ResponseSpec, RouteSpec
from workbridge.protocol.api.documents import WORKER_HEADER
from workbridge.protocol.errors import ERRORS, ErrorBody
from workbridge.protocol.fields import WorkerId

type JsonObject = dict[str, Any]

_REF_TEMPLATE = "#/components/schemas/{name}"

_ANY_CREDENTIAL_ERRORS = ["BAD_REQUEST", "UNAUTHENTICATED", "STORE_UNAVAILABLE", "OUTCOME_UNKNOWN"]
_CREDENTIAL_ERRORS = {
    "caller": [*_ANY_CREDENTIAL_ERRORS, "FORBIDDEN", "WORKER_UNAUTHORIZED", "PROFILE_MISMATCH"],
    "admin": [*_ANY_CREDENTIAL_ERRORS, "NOT_CONFIGURED"],
}
_CREDENTIAL_DESCRIPTIONS = {
    "caller": "An API token, the token of a worker's owner, or a JWT from LibreChat",
    "admin": "The gateway's admin token, which cannot run tools",
}
_WORKER_PARAMETER = ParameterSpec(
    "header", WORKER_HEADER, WorkerId, "The worker; by default the credential's"
)


class _SchemaRegistry:
    """Builds JSON schemas, and collects the named types that they refer to in `components`."""

    def __init__(self) -> None:
        self.components: JsonObject = {}

    def build_schema(self, annotation: Any) -> JsonObject:
        (schema,), components = msgspec.json.schema_components(
            [annotation], ref_template=_REF_TEMPLATE
        )
        for name, component in components.items():
            if self.components.setdefault(name, component) != component:
                raise ValueError(f"two different types are named {name}")
        return schema

    def build_content(self, body: Any) -> JsonObject:
        """Return the `content` object for `RouteSpec.body` or `ResponseSpec.body`."""
        if isinstance(body, RawBody):
            return dict.fromkeys(body.media_types, {"schema": body.schema} if body.schema else {})
        if isinstance(body, tuple):
            return {JSON_MEDIA_TYPE: {"schema": {"anyOf": list(map(self.build_schema, body))}}}
        return {JSON_MEDIA_TYPE: {"schema": self.build_schema(body)}}


def _iter_parameters(route: RouteSpec) -> Iterator[ParameterSpec]:
    yield from route.parameters
    if "caller" in route.credentials:
        yield _WORKER_PARAMETER
    for field in msgspec.structs.fields(route.query) if route.query else ():
        yield ParameterSpec("query", field.encode_name, field.type, required=field.required)


def _build_parameter(parameter: ParameterSpec, schemas: _SchemaRegistry) -> JsonObject:
    schema = schemas.build_schema(parameter.annotation)
    description = schema.pop("description", parameter.description)
    if "anyOf" in schema:  # `T | None`, but an optional parameter is omitted and never null
        (schema,) = (choice for choice in schema["anyOf"] if choice != {"type": "null"})
    return {
        "in": parameter.location,
        "name": parameter.name,
        "required": parameter.required or parameter.location == "path",
        "schema": schema,
    } | ({"description": description} if description else {})


def _build_header(description: str, required: bool = True) -> JsonObject:
    return {"description": description, "required": required, "schema": {"type": "string"}}


def _build_response(spec: ResponseSpec, schemas: _SchemaRegistry) -> JsonObject:
    response: JsonObject = {"description": spec.description}
    if spec.body:
        response["content"] = schemas.build_content(spec.body)
    if spec.headers:
        response["headers"] = {name: _build_header(text) for name, text in spec.headers.items()}
    return response


def _iter_error_responses(
    route: RouteSpec, schemas: _SchemaRegistry
) -> Iterator[tuple[int, JsonObject]]:
    """Yield each error status of `route`, with a response that lists the status's codes."""
    all_codes = set(route.errors).union(*(_CREDENTIAL_ERRORS[name] for name in route.credentials))
    if route.body:
        all_codes |= {"BAD_REQUEST", "REQUEST_TOO_LARGE"}
    if "{" in route.path:  # a path parameter's value may match no route
        all_codes.add("UNKNOWN_RESOURCE")
    codes_by_status = defaultdict(list)
    for code in sorted(all_codes):
        codes_by_status[ERRORS[code].status].append(code)
    for status, codes in codes_by_status.items():
        code_schema = {"properties": {"code": {"enum": codes}}}
        schema = {"allOf": [schemas.build_schema(ErrorBody), code_schema]}
        response: JsonObject = {
            "description": "\n".join(f"- `{code}`: {ERRORS[code].description}" for code in codes),
            "content": {JSON_MEDIA_TYPE: {"schema": schema}},
        }
        if any(retryable := [ERRORS[code].retryable for code in codes]):
            response["headers"] = {"Retry-After": _build_header("In seconds", all(retryable))}
        yield status, response


def _build_operation(route: RouteSpec, schemas: _SchemaRegistry) -> JsonObject:
    responses = {status: _build_response(spec, schemas) for status, spec in route.responses.items()}
    responses.update(_iter_error_responses(route, schemas))
    operation: JsonObject = {
        "operationId": route.name,
        "summary": route.summary,
        "tags": [route.tag],
        "security": [{name: []} for name in route.credentials],
        "parameters": [_build_parameter(spec, schemas) for spec in _iter_parameters(route)],
        "responses": {str(status): responses[status] for status in sorted(responses)},
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": schemas.build_content(route.body)}
    return operation


@cache
def encode_document(routes: tuple[RouteSpec, ...]) -> bytes:
    """Return the JSON document that describes those of `routes` that have a tag."""
    documented_routes = [route for route in routes if route.tag]
    schemas = _SchemaRegistry()
    paths: defaultdict[str, JsonObject] = defaultdict(dict)
    for route in documented_routes:
        paths[route.path][route.method.lower()] = _build_operation(route, schemas)
    tags = dict.fromkeys(route.tag for route in documented_routes)
    security_schemes = {
        name: {"type": "http", "scheme": "bearer", "description": description}
        for name, description in _CREDENTIAL_DESCRIPTIONS.items()
    }
    return msgspec.json.encode(
        {
            "openapi": "3.1.0",
            "info": {
                "title": "Workbridge",
                "version": version("workbridge"),
                "description": "Reads, edits and runs sandboxed commands in a worker's workspaces.",
            },
            # Relative to this document, so that it is also correct behind a proxy.
            "servers": [{"url": "."}],
            "tags": [{"name": tag} for tag in tags],
            "paths": paths,
            "components": {"schemas": schemas.components, "securitySchemes": security_schemes},
        }
    )

"""`/openapi.json` against the router, and against a real gateway's responses."""

import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, assume, given, settings
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks

from tests.harness.daemons import ADMIN_TOKEN, OWNER_TOKEN
from tests.harness.waiting import WAIT_TIMEOUT
from workbridge.gateway import http
from workbridge.gateway.http.openapi import encode_document
from workbridge.gateway.http.routes.librechat import unsupported
from workbridge.gateway.http.routing import Router
from workbridge.protocol.errors import ERRORS

# For each route, this many valid requests and as many invalid ones. Raise it for a longer search.
EXAMPLES = int(os.environ.get("OPENAPI_EXAMPLES", "6"))
ROUTES = [route for route in http.ROUTES if route.tag]
CHECKS = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def schema(up):
    origin = up.url.removesuffix("/v1")
    schema = schemathesis.openapi.from_dict(
        up.api.with_changes(url=origin, token=None).get("/openapi.json").expect_json()
    )
    schema.config.update(base_url=origin)
    schema.config.generation.update(with_security_parameters=False)
    return schema


@pytest.fixture(scope="module")
def send_case():
    """Sends a case to the test's own gateway and nowhere else, and validates the response."""
    with requests.Session() as session:
        session.trust_env = False

        def send_and_validate(case, token=OWNER_TOKEN):
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            response = case.call(
                session=session, headers=headers, timeout=WAIT_TIMEOUT, allow_redirects=False
            )
            # An unexpected error has status 500 or 502, and the harness fails on its traceback too.
            assert response.status_code not in (500, 502), (case, response.text)
            case.validate_response(response, checks=CHECKS)
            return response

        yield send_and_validate


def get_token(route):
    return ADMIN_TOKEN if list(route.credentials) == ["admin"] else OWNER_TOKEN


def test_the_document_lists_exactly_the_routes_of_the_router():
    router = Router(http.ROUTES).url_dispatcher
    served = [
        (route.method, route.resource.canonical)
        for route in router.routes()
        if route.method != "HEAD" and route.handler.__module__ != unsupported.__name__
    ]
    paths = json.loads(encode_document(http.ROUTES))["paths"]
    documented = [(method.upper(), path) for path in paths for method in paths[path]]
    assert sorted(served) == sorted(documented)


def test_the_document_is_valid_and_names_every_error(schema):
    schema.validate()
    documented_codes = set(re.findall(r"`([A-Z_]+)`", str(schema.raw_schema["paths"])))
    assert documented_codes == ERRORS.keys() - {"METHOD_NOT_ALLOWED"}


def test_each_route_asks_for_the_credential_that_it_declares(schema, send_case):
    for route in ROUTES:
        values = dict.fromkeys(re.findall(r"{(\w+)}", route.path), "a.js")
        case = schema[route.path][route.method].Case(path_parameters=values)
        status = send_case(case, token=None).status_code
        assert (status == 401) == bool(route.credentials), route.name


def test_responses_for_real_operations_match_the_document(up, schema, send_case):
    """Generated requests seldom name a file or an operation that exists."""

    def call_route(name, status, **parts):
        route = next(route for route in ROUTES if route.name == name)
        response = send_case(schema[route.path][route.method].Case(**parts), get_token(route))
        assert response.status_code == status, response.text
        return response

    async_headers = {"Prefer": "respond-async, wait=0"}
    edit = {"path": "a", "oldText": "one", "newText": "two"}
    for index, (tool, fields) in enumerate(
        (
            ("write_file", {"path": "a", "content": "one"}),
            ("read_file", {"path": "a"}),
            ("read_file", {"path": "missing"}),
            ("search_text", {"query": "one"}),
            ("list_files", {}),
            ("preview_edit", edit),
            ("edit_file", edit),
            ("execute_command", {"command": "echo out; echo err >&2; kill $$"}),
        )
    ):
        body, request_id = up.api.build_body(tool, **fields), f"request-number-{index}"
        id_headers = {"X-LibreChat-Workspace-Request-Id": request_id}
        submitted = call_route("submitRequest", 202, body=body, headers=id_headers).json()
        operation_path = {"id": submitted["operationId"]}
        has_failed = up.api.wait_until_finished(operation_path["id"])["state"] == "failed"
        key_headers = {"Idempotency-Key": request_id}
        call_route("execute", 422 if has_failed else 200, body=body, headers=key_headers)
        call_route("execute", 202, body=body, headers=key_headers | async_headers)
        for name in ("getOperation", "getOutput", "getTranscript", "cancelOperation"):
            call_route(name, 200, path_parameters=operation_path, query={"cursor": 0})
        for name in ("getRequest", "cancelRequest"):
            call_route(name, 200, path_parameters={"requestId": request_id})
    call_route("getWorkerStatus", 200, path_parameters={"id": "local"})
    for code in ("echo done", "exit 1", "lookup '{}'"):
        program = {"lang": "bash", "code": code, "tools": [{"name": "lookup"}]}
        headers = {"X-LibreChat-Code-Workspace-ID": "repo"}
        operation = call_route("runProgram", 200, body=program, headers=headers)
        up.api.cancel(operation.headers["x-workbridge-operation-id"][0])
    form = {"body": {"file": [b"content"]}, "media_type": "multipart/form-data"}
    stored = call_route("upload", 200, **form).json()
    file = {"session": stored["storage_session_id"], "id": stored["files"][0]["fileId"]}
    for name in ("listUploads", "describeUpload", "download"):
        call_route(name, 200, path_parameters=file)
    call_route("deleteUpload", 204, path_parameters=file)


def set_existing_workspace(case):
    """Otherwise nearly every case would be rejected for an unknown worker or workspace."""
    if "X-LibreChat-Code-Worker-ID" in case.headers:
        case.headers["X-LibreChat-Code-Worker-ID"] = "local"
    if not isinstance(case.body, dict):
        return
    if "workspaceId" in case.body:
        case.body["workspaceId"] = "repo"
    if case.path == "/v1/exec/programmatic":
        case.body["language"] = "bash"
        case.headers["X-LibreChat-Code-Workspace-ID"] = "repo"
    for name in list(case.body):
        if re.search("instance|worktree|timeout", name, re.IGNORECASE):
            del case.body[name]


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
def test_generated_requests_get_only_documented_responses(schema, send_case, route):
    operation, statuses = schema[route.path][route.method], Counter()
    takes_input = route.parameters or route.query or route.body
    for mode in GenerationMode if takes_input else [GenerationMode.POSITIVE]:

        @settings(
            max_examples=EXAMPLES * (4 if route.name == "execute" else 1),
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def send_generated_case(case):
            assume(not case.formatted_path.endswith("/local/revoke"))
            if case.meta.generation.mode is GenerationMode.POSITIVE:
                set_existing_workspace(case)
            statuses[send_case(case, get_token(route)).status_code] += 1

        send_generated_case()
    print("statuses:", dict(statuses))
    if route.name == "execute":
        assert statuses[400], "nothing was rejected"
        assert statuses.keys() & {200, 202, 422}, "nothing reached the worker"


def compact_json(text):
    return json.dumps(json.loads(text), ensure_ascii=False)


def test_the_manuals_examples_print_what_it_shows(harness):
    manual = (Path(__file__).parents[3] / "docs/reference/http-api.md").read_text()
    blocks = re.findall(r"```sh\n(.*?)```(?:\n\n```(json|text)\n(.*?)```)?", manual, re.DOTALL)
    gateway = harness.start_up(roots=[harness.create_repository("api")])
    output = subprocess.check_output(
        ["bash", "-e", "-c", "printf '\\0'\n".join(script for script, _, _ in blocks)],
        env={
            "PATH": os.environ["PATH"],
            "WORKBRIDGE_URL": gateway.url,
            "WORKBRIDGE_TOKEN": OWNER_TOKEN,
        },
        text=True,
        timeout=WAIT_TIMEOUT,
    )
    for (_, language, expected), actual in zip(blocks, output.split("\0"), strict=True):
        normalize = compact_json if language == "json" else str
        assert re.fullmatch(re.escape(normalize(expected)).replace("…", '[^"]+'), normalize(actual))

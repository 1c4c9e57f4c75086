"""A client for `/exec/programmatic` and the file routes, written from LibreChat's contract."""

import secrets

from tests.harness.waiting import wait_until

PROGRAM_ROUTE = "/exec/programmatic"
REQUEST_ID = "X-LibreChat-Code-Request-ID"
PREAMBLE = ': &\nwait "$!"\n'


def send_program(api, code, tools=("ask",), headers=None, **fields):
    body = {"lang": "bash", "code": PREAMBLE + code, "tools": [{"name": name} for name in tools]}
    headers = {"X-LibreChat-Code-Workspace-ID": api.workspace} | (headers or {})
    return api.send("POST", PROGRAM_ROUTE, body | fields, headers)


def start_program(api, code, *arguments, **options):
    """Submit `code` and return the first response body."""
    return send_program(api, code, *arguments, **options).read_response().expect_json()


def send_results(api, response, results, headers=None):
    assert response["status"] == "tool_call_required", response
    body = {"continuation_token": response["continuation_token"], "tool_results": results}
    return api.send("POST", PROGRAM_ROUTE, body, headers)


def build_tool_results(response, tool=lambda call: call["input"]):
    """Return the result of applying `tool` to every tool call in `response`."""
    assert response["status"] == "tool_call_required", response
    return [
        {"call_id": call["id"], "result": tool(call), "is_error": False}
        for call in response["tool_calls"]
    ]


def resume_program(api, response, tool=lambda call: call["input"]):
    """Send one round of results and return the next response. The default `tool` echoes input."""
    return (
        send_results(api, response, build_tool_results(response, tool))
        .read_response()
        .expect_json()
    )


def run_program(api, code, *arguments, tool=lambda call: call["input"], **options):
    """Run `code` to completion. Return the final response and the tool calls of every round."""
    response, rounds = start_program(api, code, *arguments, **options), []
    while response["status"] == "tool_call_required":
        rounds.append(response["tool_calls"])
        response = resume_program(api, response, tool)
    return response, rounds


def get_stdout(response):
    assert response["status"] == "completed", response
    return response["stdout"]


def wait_until_listed(api, state, via):
    """Wait for an operation in `state` from the entry point `via`, and return the newest."""

    def list_matching():
        return [
            operation for operation in api.list_operations(state=state) if operation["via"] == via
        ]

    return wait_until(list_matching, f"a {state} operation via {via}")[0]


def build_wait_command(name):
    """Return a shell command that blocks until the file `name` exists in the workspace."""
    return f"until [ -e {name} ]; do sleep 0.02; done"


def post_files(api, files, route="/upload", **fields):
    boundary = secrets.token_hex(12)
    parts = [(f'name="{name}"', value.encode()) for name, value in fields.items()]
    parts += [(f'name="file"; filename="{name}"', data) for name, data in files.items()]
    body = b"".join(
        f"--{boundary}\r\nContent-Disposition: form-data; {disposition}\r\n\r\n".encode()
        + data
        + b"\r\n"
        for disposition, data in parts
    )
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    return api.post(route, body + f"--{boundary}--\r\n".encode(), headers)


def upload_file(api, name, data, kind="user"):
    """Upload `data` as `name` and return the entry for a program's `files` list."""
    stored = post_files(api, {name: data}, kind=kind, id="anything").expect_json()
    file_id = stored["files"][0]["fileId"]
    return {"id": file_id, "storage_session_id": stored["storage_session_id"], "name": name}


def get_file_route(file):
    return f"{file['storage_session_id']}/{file['id']}"


def download_file(api, file):
    return api.get(f"/download/{get_file_route(file)}")

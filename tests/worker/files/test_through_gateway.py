"""The file tools over HTTP and MCP, through the link and a real worker."""

import asyncio

import mcp

from tests.harness.waiting import wait_until
from tests.worker.files.driver import compute_sha256
from workbridge import AsyncClient
from workbridge.client.mcp.access import WorkspaceAccess
from workbridge.client.mcp.server import build_server
from workbridge.protocol.fields import MIB


def test_every_tool_responds_as_librechat_expects(up):
    api, path = up.api, "src/é ü.py"
    assert api.call_tool("write_file", path=path, content="if a:\r\n\tb()\r\n").expect_json()[
        "created"
    ]
    assert api.call_tool("list_files", path="src").expect_json()["paths"] == [path]
    [match] = api.call_tool("search_text", query="b()").expect_json()["matches"]
    assert match == {"path": path, "line": 2, "column": 2, "text": "\tb()"}
    edit = {"path": path, "edits": [{"oldText": "  b()\n", "newText": "  c()\n  d()\n"}]}
    assert "the file uses CRLF" in api.call_tool("edit_file", **edit).expect_json(409)["error"]
    digest = api.call_tool("preview_edit", matching="tolerant", **edit).expect_json()["baseSha256"]
    api.call_tool("edit_file", matching="tolerant", expectedBaseSha256=digest, **edit).expect_json()
    assert (
        api.call_tool("read_file", path=path, startLine=2).expect_json()["content"]
        == "\tc()\r\n\td()\r"
    )
    assert api.call_tool("read_file", path="absent").expect_json(422)["code"] == "NOT_FOUND"
    assert (
        api.call_tool("write_file", path=".git/config", content="").expect_json(422)["code"]
        == "INVALID_PATH"
    )
    api.call_tool("read_file", path="../outside").expect_json(400)


def test_the_largest_request_and_result_cross_the_link(up):
    line = "\1" * 4095
    up.api.call_tool("write_file", path="large", content=f"{line}\n" * (MIB // 4096)).expect_json()
    result = up.api.call_tool("read_file", path="large", maxLines=500).expect_json()
    assert result["truncated"] and result["content"].split("\n") == [line] * 169


def test_a_running_command_blocks_writes_but_not_reads(up):
    command = up.api.start("echo first > f; echo ready; until [ -e go ]; do sleep 0.02; done")
    up.api.wait_for_output(command, "ready")
    no_wait_header = {"Prefer": "respond-async, wait=0"}
    write = up.api.call_tool("write_file", no_wait_header, path="f", content="second").expect_json(
        202
    )
    assert write["blockedBy"] == command
    assert up.api.call_tool("read_file", path="f").expect_json()["content"] == "first"
    assert up.api.call_tool("search_text", path="f", query="first").expect_json()["matches"]
    (up.root / "go").touch()
    assert up.api.wait_until_finished(write["operationId"])["state"] == "completed"
    assert (up.root / "f").read_text() == "second"


def test_the_status_advertises_new_instructions(up):
    def get_advertised_digests():
        status = up.admin.get("/bridge/workers/local/status").expect_json()
        [workspace] = status["capabilities"]["workspaceTools"]["workspaces"]
        return [entry["sha256"] for entry in workspace.get("instructions", [])]

    (up.root / "AGENTS.md").write_bytes(b"Be brief.\n")
    digest = compute_sha256(b"Be brief.\n")
    wait_until(lambda: get_advertised_digests() == [digest], "the instructions to be advertised")
    fetched = up.api.call_tool(
        "read_file", path="AGENTS.md", instructionSha256=digest
    ).expect_json()
    assert fetched["content"] == "Be brief.\n"


def test_a_command_cannot_move_the_workers_state_to_a_readable_path(harness):
    root = harness.create_repository()
    api = harness.start_up(state=root / "var/state").api
    (root / "var/state/secret").write_text("needle")
    api.run("mv var moved; mv var/state state; ln var/state/secret link")
    assert api.call_tool("list_files").expect_json()["paths"] == ["README.md"]
    assert api.call_tool("read_file", path="var/state/secret").code == "INVALID_PATH"


def call_mcp_tool(up, name, **arguments):
    """Return the text blocks of one MCP tool call."""

    async def send_call():
        async with (
            AsyncClient(up.api.url, up.api.token) as client,
            mcp.Client(build_server(WorkspaceAccess(client, ()))) as session,
        ):
            return [block.text for block in (await session.call_tool(name, arguments)).content]

    return asyncio.run(send_call())


def test_http_rejects_a_lossy_write_and_mcp_names_the_encoding(up):
    (up.root / "cp1252").write_bytes(b"one\ncaf\xe9\n")
    (up.root / "utf16").write_bytes("one\n".encode("utf-16-le"))
    (up.root / "utf8").write_bytes("café\n".encode())
    content = up.api.call_tool("read_file", path="cp1252").expect_json()["content"]
    error = up.api.call_tool("write_file", path="cp1252", content=content).expect_json(422)
    assert "not UTF-8" in error["error"]
    [message] = call_mcp_tool(up, "write_file", path="cp1252", content=content, overwrite=True)
    assert "not UTF-8" in message
    assert (up.root / "cp1252").read_bytes() == b"one\ncaf\xe9\n"

    text, note = call_mcp_tool(up, "read_file", path="cp1252")
    assert text == content and "not UTF-8" in note and "cp1252" in note
    assert "not UTF-8" in call_mcp_tool(up, "search_text", query="caf", path="cp1252")[0]
    assert "UTF-16" in call_mcp_tool(up, "read_file", path="utf16")[1]
    assert call_mcp_tool(up, "read_file", path="utf8") == ["café"]


def test_edits_by_http_and_mcp_keep_line_endings_and_indentation(up):
    (path := up.root / "crlf.py").write_bytes(b"a=1\r\ndef f():\r\n    if a:\r\n        b()\r\n")
    up.api.call_tool("edit_file", path="crlf.py", oldText="a=1", newText="a=1\nc=3").expect_json()
    edits = [
        {"old_text": "c=3", "new_text": "c=3\nd=4"},
        {"old_text": "  if a:\n    b()", "new_text": "  if a:\n    b()\n    c()"},
    ]
    call_mcp_tool(up, "edit_file", path="crlf.py", edits=edits)
    assert path.read_bytes() == (
        b"a=1\r\nc=3\r\nd=4\r\ndef f():\r\n    if a:\r\n        b()\r\n        c()\r\n"
    )

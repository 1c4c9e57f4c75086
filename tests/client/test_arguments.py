"""Each SDK argument has its intended effect, or is rejected by name before any request is sent."""

import array
import asyncio
import enum
import inspect
import math
import re
from pathlib import Path

import pytest

from workbridge import AsyncClient, Client, Edit, NotStarted
from workbridge.client.transport.asynchronous import AiohttpTransport
from workbridge.client.transport.blocking import BlockingTransport

# A real server is not needed: `forbid_requests` fails the test at the first request.
CLIENT_ARGUMENTS = {"url": "http://gateway.invalid", "token": "token"}


async def async_callback(value):
    pass


# By parameter: the values that raise TypeError, and the values that raise ValueError.
PATHS = ([b"a", 0, False, ["a"]], ["../a", "/a", "a\0", "\udcff"])
BOOLEANS = (["false", "", 0, 1, None], [])
COUNTS = ([True, "5", 2.5, None], [0, -1, 2**64])
TIMEOUTS = ([True, "5", b"5"], [0, -1, math.nan, math.inf, 1e308, 10**400])
CALLBACKS = (["print", False, async_callback], [])
INVALID_VALUES = {
    "url": ([b"http://a", Path("a"), 0], ["", "gateway.invalid"]),
    "token": ([b"token", 0], ["", " ", "a\nb"]),
    "worker_id": ([b"w", 0], ["a\nb"]),
    "reconnect_timeout": ([True, "5", None], [-1, math.nan]),
    "on_retry": CALLBACKS,
    "on_status": CALLBACKS,
    "on_error": CALLBACKS,
    "port": (["80", True], [0, 65536]),
    "local_port": (["80", None], [-1, 65536]),
    "max_bytes": ([True, "5"], [0]),
    "workspace_id": ([b"api", 0, ["api"]], ["", "a/b"]),
    "worktree": ([b"fix", False], ["", "a/b"]),
    "operation_id": ([b"op_1", 1], [""]),
    **dict.fromkeys(["since", "stat", "dry_run"], BOOLEANS),
    "paths": (["a", [b"a"], [1]], [["../a"], ["/a"], [], ["a", ""]]),
    "max_files": ([True, "5"], [0]),
    "state": ([b"queued", 1, [1], {"queued": False}], ["done", ["queued", "done"]]),
    "limit": ([True, "5", 2.5], [-1]),
    "unsuccessful": (["true", 1], []),
    "command": (
        [b"ls", {"rm", "a"}, {"ls": "-l"}, ["sleep", 1], [["ls"]], Path("a"), None],
        ["", " ", [], "a\0", "\udcff", ["\udcff"]],
    ),
    "cwd": PATHS,
    "path": PATHS,
    "after_path": PATHS,
    "timeout": TIMEOUTS,
    "queue_timeout": TIMEOUTS,
    "detached": (["false", "", 0, 1], []),
    "open_stdin": BOOLEANS,
    "env": (["A=b", [("A", "b")], {"A": 1}, {b"A": "b"}], [{"A=": "b"}, {"A": "\0"}]),
    "stdin": ([1, ["line"], Path("a")], ["\udcff"]),
    "terminal": ([True, "80x24", ("80", "24")], [(0, 24), (80,)]),
    **dict.fromkeys(["columns", "rows"], COUNTS),
    "overwrite": BOOLEANS,
    "tolerant": BOOLEANS,
    "follow": BOOLEANS,
    "decode": BOOLEANS,
    "idempotency_key": ([b"key", 0, 7], ["", " ", "a\nb"]),
    "start_line": COUNTS,
    "max_lines": COUNTS,
    "max_results": COUNTS,
    **dict.fromkeys(["regex", "ignore_case", "hidden", "binary"], (["false", 1], [])),
    "glob": ([["*.py"]], ["", "x" * 1025]),
    "context_lines": (["2"], [-1, 51]),
    "depth": ([1.5], [0]),
    "conversation": ([7], [""]),
    "query": ([b"a", ["a"], re.compile("a"), None], ["", "a\nb"]),
    "content": ([b"text", ["line"], None, 1], ["\udcff", "x" * 2**21]),
    "data": (["text", 3, [1, 2], Path("a"), None], []),
    "expected_base_sha256": ([b"0" * 64, False], ["", "abc"]),
    "edits": (
        [
            *("ab", ("ab", "cd"), ["ab"], b"ab", None, Edit("a", "b")),
            *({"ab": "cd"}, {("a", "b"), ("b", "c")}, [{"a", "b"}], [b"ab"]),
            *([("a",)], [("a", "b", "c")], [(b"a", b"b")], [("a", None)], [(80, 8080)]),
            *([{"a": "b", "c": "d"}], [{"old_text": "a"}], [Edit("a", "b", "false")]),
            [{"old_text": "a", "new_text": "b", "count": 1}],
        ],
        [[], [("", "b")], [("a", "\udcff")], [("a", "b")] * 101],
    ),
    "wait": ([True, "5", None], [math.nan]),
    "cursor": ([0, b"0"], ["", "abc", "-1"]),
    "encoding": ([b"base64", True], ["hex"]),
    "stream": ([b"stdout", 2, None], ["err"]),
}
# An operation's `timeout` may be infinite, or already expired.
INVALID_OPERATION_VALUES = INVALID_VALUES | {
    "timeout": ([True, "5"], [math.nan]),
    "data": INVALID_VALUES["stdin"],
}
REQUIRED_ARGUMENTS = {
    "token": "token",
    "operation_id": "op_1",
    "command": "true",
    "columns": 80,
    "rows": 24,
    "path": "a",
    "query": "a",
    "port": 80,
    "content": "a",
    "data": b"a",
    "edits": [("a", "b")],
}


def get_methods(client):
    """Map a label to each public method, so that a new parameter needs invalid values too."""
    targets = {"client": client, "workspace": client.workspace()}
    targets["operation"] = client.operation("op_1")
    return {"client.__init__": type(client)} | {
        f"{label}.{name}": getattr(target, name)
        for label, target in targets.items()
        for name, _ in inspect.getmembers(type(target), inspect.isfunction)
        if not name.startswith("_")
    }


PARAMETERS = [
    (label, parameter)
    for label, method in get_methods(AsyncClient(**CLIENT_ARGUMENTS)).items()
    for parameter in inspect.signature(method).parameters
]


async def call_method(method, arguments):
    result = method(**arguments)
    if inspect.isawaitable(result):
        await result
    elif inspect.isasyncgen(result):
        await anext(result)
    elif inspect.isgenerator(result):
        next(result)


@pytest.fixture
def forbid_requests(monkeypatch):
    async def fail_request(self, request):
        raise AssertionError(f"sent {request.method} {request.url}")

    for transport in (AiohttpTransport, BlockingTransport):
        monkeypatch.setattr(transport, "send", fail_request)


@pytest.mark.usefixtures("forbid_requests")
@pytest.mark.parametrize("client_class", [Client, AsyncClient])
@pytest.mark.parametrize(("label", "parameter"), PARAMETERS)
async def test_invalid_argument_is_rejected_by_name(client_class, label, parameter):
    if label == "workspace.forward":  # It needs an event loop, so the blocking client lacks it.
        client_class = AsyncClient
    method = get_methods(client_class(**CLIENT_ARGUMENTS))[label]
    arguments = {
        name: REQUIRED_ARGUMENTS[name]
        for name, declaration in inspect.signature(method).parameters.items()
        if declaration.default is declaration.empty
    }
    if method is client_class:
        arguments = CLIENT_ARGUMENTS
    is_operation_method = label.startswith("operation.")
    table = INVALID_OPERATION_VALUES if is_operation_method else INVALID_VALUES
    for expected_error, values in zip((TypeError, ValueError), table[parameter], strict=True):
        for value in values:
            with pytest.raises(expected_error, match=rf"`{parameter}\b") as raised:
                await call_method(method, arguments | {parameter: value})
            # NotStarted from `wait` would tell the caller to run the command again.
            assert not (is_operation_method and isinstance(raised.value, NotStarted))


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "build_edits",
    [
        lambda: [{"old_text": "80", "new_text": "8080"}],
        lambda: [{"new_text": "8080", "old_text": "80", "replace_all": True}],
        lambda: (pair for pair in [("80", "8080")]),
        {"80": "8080"}.items,
        lambda: [["80", "8080"]],
        lambda: [("80", "8080", True)],
    ],
)
def test_every_form_of_edits_applies_the_intended_edit(deployment, api, build_edits, is_async):
    async def edit_async():
        async with AsyncClient(deployment.url, deployment.token) as client:
            await client.workspace("api").edit_file("t.py", build_edits())

    path = deployment.directory / "t.py"
    path.write_text("old_text = 80\n")
    assert api.preview_edit("t.py", build_edits()).content == "old_text = 8080\n"
    asyncio.run(edit_async()) if is_async else api.edit_file("t.py", build_edits())
    assert path.read_text() == "old_text = 8080\n"


def test_import_file_writes_every_byte_of_a_buffer_with_wide_items(deployment, api):
    numbers = array.array("I", range(10))
    api.import_file("numbers", memoryview(numbers))
    assert (deployment.directory / "numbers").read_bytes() == numbers.tobytes()


def test_subclasses_and_iterators_are_accepted(client, api):
    class Markup(str):
        pass

    api.write_file(Markup("a"), Markup("one\ntwo\n"))
    assert api.read_file("a", start_line=enum.IntEnum("Line", "ONE TWO").TWO).content == "two"
    result = api.run(iter(["cat", Path("a")]))
    assert result.stdout == "one\ntwo\n"
    [document] = client.operations(state={"completed", "failed"}, limit=1)
    assert document.operation_id == result.operation_id

"""Each mistake that a model makes gets the intended result, or a message that says what to do."""

import base64
import json
import re

import pytest

from tests.client.test_mcp import call_tool, connect_in_process
from workbridge.client.mcp.terminal_text import TerminalTextFilter


@pytest.fixture
def call(deployment):
    """Call a tool of a server that has both workspaces; `workspace` defaults to `api`."""

    async def call_in_new_session(tool, **arguments):
        async with connect_in_process(deployment) as session:
            return await call_tool(session, tool, **{"workspace": "api"} | arguments)

    return call_in_new_session


@pytest.fixture
def create_files(deployment):
    def write_contents(contents):
        for path, content in contents.items():
            (deployment.directory / path).parent.mkdir(parents=True, exist_ok=True)
            data = content.encode() if isinstance(content, str) else content
            (deployment.directory / path).write_bytes(data)

    return write_contents


async def test_schemas_have_no_keyword_that_gemini_rejects(deployment):
    async with connect_in_process(deployment) as session:
        tools = (await session.list_tools()).tools
    for tool in tools:
        text = json.dumps([tool.input_schema, tool.output_schema])
        assert not re.search(r'\$ref|\$defs|(any|one|all)Of|"type": \[|exclusiveM|"const"', text)
        assert all("type" in member for member in tool.input_schema["properties"].values())
    [edit_schema] = [tool.input_schema for tool in tools if tool.name == "edit_file"]
    assert edit_schema["properties"]["edits"]["items"]["required"] == ["old_text", "new_text"]


async def test_every_tool_rejects_an_unknown_argument_by_name(deployment):
    async with connect_in_process(deployment, "api") as session:
        for tool in (await session.list_tools()).tools:
            assert "has no argument `cdw`" in await call_tool(session, tool.name, cdw="sub")
        assert "mean `cwd`" in await call_tool(session, "run", command="touch a", cdw="sub")
        assert "mean `start_line`" in await call_tool(session, "read_file", path="a", start_lien=2)
        assert "mean `query`" in await call_tool(session, "search_text", pattern="a")
        edits = [{"old_string": "a", "new_text": "b"}]
        assert "mean `old_text`" in await call_tool(session, "edit_file", path="a", edits=edits)
    assert not list(deployment.directory.iterdir())


@pytest.mark.parametrize("empty", [None, ""])
async def test_an_empty_optional_argument_takes_its_default(deployment, empty):
    edits = [{"old_text": "b", "new_text": "", "replace_all": empty}]
    calls = [
        ("write_file", {"path": "f", "content": "ab"}, "Created f (2 bytes)."),
        ("edit_file", {"path": "f", "edits": edits}, "Edited f (now 1 bytes)."),
        ("read_file", {"path": "f"}, "a"),
        ("search_text", {"query": "a"}, "f:1:a"),
        ("list_files", {}, "f"),
        ("run", {"command": "true"}, "Exit code 0."),
    ]
    async with connect_in_process(deployment, "api") as session:
        schemas = {tool.name: tool.input_schema for tool in (await session.list_tools()).tools}
        for tool, arguments, expected in calls:
            optionals = dict.fromkeys(schemas[tool]["properties"], empty)
            assert await call_tool(session, tool, **optionals | arguments) == expected


@pytest.mark.parametrize("timeout_seconds", [1e308, 1e9])
async def test_a_timeout_over_the_limit_is_named_with_the_limit(call, client, timeout_seconds):
    limit = client.capabilities().max_operation_timeout_ms // 1000
    text = await call("run", command="true", timeout_seconds=timeout_seconds)
    assert f"`timeout_seconds` must be at most {limit}\n" in text


async def test_an_invalid_value_is_named_without_echoing_it(call):
    assert await call("read_file", path="f", max_lines=2000) == (
        "ERROR Invalid `max_lines`: Input should be less than or equal to 500.\n"
        "Nothing was changed."
    )


async def test_a_path_in_another_spelling_works(call, create_files, deployment, tmp_path):
    create_files({"src/a b.py": "text"})
    root = re.search(r"<stdout>\n(.*)", await call("run", command="pwd"))[1]
    (tmp_path / "link").symlink_to(deployment.directory)
    for path in [
        *(f"{root}/src/a b.py", f"file://{root}/src/a%20b.py", f"{tmp_path}/link/src/a b.py"),
        *("./src//a b.py", "src\\a b.py", "src/../src/a b.py"),
    ]:
        assert await call("read_file", path=path) == "text"
    assert await call("list_files", path=root, workspace=None) == "src/a b.py"
    assert await call("list_files", glob=f"{root}/src/*.py") == "src/a b.py"
    assert f"{root}/src\n" in await call("run", command="pwd", cwd=f"{root}/src/")
    for path in (f"{root}-twin/x", f"{root}/../web/x", "/src/a b.py"):
        assert f"outside the workspace. The root of `api` is {root}." in await call(
            "write_file", path=path, content=""
        )
    assert "mkdir" in await call("write_file", path="new/", content="")


async def test_a_missing_file_is_reported_with_similar_paths(call, create_files):
    create_files({"9.41\u202fAM.txt": "", "src/README.md": "", "cafe\u0301.py": "", "main.py": ""})
    for path, expected in [
        ("9.41 AM.txt", '"9.41\u202fAM.txt" (in JSON, "9.41\\u202fAM.txt")'),
        ("docs/readme.md", '"src/README.md"'),
        ("café.py", "cafe\\u0301.py"),
        ("mian.py", '"main.py"'),
    ]:
        assert expected in await call("read_file", path=path)
    assert "Similar" not in await call("read_file", path="unrelated.rs")


async def test_a_result_is_bounded_and_says_how_to_continue(call, create_files):
    create_files({"line": "x" * 880_000, "lines": ("y" * 999 + "\n") * 400})
    text = await call("read_file", path="line")
    assert len(text) < 11_000
    assert "870000 more characters" in text
    text = await call("read_file", path="lines")
    assert text.count("y" * 999) == 60
    assert "start_line=61" in text
    edits = [{"old_text": "y", "new_text": "z", "replace_all": True}]
    assert "341 more lines" in await call("preview_edit", path="lines", edits=edits)
    text = await call("search_text", query="y", max_results=200)
    assert len(text) < 61_000
    assert "There may be more" in text


async def test_an_image_is_returned_with_the_type_of_its_content(call, create_files, deployment):
    encoded_png = (
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptV"
        "AAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
    )
    png, paths = base64.b64decode(encoded_png), ["a.PNG", "misnamed.jpg", "no-suffix"]
    create_files(dict.fromkeys(paths, png) | {"lfs.png": "pointer", "big.png": png + bytes(2**22)})
    async with connect_in_process(deployment, "api") as session:
        for path in paths:
            [block] = (await session.call_tool("read_file", {"path": path})).content
            assert (block.type, block.mime_type, block.data) == ("image", "image/png", encoded_png)
    assert await call("read_file", path="lfs.png") == "pointer"
    assert "shrinks a copy" in await call("read_file", path="big.png")
    assert '"big.png"' in await call("read_file", path="bigg.png")


async def test_search_and_listing_options(call, create_files):
    workflow = ".github/workflows/ci.yml"
    create_files({workflow: "run: x", ".git/x": "run", "a.py": "0\nRun\nrun\n3\n4\n5\nrun"})
    assert await call("list_files") == f"{workflow}\na.py"
    assert await call("list_files", depth=1) == ".github/\na.py"
    assert await call("list_files", depth=1, after_path=".github/") == "a.py"
    assert await call("search_text", query="run", glob="*.yml") == f"{workflow}:1:run: x"
    assert await call(
        "search_text", query="^r.n$", regex=True, ignore_case=True, context_lines=1
    ) == ("a.py-1-0\na.py:2:Run\na.py:3:run\na.py-4-3\n--\na.py-6-5\na.py:7:run")
    assert await call("search_text", query=4) == "a.py:5:4"
    assert "as `glob`" in await call("list_files", path="*.py")
    assert "as `path`" in await call("list_files", glob="workflows")
    assert "regex=true" in await call("search_text", query="r.*n")
    assert "unclosed group" in await call("search_text", query="run(", regex=True)


async def test_cr_line_endings_and_nul_bytes_are_not_silent(call, create_files):
    create_files({"cr": "one\rneedle two\rthree\r", "d/nul": "one\nneedle two\nx\0y\n"})
    assert "CR (carriage return)" in await call("search_text", query="needle", path="cr")
    assert "CR (carriage return)" in await call("read_file", path="cr")
    for path in ("d", "d/nul"):
        assert await call("search_text", query="needle", path=path) == "d/nul:2:needle two"
    assert await call("search_text", query="y") == "d/nul:3:[a match in binary data]"
    create_files({"program": b"\x7fELF\0\xff" * 1000})
    assert (await call("read_file", path="program")).startswith("[The file has NUL")


async def test_an_edit_that_changes_nothing_says_so(call, create_files, deployment):
    create_files({"f": "\ufeffa\r\nb\r\n", "utf16": "n=1".encode("utf-16")})
    edit = {"old_text": "a", "new_text": "a"}
    assert "nothing was changed" in await call("edit_file", path="f", edits=[edit])
    edit = {"old_text": "a  \nb", "new_text": "a\nb"}
    assert "Edit 1 may have changed nothing" in await call("edit_file", path="f", edits=[edit])
    edit = {"old_text": "a\nb", "new_text": "c\nd"}
    assert "Edited" in await call("edit_file", path="f", edits=json.dumps(edit))
    assert (deployment.directory / "f").read_bytes() == "\ufeffc\r\nd\r\n".encode()
    edit = {"old_text": "n=1", "new_text": "n=2"}
    assert "UTF-16" in await call("edit_file", path="utf16", edits=[edit])


async def test_progress_bars_and_colour_codes_are_removed(call):
    command = r"printf '\r%d%%' {1..50000}; printf '\n\e[1;31mFAILED\e[0m\n'"
    assert await call("run", command=command) == (
        "<stdout>\n50000%\nFAILED\n</stdout>\n"
        "Exit code 0. Text overwritten by CR or backspace (progress bars) is omitted."
    )


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("a\r\nb\r\n", "a\r\nb\r\n"),
        ("1%\r2%\r\x1b[Kdone\r\nnext", "done\nnext"),
        ("\x1b]8;;file:///a\x1b\\link\x1b]8;;\x07 \x1b(B\x1b[mx", "link x"),
        ("wait |\b/\b-\bok\n", "wait ok\n"),
        ("old\x1b[1G\x1b[0Knew", "new"),
    ],
)
def test_terminal_text_is_independent_of_page_boundaries(output, expected):
    for index in range(len(output)):
        text_filter = TerminalTextFilter()
        text = text_filter.filter_text(output[:index]) + text_filter.filter_text(output[index:])
        assert text + text_filter.render_pending_line() == expected

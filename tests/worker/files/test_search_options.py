"""The options of `search_text` and `list_files` that LibreChat does not send."""

import subprocess

import msgspec
import pytest

from tests.worker.files.driver import FileToolsDriver, expect_error
from workbridge.protocol.tools import ToolRequest
from workbridge.worker.files import text
from workbridge.worker.files.search import ripgrep, searching


def call_tool(files, operation, **fields):
    """Unlike `files.call_tool`, accept the result keys that LibreChat does not know."""
    body = {"protocolVersion": 1, "workspaceId": "w", "operation": operation, **fields}
    request = msgspec.convert(body, ToolRequest)
    return files.runner.run(files.tools.run_tool(files.workdir, request))


def find_positions(files, query, **fields):
    matches = files.search_text(query=query, **fields)["matches"]
    return [(match["path"], match["line"], match["column"]) for match in matches]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_regex_reports_the_line_and_its_utf16_column(files, encoding, newline):
    files.create_files({"f": newline.join(["b1", "", "😀é b22", "b3x", "B4"]).encode(encoding)})
    assert find_positions(files, r"b\d+$", regex=True) == [("f", 1, 1), ("f", 3, 5)]
    assert find_positions(files, "^$", regex=True) == [("f", 2, 1)]
    assert find_positions(files, "^b4", regex=True, ignoreCase=True) == [("f", 5, 1)]
    assert files.search_text(query="É B", ignoreCase=True)["matches"][0]["text"] == "😀é b22"
    assert find_positions(files, "b.", ignoreCase=True) == []


def test_a_regex_search_is_ordered_and_truncated_across_processes(files, monkeypatch):
    monkeypatch.setattr(searching, "_FILES_PER_PROCESS", 2)
    files.create_files(dict.fromkeys("edcba", "x\nx\n"))
    expected = [(path, line, 1) for path in "abcde" for line in (1, 2)]
    assert find_positions(files, "[x]", regex=True) == expected
    assert files.search_text(query="x", regex=True, maxResults=9)["truncated"]
    assert not files.search_text(query="x", regex=True, maxResults=10)["truncated"]


def test_a_regex_match_is_centered_in_a_long_line_and_does_not_backtrack(files):
    files.create_files({"f": "a" * 600_000 + "!needle" + "b" * 9000})
    [match] = files.search_text(query="(a+)+$|ne+dle", regex=True)["matches"]
    assert match["column"] == 600_002
    assert match["text"] == "a" * 999 + "!needle" + "b" * 994


@pytest.mark.parametrize("path", [None, "f"])
@pytest.mark.parametrize(
    ("query", "expected_cause"),
    [("f(", "unclosed group"), ("(?=a)", "look-around"), (r"a\nb", "not allowed")],
)
def test_an_invalid_regex_is_rejected_with_its_cause(files, path, query, expected_cause):
    files.create_files({"f": "text"})
    assert expected_cause in expect_error("BAD_REQUEST", files.search_text, path, query, regex=True)


@pytest.mark.parametrize("regex", [False, True])
def test_context_lines_stop_at_the_ends_of_the_file(files, monkeypatch, regex):
    monkeypatch.setattr(text, "CHUNK_BYTES", 5)
    files.create_files({"f": "hit\r\n2\r\n3\r\n4\r\nhit\r\n6\r\n"})
    result = call_tool(files, "search_text", query="hit", contextLines=2, regex=regex)
    assert [(match.before, match.line, match.after) for match in result.matches] == [
        ([], 1, ["2", "3"]),
        (["3", "4"], 5, ["6"]),
    ]


@pytest.mark.parametrize(
    ("path", "glob", "expected_paths"),
    [
        (None, "*.py", "a.py src/b.py src/x/c.py"),
        (None, "**/*.py", "a.py src/b.py src/x/c.py"),
        (None, "./*.py", "a.py"),
        (None, "src/*.{py,ts}", "src/b.py src/b.ts"),
        (None, "a.*, *.ts", "a.py src/b.ts"),
        (None, "src/x/", "src/x/c.py"),
        (None, "!src", "a.py"),
        (None, "[^a].py", "src/b.py src/x/c.py"),
        (None, "*", "a.py src/b.py src/b.ts src/x/c.py"),
        ("src", "x/*.py", "src/x/c.py"),
        ("src", "src/**/c.py", "src/x/c.py"),
        ("a.py", "*.ts", ""),
    ],
)
def test_a_glob_selects_files_and_keeps_the_ignore_rules(files, path, glob, expected_paths):
    paths = ["a.py", "src/b.py", "src/b.ts", "src/x/c.py", "ignored.py", "build/d.py", ".e.py"]
    files.create_files(dict.fromkeys(paths, "needle") | {".ignore": "ignored.py\nbuild/"})
    fields = {"glob": glob} | ({"path": path} if path else {})
    assert files.call_tool("list_files", **fields)["paths"] == expected_paths.split()
    assert [match[0] for match in find_positions(files, "needle", **fields)] == (
        expected_paths.split()
    )


def test_a_glob_matches_the_requested_spelling_of_a_symlinked_scope(files):
    files.create_files({"real/a.py": ""})
    (files.root / "alias").symlink_to("real")
    assert files.call_tool("list_files", path="alias", glob="alias/*")["paths"] == ["alias/a.py"]


def test_brackets_in_a_glob_also_match_themselves(files):
    files.create_files({"app/[slug]/page.tsx": ""})
    assert files.call_tool("list_files", glob="app/[slug]/*")["paths"] == ["app/[slug]/page.tsx"]


def test_depth_lists_the_directories_that_it_does_not_enter(files, monkeypatch):
    monkeypatch.setattr(ripgrep, "_SPARE_PATHS", 0)
    files.create_files(dict.fromkeys(["a.b", "a/b/c", "a/b/d", "a/e", "a0", "z/y"], ""))
    entries, fields = [], {}
    while fields is not None:
        page = call_tool(files, "list_files", depth=1, maxResults=1, **fields)
        entries += page.paths + page.directories
        fields = {"afterPath": page.next_after_path} if page.truncated else None
    assert entries == ["a.b", "a/", "a0", "z/"]
    page = call_tool(files, "list_files", path="a", depth=1)
    assert (page.paths, page.directories) == (["a/e"], ["a/b/"])


def test_hidden_includes_dot_files_but_no_repository_data_or_hidden_path(files):
    paths = [".github/ci.yml", ".git/config", "a/.git", ".worktrees/w/f", ".state/token"]
    files.create_files(dict.fromkeys(paths, "needle"))
    files.update_workdir(hidden=(files.root / ".state",))
    assert files.call_tool("list_files", hidden=True)["paths"] == paths[:1]
    assert find_positions(files, "n.", hidden=True, regex=True) == [(paths[0], 1, 1)]
    assert files.list_files() == []


@pytest.mark.parametrize("regex", [False, True])
@pytest.mark.parametrize("path", [None, "f"])
def test_binary_includes_files_with_a_nul(files, path, regex):
    files.create_files({"f": b"one\nneedle two\nx\0needle\nneedle\n"})
    assert find_positions(files, "needle", path=path, regex=regex) == []
    positions = find_positions(files, "needle", path=path, regex=regex, binary=True)
    assert positions == [("f", 2, 1), ("f", 3, 3)]


def test_a_large_binary_file_is_searched_unless_the_tree_is_too_large(files):
    files.create_files({"binary": b"\0\nneedle", "small": b"\0\nneedle", "text": "needle\n"})
    for name in "binary", "text":
        with (files.root / name).open("a") as file:
            file.write("\n" * 2**20)
    expected_positions = [("binary", 2, 1), ("small", 2, 1), ("text", 1, 1)]
    assert find_positions(files, "needle", binary=True) == expected_positions
    with (files.root / "sparse").open("wb") as file:
        file.truncate(2**40)  # It takes no space, and far longer than the time limit to read.
    positions = find_positions(files, "needle", binary=True)
    assert [position for position in positions if position[0] != "binary"] == expected_positions[1:]


def test_a_workspace_inside_a_repository_lists_what_git_lists(tmp_path):
    root = tmp_path / "repo/apps/web"
    root.mkdir(parents=True)
    subprocess.run(["git", "init", "-q", tmp_path / "repo"], check=True)
    with FileToolsDriver(root, tmp_path / "staging") as files:
        rules = "node_modules/\r\n*.log\n/top\n/apps/web/dist\napps/*/out/\n**/gen/*.js\nweb/own\n"
        files.create_files(
            {
                "../../.gitignore": rules,
                "../../.git/info/exclude": "excluded\n",
                "../.gitignore": "!keep.log\n/web/a/by-middle\n",
                ".gitignore": "!also.log\n",
            }
        )
        names = "node_modules/m x.log keep.log also.log top dist/d out/o gen/g.js own excluded"
        paths = [prefix + name for prefix in ("", "a/") for name in [*names.split(), "by-middle"]]
        files.create_files(dict.fromkeys(paths, "needle"))
        git_arguments = ["git", "ls-files", "--others", "--exclude-standard", ":!.gitignore"]
        expected_paths = subprocess.check_output(git_arguments, cwd=root, text=True).split()
        assert "top" in expected_paths
        assert files.list_files() == files.find_paths() == expected_paths
        assert files.list_files("a") == [path for path in expected_paths if path.startswith("a/")]

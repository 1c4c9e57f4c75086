"""`list_files` and `search_text`."""

import asyncio
import os

import psutil
import pytest

from tests.worker.files.driver import expect_error
from workbridge.protocol.fields import MIB
from workbridge.worker.files import time_budget
from workbridge.worker.files.search import ripgrep


def build_needle_files(*paths):
    return dict.fromkeys(paths, "needle\n")


def test_paths_ascend_by_their_bytes(files):
    paths = ["-rf", "B", "a-b.ts", "a.ts", "a/b.ts", "a0", "\uffee", "😀"]
    files.create_files(build_needle_files(*paths))
    assert files.list_files() == files.list_files(page_size=1) == files.find_paths() == paths
    assert files.call_tool("list_files", afterPath="a/absent")["paths"] == paths[4:]
    assert files.list_files("-rf") == files.find_paths("-rf") == ["-rf"]
    assert files.call_tool("list_files", path="a0", afterPath="a0")["paths"] == []


def test_invalid_paths_are_omitted(files, monkeypatch):
    monkeypatch.setattr(ripgrep, "_SPARE_PATHS", 1)  # so that a walk has only invalid paths
    invalid_paths = ["a\nb", "a\rb", "a\\b", "c:d", "d\n/e", os.fsdecode(b"a\xff")]
    valid_paths = ["dir/c:d", "x y", "z*[{"]
    files.create_files(build_needle_files(*invalid_paths, *valid_paths))
    assert files.list_files(page_size=1) == files.find_paths() == valid_paths


def test_a_scope_has_the_ignore_rules_that_it_has_from_the_root(files):
    files.create_files(
        {
            ".git/info/exclude": "excluded\n",
            ".gitignore": "\ufeff*.log\r\n/top\r\n/a?b/c/by-root\r\nbuild/\r\n# a/comment\r\n",
            ".ignore": "**/c/by-ignore\n",
            "a[b/.gitignore": "!keep.log\nc/by-middle\n/own\n!/c/also.log\n",
            "a[b/c/.gitignore": "by-scope\n",
            "nested/.git/HEAD": "",
        }
    )
    ignored_names = [
        "x.log",
        "by-root",
        "by-middle",
        "by-scope",
        "by-ignore",
        "excluded",
        "build/x",
        ".hidden",
    ]
    included_paths = [f"a[b/c/{name}" for name in ("also.log", "keep.log", "own", "top")]
    files.create_files(
        build_needle_files(
            *included_paths, *(f"a[b/c/{name}" for name in ignored_names), "nested/d/x.log", "top"
        )
    )
    assert files.list_files() == files.find_paths() == [*included_paths, "nested/d/x.log"]
    for scope in ("a[b", "a[b/c"):
        assert files.list_files(scope) == files.find_paths(scope) == included_paths
    assert files.list_files("nested") == files.list_files("nested/d") == ["nested/d/x.log"]
    for scope, path in [("a[b/c/build", "a[b/c/build/x"), ("top", "top")]:
        assert files.list_files(scope) == files.find_paths(scope) == [path]


def test_gitignore_applies_only_inside_a_repository(files):
    files.create_files({".gitignore": "*.log", **build_needle_files("a/x.log")})
    assert files.list_files() == files.list_files("a") == ["a/x.log"]
    (files.root.parent / ".git").mkdir()
    assert files.list_files() == files.list_files("a") == []


def test_nothing_outside_the_workspace_configures_a_walk(files, tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    (tmp_path / "git").mkdir()
    for name in (".gitignore", ".ignore", "git/ignore"):
        (tmp_path / name).write_text("*\n")
    (tmp_path / "ripgreprc").write_text("--hidden\n")
    monkeypatch.setenv("RIPGREP_CONFIG_PATH", str(tmp_path / "ripgreprc"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    files.create_files(build_needle_files("a/x", "a/.y"))
    assert files.list_files() == files.list_files("a") == files.find_paths() == ["a/x"]


def test_a_match_is_literal_and_measured_in_utf16_units(files):
    files.create_files({"a": "A.*\n😀é a.* a.*\r\nab\n--a.*", "b": "x\na.*".encode("utf-16")})
    assert files.search_text(query="a.*")["matches"] == [
        {"path": "a", "line": 2, "column": 5, "text": "😀é a.* a.*"},
        {"path": "a", "line": 4, "column": 3, "text": "--a.*"},
        {"path": "b", "line": 2, "column": 1, "text": "a.*"},
    ]
    assert files.find_paths(query="--a") == ["a"]
    assert [files.search_text(query="a.*", maxResults=n)["truncated"] for n in (2, 3)] == [
        True,
        False,
    ]


def test_a_long_line_is_truncated_around_the_match(files):
    files.create_files({"f": "😀" * 3000 + "needle" + "😀" * 3000})
    [match] = files.search_text()["matches"]
    assert (match["column"], match["text"]) == (6001, "😀" * 498 + "needle" + "😀" * 499)


def test_text_that_a_read_shows_can_be_searched_for(files):
    files.create_files({"f": b"caf\xe9 noir"})
    assert (
        files.find_paths(query=files.read_file("f")["content"])
        == files.find_paths(query="\ufffd")
        == ["f"]
    )


def test_binary_files_are_skipped_and_large_ones_are_not(files):
    files.create_files({"binary": b"needle\n\0", "large": "hay\n" * MIB + "needle"})
    assert [(m["path"], m["line"]) for m in files.search_text()["matches"]] == [("large", MIB + 1)]
    assert files.find_paths("binary") == []


@pytest.mark.parametrize("operation", ["list_files", "search_text"])
def test_a_page_is_shortened_to_fit_a_result(files, operation):
    directory = "/".join(["\1" * 250] * 14)
    files.create_files({f"{directory}/{number}": "needle" for number in range(200)})
    fields = {"query": "needle"} if operation == "search_text" else {}
    assert files.call_tool(operation, maxResults=200, **fields)["truncated"]


def test_a_line_too_long_for_ripgrep_loses_no_match(files, monkeypatch, caplog):
    monkeypatch.setattr(ripgrep, "_MAX_MEMORY_BYTES", 48 * MIB)
    files.create_files({"line": b"x" * (50 * MIB) + b"needle", **build_needle_files("other")})
    with caplog.at_level("INFO"):
        assert files.find_paths() == ["line", "other"]
    assert "memory allocation" in caplog.text
    (files.root / "line").unlink()


def test_a_blocked_ripgrep_is_killed_on_cancellation_or_timeout(files, monkeypatch):
    os.mkfifo(files.root / ".ignore")  # ripgrep waits for its writer

    async def cancel_search():
        initial_children = set(psutil.Process().children())
        search_task = asyncio.create_task(files.send_request("search_text", query="needle"))
        while not (ripgrep_processes := set(psutil.Process().children()) - initial_children):
            await asyncio.sleep(0.001)
        search_task.cancel()
        while any(process.is_running() for process in ripgrep_processes):
            await asyncio.sleep(0.001)

    monkeypatch.setattr(time_budget, "TIME_LIMIT_SECONDS", 3600)
    files.runner.run(asyncio.wait_for(cancel_search(), 60))
    monkeypatch.setattr(time_budget, "TIME_LIMIT_SECONDS", 0.05)
    expect_error("SEARCH_TIMEOUT", files.search_text)
    expect_error("LIST_TIMEOUT", files.list_files)

"""Compares the file tools with rg, find and sed on the tree of installed packages."""

import os
import random
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.worker.files.driver import FileToolsDriver
from workbridge.worker.files.search import ripgrep

TREE = Path(sysconfig.get_path("purelib")).resolve()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with FileToolsDriver(TREE, tmp_path_factory.mktemp("staging")) as driver:
        yield driver


def run_command(*command):
    return subprocess.run(command, cwd=TREE, check=True, stdout=subprocess.PIPE).stdout


def exclude_bytecode(paths):
    """Other tests write bytecode concurrently."""
    return [path for path in paths if "__pycache__" not in path]


def run_find(scope="."):
    names = run_command("find", scope, "-name", ".?*", "-prune", "-o", "-type", "f", "-print0")
    return exclude_bytecode(
        os.fsdecode(name).removeprefix("./") for name in sorted(names.split(b"\0"))[1:]
    )


def test_a_listing_agrees_with_find(files):
    assert len(all_paths := run_find()) > 2000
    assert exclude_bytecode(files.list_files()) == all_paths
    assert exclude_bytecode(files.list_files("aiohttp", page_size=17)) == run_find("aiohttp")


@pytest.mark.parametrize("query", ["def __aexit__(", "import", "—", "(?P<", "--help"])
def test_a_search_agrees_with_rg(files, query):
    options = ["--no-config", "--no-ignore", "--null", "--column", "--no-heading"]
    expected = []
    for row in run_command(ripgrep.find_executable(), *options, "-Fe", query, ".").split(b"\n"):
        if b"\0" in row:
            path, remainder = row.removeprefix(b"./").split(b"\0", 1)
            line, column, text = remainder.split(b":", 2)
            expected.append((path, int(line), int(column), text))
    result = files.search_text(query=query, maxResults=200)
    assert result["truncated"] == (len(expected) > 200)
    for match, (path, line, column, raw_line) in zip(
        result["matches"], sorted(expected)[:200], strict=True
    ):
        units = len(raw_line[: column - 1].decode(errors="replace").encode("utf-16-le")) // 2
        assert (match["path"], match["line"], match["column"]) == (path.decode(), line, units + 1)
        text = raw_line.decode(errors="replace").removesuffix("\r")
        assert match["text"] == text if len(text) < 1000 else query in match["text"] in text


def test_reads_and_edits_agree_with_sed(files):
    rng = random.Random(0)
    sources = [
        path
        for path in run_find()
        if path.endswith(".py") and 2000 < (TREE / path).stat().st_size < 500_000
    ]
    edited_count = 0
    for path in rng.sample(sources, 100):
        first = rng.randint(1, 200)
        window = (
            run_command("sed", "-n", f"{first},{first + 49}p", path).decode().removesuffix("\n")
        )
        assert files.read_file(path, startLine=first, maxLines=50)["content"] == window
        if b"self." in files.read_bytes(path):
            preview = files.preview_edit(path, "self.", "this.", replaceAll=True)
            assert preview["content"].encode() == run_command("sed", r"s/self\./this./g", path)
            edited_count += 1
    assert edited_count > 20

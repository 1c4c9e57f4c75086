"""The paths and functions that the code map and the glossary name exist in the source."""

import ast
import re

import pytest

from tests.reference import ROOT

PACKAGE_DIRECTORY = ROOT / "src/workbridge"
SOURCE_PATH = re.compile(r"`(?!src/)(\w[\w/]*(?:/|\.py))`")
# A table row whose first cell is one file, and whose second cell lists functions in that file.
FUNCTION_ROW = re.compile(r"^\| `([\w/]+\.py)` \| (`[^|]+) \|", re.MULTILINE)


def read_page(name):
    return (ROOT / "docs/internals" / name).read_text()


def iterate_function_names(node, prefix=""):
    """Yield `function` or `Class.method` for each function that `node` defines."""
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from iterate_function_names(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + child.name


@pytest.mark.parametrize("page", ["architecture.md", "code-map.md", "glossary.md"])
def test_every_named_path_exists(page):
    paths = SOURCE_PATH.findall(read_page(page))
    assert paths
    assert [path for path in paths if not (PACKAGE_DIRECTORY / path).exists()] == []


def test_every_function_in_the_code_map_is_defined_in_its_file():
    rows = FUNCTION_ROW.findall(read_page("code-map.md"))
    assert rows
    missing_functions = []
    for path, cell in rows:
        defined_names = set(
            iterate_function_names(ast.parse((PACKAGE_DIRECTORY / path).read_text()))
        )
        missing_functions += [
            f"{path}: {name}" for name in re.findall("`(.+?)`", cell) if name not in defined_names
        ]
    assert missing_functions == [], "update docs/internals/code-map.md"

"""Seeded property tests that compare a tool with a simple reference implementation."""

import shutil
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from workbridge.protocol.errors import Failure
from workbridge.worker.files import page_cache, text
from workbridge.worker.files.search import excerpts, globs, ripgrep, searching


def limit_examples(count):
    return settings(max_examples=count, suppress_health_check=list(HealthCheck))


def build_text_strategy(*fragments, min_size=0, max_size=30):
    return st.lists(st.sampled_from(fragments), min_size=min_size, max_size=max_size).map("".join)


def patch_chunk_size(size):
    """Stream small files as large ones are, so that chunk boundaries occur at every offset."""
    return patch.object(text, "CHUNK_BYTES", size)


CONTENT = build_text_strategy("a", "b", "ab", "é", "😀", "ਊ", " ", "\n", "\r\n", "\r", max_size=60)
ENCODING = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@limit_examples(150)
@given(CONTENT, ENCODING, st.integers(1, 5), st.integers(3, 20), st.booleans())
def test_read_pages_concatenate_to_the_file_content(
    files, content, encoding, page_size, chunk, streamed
):
    files.create_files({"f": content.encode(encoding)})
    with patch_chunk_size(chunk), patch.object(page_cache, "_MAX_BYTES", 0 if streamed else 1000):
        assert files.read_all_pages("f", page_size) == content.removesuffix("\n")


NAME = build_text_strategy("a", "B", "-", "a.", " ", "é", "\uffee", "😀", min_size=1, max_size=2)
PATH = st.lists(NAME, min_size=1, max_size=3).map("/".join)


@limit_examples(30)
@given(st.sets(PATH, max_size=15), st.integers(1, 6), st.data())
def test_listing_pages_concatenate_to_all_paths(files, names, page_size, data):
    paths = [path for path in names if not any(other.startswith(f"{path}/") for other in names)]
    shutil.rmtree(files.root)
    files.root.mkdir()
    files.create_files(dict.fromkeys(paths, ""))
    scope = data.draw(st.sampled_from([None, *files.list_entries()]))
    expected_paths = [path for path in paths if not scope or f"{path}/".startswith(f"{scope}/")]
    with patch.object(ripgrep, "_SPARE_PATHS", 0):
        assert files.list_files(scope, page_size) == sorted(expected_paths, key=str.encode)


@limit_examples(500)
@given(
    build_text_strategy(*"ab/*?[]!{},é", "**", "/**/", min_size=1, max_size=6),
    st.lists(build_text_strategy(*"ab[]é", min_size=1, max_size=3), min_size=1, max_size=2),
)
def test_the_glob_prefilter_keeps_every_matching_path(pattern, names):
    glob = globs.PathGlob(pattern, "")
    for path in "/".join(names), "a", "b", "ab", "a/b", "[a]", "]":
        assert not glob.is_match(path) or list(glob.prefilter_paths([path.encode()]))


@limit_examples(200)
@given(
    CONTENT,
    ENCODING,
    build_text_strategy("a", "b", "😀", min_size=1, max_size=2),
    st.integers(3, 20),
)
def test_a_search_finds_the_first_match_of_each_line(files, content, encoding, query, chunk):
    files.create_files({"f": content.encode(encoding)})
    with (
        patch.object(searching, "MAX_EXCERPT_UNITS", 6),
        patch.object(excerpts, "MAX_EXCERPT_UNITS", 6),
    ):
        unchunked_matches = files.search_text("f", query)["matches"]
        with patch_chunk_size(chunk):
            assert files.search_text("f", query)["matches"] == unchunked_matches
    lines = content.split("\n")
    assert [(match["line"], match["column"]) for match in unchunked_matches] == [
        (number, len(line[: line.index(query)].encode("utf-16-le")) // 2 + 1)
        for number, line in enumerate(lines, 1)
        if query in line
    ]
    assert all(query in match["text"] in lines[match["line"] - 1] for match in unchunked_matches)


CODE = build_text_strategy("a", "b", "é", " ", "\t", "\n", "\r\n", "\n  ")
SNIPPET = build_text_strategy("a", "b", " ", "\n", min_size=1, max_size=5)
BOM = st.sampled_from(["", "\ufeff"])


@limit_examples(200)
@given(
    BOM,
    build_text_strategy("a", "b", "\n"),
    build_text_strategy("a", "b", "\n", min_size=1, max_size=4),
    build_text_strategy("a", "b", "é", " ", "\t", "\n"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_an_exact_edit_with_the_files_line_ending_is_plain_replacement(
    files, bom, content, old, new, line_ending
):
    content, old, new = (part.replace("\n", line_ending) for part in (content, old, new))
    files.create_files({"f": bom + content})
    match_count = sum(content.startswith(old, start) for start in range(len(content)))
    if match_count != 1:
        with pytest.raises(
            Failure, match=f"matched {match_count} locations" if match_count else "not found"
        ):
            files.edit_file("f", old, new)
    if match_count:
        files.edit_file("f", old, new, replaceAll=match_count > 1)
    assert files.read_bytes("f").decode() == bom + content.replace(old, new)


@limit_examples(200)
@given(BOM, CODE, CODE, st.sampled_from(["\n", "\r\n"]), st.data())
def test_a_tolerant_edit_changes_no_byte_outside_its_match(files, bom, above, below, ending, data):
    def draw_block():
        indent = data.draw(build_text_strategy(" ", "\t", max_size=2))
        gaps = [data.draw(build_text_strategy(" ", min_size=1, max_size=2)) for _ in range(2)]
        return f"{indent}ONE{gaps[0]}TWO{gaps[1]}\n{indent}THREE"

    above, below = f"{bom}{above}{ending}", ending + below
    files.create_files({"f": above + draw_block().replace("\n", ending) + below})
    old = draw_block()
    files.edit_file("f", old, old.replace("TWO", "2"), matching="tolerant")
    edited = files.read_bytes("f").decode()
    assert edited.startswith(above) and edited.endswith(below)
    middle = edited[len(above) : -len(below)]
    assert middle.split() == ["ONE", "2", "THREE"]
    assert middle.count(ending) == middle.count("\n") == 1


EDIT = st.fixed_dictionaries(
    {"oldText": SNIPPET, "newText": CODE}, optional={"replaceAll": st.sampled_from([True, False])}
)


@limit_examples(300)
@given(BOM, CODE, st.lists(EDIT, min_size=1, max_size=2), st.sampled_from(["tolerant", "exact"]))
def test_a_preview_equals_the_edit_that_follows_it(files, bom, content, edits, matching):
    files.create_files({"f": (source := (bom + content).encode())})
    request = {"path": "f", "edits": edits, "matching": matching}
    try:
        preview = files.call_tool("preview_edit", **request)
    except Failure as preview_error:
        with pytest.raises(Failure) as edit_error:
            files.call_tool("edit_file", **request)
        assert (edit_error.value.args, files.read_bytes("f")) == (preview_error.args, source)
        return
    assert files.read_bytes("f") == source
    result = files.call_tool("edit_file", expectedBaseSha256=preview["baseSha256"], **request)
    assert files.read_bytes("f").decode() == bom + preview["content"]
    assert result | {"operation": "preview_edit"} == {key: preview[key] for key in result}

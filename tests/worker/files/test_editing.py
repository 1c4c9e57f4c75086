import json

import pytest

from tests.worker.files.driver import compute_sha256, expect_error
from workbridge.protocol.fields import MIB

TRIMMED, INDENTED, NORMALIZED = "line-trimmed", "indentation-flexible", "whitespace-normalized"
SINGLE_EDIT_PREFIX = "Workspace edit did not apply and nothing was written: "


@pytest.mark.parametrize(
    ("source", "old", "new", "expected", "strategy"),
    [
        ("\ufeffa\r\nb\r\nc", "b", "x\ny", "\ufeffa\r\nx\r\ny\r\nc", "exact"),
        ("a \nb\na\nb\n", "a\nb", "x", "a \nb\nx\n", "exact"),
        ("a \nb\t\nc\n", "a\nb", "x", "x\nc\n", TRIMMED),
        ("a \nb\nc\n", "a\nb\n", "", "c\n", TRIMMED),
        ("z\na\r\nb\r\nc", "a\nb", "x\ny", "z\nx\r\ny\r\nc", TRIMMED),
        ("a\nb\n", "a\r\nb\r\n", "x\r\ny\r\n", "x\ny\n", TRIMMED),
        ("a \r\nb\r\n", "a\r\nb\r", "x\r\ny\r", "x\r\ny\r\n", TRIMMED),
        ("a\r\nb", "b\n", "x\ny\n", "a\r\nx\r\ny", TRIMMED),
        ("\tif a:\n\n\t  b\n", "if a:\n\n  b", "if c:\n\n  d", "\tif c:\n\n\t  d\n", INDENTED),
        ("    a\r\n  b\r\n", "\t  a\n\tb\n", "\tx\n\t  y\n", "  x\r\n    y\r\n", INDENTED),
        ("x = f(a,\r\n  b) # c\r\n", "f(a, b)", "g(\n)", "x = g(\r\n) # c\r\n", NORMALIZED),
        ("z\n\n\ta  b\nc", "\n a b\n", "\n x\n", "z\n\n\tx\nc", NORMALIZED),
    ],
)
def test_the_first_matching_strategy_is_applied(files, source, old, new, expected, strategy):
    files.create_files({"f": source})
    result = files.edit_file("f", old, new, matching="tolerant")
    assert files.read_bytes("f").decode() == expected
    assert result["matches"] == [{"strategy": strategy, "occurrences": 1}]


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        ("a\n\nb\n", "  \n", "x"),
        ("xa  b", "a b", "x"),
        ("z a z", "a\t", "x\t"),
        ("z a  b c", "a b\n", "x\n"),
        ("z a  b\n", "a b\n", "x"),
    ],
)
def test_tolerant_matching_rejects_more_than_whitespace_differences(files, source, old, new):
    files.create_files({"f": source})
    assert "not found" in expect_error(
        "EDIT_CONFLICT", files.edit_file, "f", old, new, matching="tolerant"
    )


def test_replace_all_replaces_disjoint_matches_with_their_own_whitespace(files):
    files.create_files({"f": "aaaaa", "g": " a\n b\n\ta\r\n\tb\r\n"})
    assert files.edit_file("f", "aa", "b", replaceAll=True)["matches"][0]["occurrences"] == 2
    files.edit_file("g", "a\nb", "c\nd", replaceAll=True, matching="tolerant")
    assert (files.read_bytes("f"), files.read_bytes("g")) == (b"bba", b" c\n d\n\tc\r\n\td\r\n")


def test_edits_of_a_batch_apply_in_sequence(files):
    files.create_files({"f": "a"})
    edits = [{"oldText": "a", "newText": "b"}, {"oldText": "b", "newText": "é"}]
    assert files.call_tool("edit_file", path="f", edits=edits)["bytesWritten"] == 2
    files.call_tool("edit_file", path="f", oldText="é", newText="c")
    assert files.read_bytes("f") == b"c"


def test_an_edit_of_a_file_that_changed_since_its_preview_is_rejected(files):
    files.create_files({"f": "\ufeffold"})
    digest = files.preview_edit("f")["baseSha256"]
    assert digest == compute_sha256("\ufeffold".encode())
    files.create_files({"f": "old"})
    text = expect_error("EDIT_CONFLICT", files.edit_file, "f", expectedBaseSha256=digest)
    assert text.startswith("Workspace file changed")


@pytest.mark.parametrize(
    ("content", "new", "code"),
    [
        (b"old caf\xe9", "new", "INVALID_REQUEST"),
        ("old".encode("utf-16"), "new", "INVALID_REQUEST"),
        (b"old".ljust(MIB + 1), "", "WRITE_LIMIT_EXCEEDED"),
        (b"old".ljust(MIB), "newé", "WRITE_LIMIT_EXCEEDED"),
        (b"old" * 300_000, "x" * 500_000, "WRITE_LIMIT_EXCEEDED"),
    ],
    ids=["latin-1", "utf-16", "large source", "large result", "enormous result"],
)
def test_a_rejected_edit_leaves_the_file_unchanged(files, content, new, code):
    files.create_files({"f": content})
    expect_error(code, files.edit_file, "f", "old", new, replaceAll=True)
    assert (files.list_entries(), files.read_bytes("f")) == (["f"], content)


def test_a_preview_that_would_overflow_a_result_is_rejected(files):
    files.create_files({"f": "old" + "\1" * 800_000})
    expect_error("READ_LIMIT_EXCEEDED", files.preview_edit, "f")


@pytest.mark.parametrize(
    ("content", "old", "locations"),
    [
        ("aaa", "aa", "2 locations at line 1"),
        ("b\na\na\n", "a", "2 locations at lines 2, 3"),
        ("a\n" * 13, "a\na", "12 locations at lines 1, 2, 3, 4, 5 and 7 more"),
        ("a \nb\na\t\nb\n", "a\nb", "2 locations (line-trimmed) at lines 1, 3"),
    ],
)
def test_an_ambiguous_edit_reports_the_matching_lines(files, content, old, locations):
    files.create_files({"f": content})
    assert expect_error("EDIT_CONFLICT", files.edit_file, "f", old, matching="tolerant") == (
        f"{SINGLE_EDIT_PREFIX}old_text matched {locations}; include more surrounding lines "
        "so it matches exactly one."
    )


SOURCE = "import os\n\ndef area(width, height):\n    check(width)\n    return width * height\n"


def format_excerpt(lines, *excerpt_lines):
    quoted = json.dumps("\n".join(excerpt_lines))
    return f"the current text at {lines} (~ whitespace differs, ! text differs) is {quoted}."


@pytest.mark.parametrize(
    ("content", "old", "hint"),
    [
        (SOURCE, "zzz", "old_text was not found."),
        (SOURCE, "def area(width, height):\n    # ... rest", "it contains an elision placeholder"),
        (SOURCE, "1 | import os\n2 | \n", "it appears to include line-number prefixes"),
        (SOURCE, "\tcheck(width)", "line 4 with different whitespace (indentation-flexible)"),
        (SOURCE, "\tcheck(width)", format_excerpt("line 4", "4|~    check(width)")),
        ("a\rb\r", "a\nb\n", "the same text exists at line 1 with different whitespace"),
        ("a\r\nb\r\n", "a\nb", "the file uses CRLF line endings."),
        (SOURCE, "import os\nimport re", "its first line appears at line 1, but the lines after"),
        (SOURCE, "return width*heigth", 'the closest line is line 5: "return width * height"'),
        (
            SOURCE,
            "\ndef area(width, height):\n    return width * height\n\n",
            format_excerpt(
                "lines 3-5",
                *("3| def area(width, height):", "4|!    check(width)"),
                "5|     return width * height",
            ),
        ),
    ],
)
def test_an_unmatched_edit_reports_a_hint(files, content, old, hint):
    files.create_files({"f": content})
    assert hint in expect_error("EDIT_CONFLICT", files.edit_file, "f", old)


def test_a_batch_reports_every_failure_and_writes_nothing(files):
    files.create_files({"f": "a\nb\n"})
    edits = [{"oldText": old, "newText": "b"} for old in ("zzz", "a", "b")]
    assert expect_error("EDIT_CONFLICT", files.call_tool, "edit_file", path="f", edits=edits) == (
        "2 of 3 workspace edits did not apply, so nothing was written. Every other edit matched.\n"
        "Edit 1: old_text was not found.\n"
        "Edit 3: old_text matched 2 locations at lines 1, 2; "
        "include more surrounding lines so it matches exactly one.\n"
        "Line numbers account for the earlier edits in this batch."
    )
    assert files.read_bytes("f") == b"a\nb\n"


@pytest.mark.parametrize("count", [1, 2, 100])
@pytest.mark.parametrize("filler", ['"', "😀", "\1\u2028\r"])
def test_a_truncated_conflict_message_still_follows_the_grammar(files, count, filler):
    files.create_files({"f": "top\n" + f"{filler * 300}x\n" * 9})
    edits = [{"oldText": "top\n" + "other\n" * 9, "newText": ""}] * count
    text = expect_error("EDIT_CONFLICT", files.call_tool, "edit_file", path="f", edits=edits)
    assert ("more failing edits not shown" in text) == (count == 100)
    assert "the current text" in text or count == 100


@pytest.mark.parametrize(
    ("line", "old", "reason"),
    [
        ("aaaa", "a" * 500_000, "matched 548577 locations at"),
        ("ab \n", "ab\n" * 100_000, "matched 162145 locations (line-trimmed)"),
        (" ab\n", "ab\n" * 100_000, "too many repetitive line-window candidates"),
        ("ab  ", "ab " * 100_000 + "ab", "matched 162144 locations (whitespace-normalized)"),
        (" ab\n", "ab\n" * 100_000 + "c", "was not found"),
    ],
    ids=["exact", TRIMMED, INDENTED, NORMALIZED, "none"],
)
def test_a_repetitive_file_is_matched_to_the_end(files, line, old, reason):
    files.create_files({"f": line * (MIB // 4)})
    assert reason in expect_error("EDIT_CONFLICT", files.edit_file, "f", old, matching="tolerant")

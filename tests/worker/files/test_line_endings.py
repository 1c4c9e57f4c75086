"""An edit gives `newText` the file's line endings."""

import random

import pytest

from workbridge.protocol.errors import Failure


@pytest.mark.parametrize("matching", ["exact", "tolerant"])
@pytest.mark.parametrize(
    ("source", "old", "new", "expected"),
    [
        ("a=1\r\nb=2\r\n", "a=1", "a=1\nc=3", "a=1\r\nc=3\r\nb=2\r\n"),
        ("a=1\r\nb=2", "b=2", "b=2\nc=3\r\nd=4\n", "a=1\r\nb=2\r\nc=3\r\nd=4\r\n"),
        ("a=1\r\nb=2\r\n", "=", "\n", "a\r\n1\r\nb\r\n2\r\n"),
        ("a=1\nb=2\n", "a=1", "a=1\r\nc=3", "a=1\nc=3\nb=2\n"),
        ("a=1\rb=2\r", "a=1", "a=1\nc=3", "a=1\rc=3\rb=2\r"),
        ("a=1", "a=1", "a=1\r\nc=3", "a=1\r\nc=3"),
        # A boundary of the match or of `new` is between CR and LF.
        ("a=1\r\nb=2\r\n", "\nb=2", "", "a=1\r\n"),
        ("a=1\r\nb=2\r\n", "\nb=2", "\nc=3\nb=2", "a=1\r\nc=3\r\nb=2\r\n"),
        ("a=1\r\nb=2\r\n", "b=2\r", "b=3", "a=1\r\nb=3\r\n"),
        ("a=1\r\nb=2\r\n", "b=2", "b=3\r", "a=1\r\nb=3\r\n"),
        ("a\r\nx\r\nx\r\n", "\nx\r", "\ny\r", "a\r\ny\r\ny\r\n"),
        # The file has both line endings.
        ("a=1\r\nb=2\n", "=", "\n", "a\r\n1\r\nb\n2\n"),
        ("a\r\nb\nc\r\n", "a\r\nb\nc", "a\nnew\nb\nc", "a\r\nnew\r\nb\nc\r\n"),
        # The edit changes nothing but line endings.
        ("a\r\nb\r\n", "\r\n", "\n", "a\nb\n"),
        ("a\r\nb\r\n", "\r", "", "a\nb\n"),
        ("a\r\nb\n", "\n", "\r\n", "a\r\nb\r\n"),
    ],
)
def test_new_text_gets_the_line_endings_of_the_file(files, source, old, new, expected, matching):
    files.create_files({"f": source})
    options = {"matching": matching, "replaceAll": source.count(old) > 1}
    assert files.preview_edit("f", old, new, **options)["content"] == expected
    files.edit_file("f", old, new, **options)
    assert files.read_bytes("f").decode() == expected


def test_a_tolerant_match_keeps_the_ending_of_each_line(files):
    files.create_files({"f": "a\r\nb\nc\r\n"})
    files.edit_file("f", "a\nb\nc\n", "a\nB\nc\n", matching="tolerant")
    assert files.read_bytes("f") == b"a\r\nB\nc\r\n"


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_no_edit_of_text_adds_a_second_line_ending(files, line_ending):
    rng, applied_count = random.Random(0), 0
    for _ in range(500):
        source = "".join(rng.choices(["a", "b", " ", line_ending], k=12)) + line_ending
        start = rng.randrange(len(source))
        old = source[start : start + rng.randint(1, 6)]
        old = rng.choice([old, old.replace("\r\n", "\n")])
        new = "".join(rng.sample(["c", " ", "\n", "\r\n", "c\n"], k=4))
        files.create_files({"f": source})
        try:
            content = files.preview_edit("f", old, new, matching="tolerant", replaceAll=True)[
                "content"
            ]
        except Failure as failure:
            assert failure.code == "EDIT_CONFLICT"
            continue
        assert not {"\r", "\n"} & set(content.replace(line_ending, "")), (source, old, new)
        applied_count += 1
    assert applied_count > 300

"""A tolerant edit gives `newText` the file's indentation, or is a conflict."""

import random

import pytest

from tests.worker.files.driver import expect_error
from workbridge.protocol.errors import Failure

SPACES = "def f():\n    if a:\n        b()\n"
TABS = SPACES.replace("    ", "\t")


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("source", "old", "new", "expected"),
    [
        (SPACES, "  if a:\n    b()", "  if a:\n    b()\n    c()", SPACES + "        c()\n"),
        (SPACES, "  if a:\n    b()\n", "  if a:\n    b()\n  c()\n", SPACES + "    c()\n"),
        (SPACES, "  if a:\n    b()", "  if a:\n    b()\nc()", SPACES + "c()\n"),
        (SPACES, "if a:\n  b()", "if a:\n  b()\nc()", SPACES + "    c()\n"),
        (SPACES, "\tif a:\n\t\tb()", "\tif a:\n\t\tb()\n\t\tc()", SPACES + "        c()\n"),
        (SPACES, "if  a:\n        b()", "if  a:\n        b()\n    c()", SPACES + "    c()\n"),
        (TABS, "    if a:\n        b()", "    if a:\n        b()\n        c()", TABS + "\t\tc()\n"),
        (TABS, "    b()", "    b()\n    if c:\n        d()", TABS + "\t\tif c:\n\t\t\td()\n"),
        (TABS, "  if a:\n    b()", "    if a:\n      b()", "def f():\n\t\tif a:\n\t\t\tb()\n"),
        ("all:\n\tcc a\n", "all:\n    cc a", "all:\n    cc a\n    ld a", "all:\n\tcc a\n\tld a\n"),
        ("if a:\n    x  = 1\n", "x = 1", "x = 1\ny = 2", "if a:\n    x  = 1\n    y = 2\n"),
        # Whitespace that `new` only repeats from `old` stays as the file has it.
        ('s = "a  b"; n = 1\n', 's = "a b"; n = 1', 's = "a b"; n = 2', 's = "a  b"; n = 2\n'),
        ("id\tname\n1\tAda\n", "1 Ada", "1 Grace", "id\tname\n1\tGrace\n"),
        ("# note\nx = 1\n", "# note x = 1", "# note x = 2", "# note\nx = 2\n"),
        ("if a:\n  b()\n  d()\n", "if a: b()", "if a: c()", "if a:\n  c()\n  d()\n"),
        ("hard  \nbreak\n", "hard\nbreak", "hard\nstop", "hard  \nstop\n"),
    ],
)
def test_new_text_gets_the_whitespace_of_the_file(files, source, old, new, expected, line_ending):
    files.create_files({"f": source.replace("\n", line_ending)})
    files.edit_file("f", old, new, matching="tolerant")
    assert files.read_bytes("f").decode() == expected.replace("\n", line_ending)


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        ("if a:\n    b()\nc()\n", "if a:\n    b()\n    c()", "if a:\n    b()\n    d()"),
        ("if a:\n    b()\n    c()\n", "if a:\n    b()\nc()", "if a:\n    b()\nd()"),
        (SPACES, "  if a:\n    b()", "  if a:\n    b()\n   c()"),
        (SPACES, "    b()", "    b()\n    c()"),
        (SPACES.replace("\n", "\r"), "    b()", "    b()\n    c()"),
        (SPACES.replace("\n", "\r"), "    b()\r", "    b()\r    c()\r"),
        (SPACES, "\tb()", "\tb()\nc()"),
        ("    a\r\n  b\r\n", "\t  a\n\tb\n", "\tx\ny\n"),
        (SPACES + "g()\n", "    b()\ng()", "    b()\n    c()\ng()"),
        (SPACES, "if a: b()", "while z(): pass # c"),
        ("if a: b()\n", "if a:\n  b()", "if a:\n  b()\n  c()"),
        ("def f():\r\n    b()\r\n", "b()\n", "b()\n    c()\n"),
    ],
)
def test_ambiguous_indentation_is_a_conflict(files, source, old, new):
    files.create_files({"f": source})
    message = expect_error("EDIT_CONFLICT", files.edit_file, "f", old, new, matching="tolerant")
    assert "with different whitespace" in message
    assert files.read_bytes("f").decode() == source


def test_replace_all_translates_indentation_for_each_match(files):
    files.create_files({"f": "if a:\n\tb()\ndef f():\n\tif a:\n\t\tb()\n"})
    files.edit_file(
        "f", "if a:\n  b()", "if a:\n  b()\n  c()", matching="tolerant", replaceAll=True
    )
    assert files.read_bytes("f") == b"if a:\n\tb()\n\tc()\ndef f():\n\tif a:\n\t\tb()\n\t\tc()\n"


def generate_lines(rng, prefix, count, first_level):
    """Return (level, text) pairs in which the level rises by at most one per line."""
    levels = [first_level]
    while len(levels) < count:
        levels.append(rng.choice([levels[-1] + 1, levels[-1], rng.randint(0, levels[-1])]))
    return [(level, f"{prefix}{index}x = {index};") for index, level in enumerate(levels)]


def render_lines(lines, unit, removed_levels=0):
    return "\n".join(unit * (level - removed_levels) + text for level, text in lines)


def test_a_tolerant_edit_keeps_every_nesting_level_or_conflicts(files):
    rng, units, applied_count = random.Random(0), ["  ", "   ", "    ", "\t"], 0
    for _ in range(1500):
        file_unit, sent_unit = rng.choice(units), rng.choice(units)
        lines = [(0, "top:"), *generate_lines(rng, "old", 8, 1)]
        start = rng.randrange(1, len(lines))
        end = rng.randint(start + 1, min(start + 4, len(lines)))
        old_lines = lines[start:end]
        kept_lines = old_lines[: rng.randint(1, len(old_lines))]
        first_level = rng.randint(0, kept_lines[-1][0] + 1)
        new_lines = kept_lines + generate_lines(rng, "new", rng.randint(1, 3), first_level)
        removed_levels = rng.randint(0, min(level for level, _ in old_lines + new_lines))
        old, new = (render_lines(x, sent_unit, removed_levels) for x in (old_lines, new_lines))
        source = render_lines(lines, file_unit) + "\n"
        if old in source and (not old[0].isspace() or "\n" in old or f"\n{old}" in source):
            continue  # an exact match, which stores `new` as sent
        files.create_files({"f": source})
        try:
            content = files.preview_edit("f", old, new, matching="tolerant")["content"]
        except Failure as failure:
            assert failure.code == "EDIT_CONFLICT"
            continue
        expected = render_lines(lines[:start] + new_lines + lines[end:], file_unit) + "\n"
        assert content == expected, (source, old, new)
        applied_count += 1
    assert applied_count > 600

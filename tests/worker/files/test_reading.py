import asyncio
import codecs
import os
import random
import shutil
import tracemalloc

import pytest

from tests.worker.files.driver import compute_sha256, expect_error
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.fields import MIB
from workbridge.protocol.link.offer import Instructions
from workbridge.worker.files import time_budget
from workbridge.worker.files.instructions import describe_instructions


@pytest.mark.parametrize(
    ("content", "fields", "expected"),
    [
        ("a\nb\n", {}, ("a\nb", 2, False)),
        ("a\nb", {}, ("a\nb", 2, False)),
        ("a\nb\n", {"maxLines": 1}, ("a", 1, True)),
        ("a\nb\n", {"maxLines": 2}, ("a\nb", 2, False)),
        ("a\n\n", {"maxLines": 1}, ("a", 1, True)),
        ("a\n\n", {"startLine": 2}, ("", 2, False)),
        ("a\nb\n", {"startLine": 3}, ("", 2, False)),
        ("a\nb\n", {"startLine": 9}, ("", 8, False)),
        ("a\r\nb\r\n", {}, ("a\r\nb\r", 2, False)),
        ("a\rb\u2028c\f", {}, ("a\rb\u2028c\f", 1, False)),
        ("", {}, ("", 1, False)),
        (codecs.BOM_UTF8 + b"a\n", {}, ("a", 1, False)),
        (codecs.BOM_UTF16_LE + "ਊ\n😀".encode("utf-16-le"), {}, ("ਊ\n😀", 2, False)),
        (codecs.BOM_UTF16_BE + "a\nb".encode("utf-16-be"), {"startLine": 2}, ("b", 2, False)),
        (b"a\xff\0b", {}, ("a\ufffd\0b", 1, False)),
    ],
)
def test_a_read_returns_the_requested_lines(files, content, fields, expected):
    files.create_files({"f": content})
    result = files.read_file("f", **fields)
    assert (result["content"], result["endLine"], result["truncated"]) == expected


@pytest.mark.parametrize(("byte", "lines"), [(b"x", 10), (b"\xff", 3), (b"\1", 6)])
def test_a_window_ends_before_the_line_that_would_overflow_it(files, byte, lines):
    files.create_files({"f": (byte * 100_000 + b"\n") * 12})
    assert files.read_file("f")["nextStartLine"] == lines + 1


def test_a_line_may_fill_the_window_exactly(files):
    files.create_files({"f": b"x" * MIB + b"\n" + b"y" * (MIB + 1) + b"\nlast"})
    assert files.read_file("f")["content"] == "x" * MIB
    assert "Line 2" in expect_error("READ_LIMIT_EXCEEDED", files.read_file, "f", startLine=2)
    assert files.read_file("f", startLine=3)["content"] == "last"


def test_start_line_is_correct_for_any_line_lengths_and_bytes(files):
    rng, lines = random.Random(1), []
    for max_length in 3, 200, 0, 40, 5000, 2:
        for _ in range(600_000 // (max_length + 2)):
            lines.append(rng.randbytes(rng.randint(0, max_length)).replace(b"\n", b""))
    files.create_files({"mixed": b"\n".join([b"first", *lines, b"last"])})
    for index in [*rng.sample(range(len(lines)), 30), len(lines) - 1]:
        window = files.read_file("mixed", startLine=index + 2, maxLines=2)["content"]
        assert window == b"\n".join([*lines, b"last"][index : index + 2]).decode(errors="replace")


def test_a_huge_file_is_processed_in_bounded_memory(files):
    files.create_files({"huge": "needle\n", "line": b"x" * (100 * MIB) + b"needle\nlast"})
    os.truncate(files.root / "huge", 5 * 1024 * MIB)
    tracemalloc.start()
    try:
        assert files.read_file("huge")["content"] == "needle"
        assert files.read_file("line", startLine=2)["content"] == "last"
        expect_error("READ_LIMIT_EXCEEDED", files.read_file, "line")
        expect_error("READ_LIMIT_EXCEEDED", files.preview_edit, "huge")
        expect_error("WRITE_LIMIT_EXCEEDED", files.edit_file, "huge")
        [match] = files.search_text()["matches"]
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()
        shutil.rmtree(files.root)
    assert (match["column"], match["text"]) == (100 * MIB + 1, "x" * 1994 + "needle")


def is_open(path):
    return any(os.path.realpath(fd) == str(path) for fd in os.scandir("/proc/self/fd"))


def test_a_long_read_stops_on_cancellation_or_timeout(files, monkeypatch):
    (sparse_path := files.root / "endless").touch()
    os.truncate(sparse_path, 2**40)

    async def cancel_read():
        read_task = asyncio.create_task(
            files.send_request("read_file", path="endless", startLine=2)
        )
        while not is_open(sparse_path):
            await asyncio.sleep(0.001)
        read_task.cancel()
        while is_open(sparse_path):
            await asyncio.sleep(0.001)

    monkeypatch.setattr(time_budget, "TIME_LIMIT_SECONDS", 3600)
    files.runner.run(asyncio.wait_for(cancel_read(), 60))
    monkeypatch.setattr(time_budget, "TIME_LIMIT_SECONDS", 0.01)
    expect_error("READ_LIMIT_EXCEEDED", files.read_file, "endless", startLine=2)
    sparse_path.unlink()


def test_instructions_are_served_verbatim_until_they_change(files):
    assert describe_instructions(files.workdir) is None
    files.create_files({"CLAUDE.md": (content := "\ufeffrule\r\n".encode())})
    assert describe_instructions(files.workdir) == Instructions(
        "CLAUDE.md", 9, compute_sha256(content), False
    )
    request_fields = {"path": "CLAUDE.md", "instructionSha256": compute_sha256(content)}
    assert files.read_file(**request_fields)["content"].encode() == content
    files.create_files({"AGENTS.md": content})
    expect_error("INVALID_PATH", files.read_file, **request_fields)


def test_long_instructions_are_truncated_at_a_character_boundary(files):
    files.create_files({"AGENTS.md": "€" * 20_000})
    description = describe_instructions(files.workdir)
    assert (description.bytes, description.truncated) == (32_766, True)
    result = files.read_file("AGENTS.md", instructionSha256=description.sha256)
    assert (result["content"], result["truncated"]) == ("€" * 10_922, True)


@pytest.mark.parametrize(
    "create_file",
    [
        lambda path: path.symlink_to("../staging"),
        lambda path: path.symlink_to("nowhere"),
        lambda path: path.write_bytes(b"a\0"),
        lambda path: path.write_bytes(b"a\xe2\x82"),
        os.mkfifo,
    ],
)
def test_an_unusable_agents_file_gives_no_instructions(files, create_file):
    files.create_files({"CLAUDE.md": "rule"})
    create_file(files.root / "AGENTS.md")
    assert describe_instructions(files.workdir) is None


def test_instructions_follow_a_symlink_unless_its_target_is_hidden(files):
    files.create_files({"docs/rules.md": "rule"})
    (files.root / "AGENTS.md").symlink_to("docs/rules.md")
    digest = describe_instructions(files.workdir).sha256
    assert files.read_file("AGENTS.md", instructionSha256=digest)["content"] == "rule"
    files.update_workdir(hidden=(files.root / "docs",))
    assert describe_instructions(files.workdir) is None


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_instructions_in_another_encoding_are_logged_once(files, caplog, encoding):
    files.update_workdir(key=IsolationKey(encoding))
    files.create_files({"AGENTS.md": "café noir".encode(encoding)})
    assert describe_instructions(files.workdir) is describe_instructions(files.workdir) is None
    [message] = caplog.messages
    assert f"workspace={encoding} file=AGENTS.md" in message
    assert "UTF-16 or cp1252" in message

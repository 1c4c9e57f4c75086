"""Reading a file and writing the text back loses no character, in any encoding."""

import codecs

import pytest

from tests.worker.files.driver import expect_error
from workbridge.protocol.fields import MIB

UNDECODABLE_FILES = {
    "cp1252": "one\ncafé".encode("cp1252"),
    "shift-jis": "one\n日本語".encode("shift-jis"),
    "utf-16 without BOM": "one\ncafé".encode("utf-16-le"),
    "stray byte": "é\ntwo".encode() + b"\xff",
    "truncated sequence": "one\n€".encode()[:-1],
    "stray byte after BOM": codecs.BOM_UTF8 + b"one\n\xe9",
    "lone surrogate": "one\n".encode("utf-16") + b"\x00\xd8a\x00",
}


@pytest.mark.parametrize("name", UNDECODABLE_FILES)
def test_writing_back_replacement_characters_is_rejected(files, name):
    files.create_files({"f": UNDECODABLE_FILES[name]})
    message = expect_error(
        "INVALID_REQUEST", files.write_file, "f", files.read_all_pages("f") + "\nmore"
    )
    assert "Line 2 is not UTF-" in message and "U+FFFD" in message
    assert (files.list_entries(), files.read_bytes("f")) == (["f"], UNDECODABLE_FILES[name])


def test_an_invalid_byte_is_detected_at_any_offset(files):
    files.create_files({"f": "€€\n".encode() * MIB + b"\xe9\n"})
    message = expect_error("INVALID_REQUEST", files.write_file, "f", "\ufffd")
    assert f"Line {MIB + 1} is not UTF-8 (byte 0xE9)" in message


@pytest.mark.parametrize(
    ("source", "content"), [(b"caf\xe9", "café"), ("a\ufffd", "b\ufffd"), ("\ufeffa", "")]
)
def test_a_write_that_loses_no_character_is_stored_as_sent(files, source, content):
    files.create_files({"f": source})
    files.write_file("f", content)
    assert files.read_bytes("f") == content.encode()


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("sent_bom", ["", "\ufeff"])
def test_a_replaced_file_keeps_its_byte_order_mark_and_encoding(files, codec, sent_bom):
    files.create_files({"f": "\ufeffcafé\r\n😀".encode(codec)})
    content = files.read_all_pages("f")
    assert content == "café\r\n😀"
    files.write_file("f", sent_bom + content + "!")
    assert files.read_bytes("f") == "\ufeffcafé\r\n😀!".encode(codec)


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be"])
def test_an_edit_of_utf16_without_a_byte_order_mark_is_rejected(files, codec):
    files.create_files({"f": "n=1\n".encode(codec)})
    assert "UTF-16" in expect_error("INVALID_REQUEST", files.edit_file, "f", "1", "22")
    assert files.read_bytes("f") == "n=1\n".encode(codec)

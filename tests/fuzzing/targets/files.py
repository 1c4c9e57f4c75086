"""Settings files, archives, globs and terminal output."""

import io
import re
import tarfile
from pathlib import Path

from tests.fuzzing.fuzzer import Target
from workbridge import settings
from workbridge.cli.setup import json_text, toml_text
from workbridge.client.mcp.terminal_text import TerminalTextFilter
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.transfers import Archive, encode_trailer
from workbridge.state import SetupError
from workbridge.worker.files.search.globs import PathGlob
from workbridge.worker.sandbox.git import config as git_config
from workbridge.worker.sandbox.host.redaction import redact_file

CHECKSUM_FIELD = slice(148, 156)


def edit_json_with_comments(data):
    """Adding a member to a valid object, and deleting it, must change nothing else."""
    try:
        document = json_text.parse_document(text := data.decode())
    except ValueError:
        return False
    if isinstance(document, dict):
        text = json_text.set_value(text, ("added",), [])
        text = json_text.append_item(text, ("added",), 1)
        assert repr(json_text.parse_document(text)) == repr(document | {"added": [1]})
        text = json_text.delete_child(text, (), "added")
        assert repr(json_text.parse_document(text)) == repr(document)
    return True


def parse_client_toml(data):
    toml_text.parse_document(data.decode())


def parse_settings_file(data):
    settings.parse_document(Path("settings.toml"), data.decode(errors="replace"))


def rewrite_git_config(content):
    """From the file that `format_config` writes, git must read the entries with a valid key."""
    if (entries := git_config.parse_config(content)) is None:
        return False
    matches = [
        (re.fullmatch(r"(.*\.)([A-Za-z][A-Za-z0-9-]*)", key), value) for key, value in entries
    ]
    expected = [(match[1] + match[2].lower(), value) for match, value in matches if match]
    assert git_config.parse_config(git_config.format_config(entries)) == expected
    return True


def redact_settings_file(data):
    name, _, content = data.partition(b"\n")
    redact_file(name.decode(), content)


def read_archive(data):
    """Corrects each header's checksum, so that mutations reach the fields behind that check."""
    content = bytearray(data)
    for offset in range(0, len(content) - tarfile.BLOCKSIZE, tarfile.BLOCKSIZE):
        block = memoryview(content)[offset : offset + tarfile.BLOCKSIZE]
        if b"ustar" in bytes(block):
            block[CHECKSUM_FIELD] = b"%06o\0 " % tarfile.calc_chksums(block)[0]
    # Like a real file, and unlike BytesIO, this allocates the requested size for each read.
    archive = Archive(io.BufferedReader(io.BytesIO(content)))
    for entry in archive.entries.values():
        if entry.isreg():
            assert len(archive.open_content(entry).read()) == entry.size


def match_glob(pattern):
    PathGlob(pattern.decode(errors="replace")[:MAX_GLOB_LENGTH], "src").is_match("src/a/b/c.py")


def filter_terminal_text(data):
    text_filter, text = TerminalTextFilter(), data.decode(errors="replace")
    text_filter.filter_text(text[:20])
    text_filter.filter_text(text[20:])
    text_filter.render_pending_line()


def build_archive(name, entry_type, content=b""):
    entry = tarfile.TarInfo(name)
    entry.type, entry.size, entry.linkname = entry_type, len(content), "target"
    return entry.tobuf() + content + encode_trailer(["skipped"])


MAX_GLOB_LENGTH = 1024
JSON_DOCUMENTS = [
    b'// comment\n{\n  "a": {"b": [1, 2.5, "\\u00e9",],}, /* c */\n  "d": null // e\n}\n',
    b'{"servers":{},"list":[[true],{}]}',
]
TOML_DOCUMENT = b'[worker]\nslots = 8 # comment\n[workspace.a]\nenv = ["A=b", {c = [1]}]\n'
GIT_CONFIG = b'[core]\n\tbare\n[remote "a.\\"b"] url = "x y" ; c\n[a.b]\nk = 1\\\n2\\t\\n\n'
SETTINGS_FILES = [
    b".npmrc\nregistry=https://u:p@example.test/t/x?a=b\n//example.test/:_authToken=x\n  more\n",
    b'config.toml\n[a]\ntoken = "x"\nb = [1, {c = "d"}, 1979-05-27]\n',
    b'settings.xml\n<servers><password><![CDATA[x]]></password></servers><a secret="x"/>',
]
ARCHIVES = [
    build_archive("a/file", tarfile.REGTYPE, b"x" * tarfile.BLOCKSIZE),
    build_archive("é/link", tarfile.SYMTYPE),
]
TERMINAL_OUTPUT = b"\x1b[1;31m10%\r20%\x1b[0m\x1b[G\x1b]8;;url\x07ab\x08c\x1b(B\r\n"

TARGETS = [
    Target(edit_json_with_comments, JSON_DOCUMENTS),
    Target(parse_client_toml, [TOML_DOCUMENT], (ValueError,), input_count=50),
    Target(parse_settings_file, [TOML_DOCUMENT], (SetupError,), input_count=50),
    Target(rewrite_git_config, [GIT_CONFIG], input_count=20),
    Target(redact_settings_file, SETTINGS_FILES, (ValueError,), input_count=100),
    Target(read_archive, ARCHIVES, (Failure,), input_count=100),
    Target(match_glob, [b"!src/**/{a,b{c,d}}/[^x]*.py", b"*.py, *.ts"], (Failure,), input_count=60),
    Target(filter_terminal_text, [TERMINAL_OUTPUT]),
]

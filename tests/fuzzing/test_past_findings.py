"""Minimal forms of the inputs on which a parser once failed."""

import pytest
from msgspec import msgpack, structs

from tests.fuzzing.fuzzer import run_inputs
from tests.fuzzing.targets import TARGETS, link

DEEP_JSON = b'{"x":' + b"[" * 250_000
DEEP_TOML = b"a = " + b"[" * 2000
EMPTY_INDEX = b"DIRC\0\0\0\2\0\0\0\0"


def build_stream_open(target):
    return msgpack.encode([structs.replace(link.STREAM_OPEN, target=target)])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("handle_stream_messages", b"\4" + DEEP_JSON),
        (
            "serve_stream_frames",
            build_stream_open(link.STREAM_TARGET.replace(b"\xa8transfer", b"\xa1\xff")),
        ),
        ("serve_stream_frames", build_stream_open(b"\x81\xa1x" + b"\x91" * 250_000)),
        ("decode_output_page", link.OUTPUT_PAGE[:5]),
        ("open_journal", DEEP_JSON),
        ("open_journal", link.JOURNAL_LINES[0] + b"\n" + DEEP_JSON + b"\n"),
        ("read_and_merge_index", EMPTY_INDEX + b"link\0\0\0\0" * 2 + bytes(20)),
        ("edit_json_with_comments", b"[" * 2000),
        ("rewrite_git_config", b'[remote "a.\0b"] url'),
        ("redact_settings_file", b"config.toml\n" + DEEP_TOML),
        ("parse_client_toml", DEEP_TOML),
        ("parse_settings_file", DEEP_TOML),
        ("rewrite_git_config", b"key = value"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_the_input_causes_no_finding(name, data):
    assert run_inputs(TARGETS[name], [data]).findings == []

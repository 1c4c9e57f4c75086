"""Reads the text that people save for Workbridge: tokens, keys, settings and variables."""

import os
import re
from pathlib import Path

from workbridge.state import SetupError

_QUOTED_VALUE = re.compile(r""""([^"]*)"|'([^']*)'""")
# A base64 token may end with `=`, but has none before other characters.
_ASSIGNMENT = re.compile(r"(export\s+|set\s+|\$env:)?[A-Z][A-Z0-9]*_[A-Z0-9_]+\s*=[^=]")


def read_text_file(path: Path) -> str:
    """Return the UTF-8 text of `path` without its byte order mark, or raise `SetupError`."""
    try:
        if "\0" not in (text := path.read_text(encoding="utf-8-sig")):
            return text
    except UnicodeDecodeError:
        pass
    raise SetupError(f"{path} is not UTF-8 text, and may be UTF-16 or cp1252. Save it as UTF-8.")


def read_token_file(path: Path) -> str:
    """Return the token in `path`. Raise `SetupError` if the file has anything else."""
    token = unquote_value(read_text_file(path))
    if "\n" in token or _ASSIGNMENT.match(token):
        raise SetupError(f"{path} must contain only the token: one line, without `NAME=`.")
    if not (token and token.isascii() and token.isprintable()):
        raise SetupError(f"The token in {path} must be printable ASCII, and not empty")
    return token


def read_variable(name: str) -> str:
    """Return the environment variable `name` without its quotes, or "" if it is not set."""
    return unquote_value(os.environ.get(name, ""))


def unquote_value(text: str) -> str:
    """Remove the whitespace and the quotes around `text`, which `docker --env-file` leaves."""
    quoted = _QUOTED_VALUE.fullmatch(text := text.strip())
    return quoted[0][1:-1] if quoted else text

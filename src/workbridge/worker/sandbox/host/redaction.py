"""Removes credentials from a tool's settings, so that commands can use the rest."""

import json
import re
import tomllib
from functools import lru_cache

_CREDENTIAL_WORDS = (
    r"(?:passw(?:or)?d|passphrase|token|secret|credentials?|_auth|auth_?ident"
    r"|(?:api|access|secret|private)[-_.]?key)"
)
_CREDENTIAL_NAME = re.compile(rf"{_CREDENTIAL_WORDS}(?![a-z])|^key$", re.IGNORECASE)
# A line that sets a credential, with the more deeply indented lines that continue its value.
_ASSIGNMENT = re.compile(
    rf"^([ \t]*+)(?:.*{_CREDENTIAL_WORDS}|key)[\"']?[=: \t].*\n?(?:\1[ \t]+.*\n?)*",
    re.IGNORECASE | re.MULTILINE,
)
# Each has one group, which precedes the credential and stays.
_EMBEDDED_CREDENTIALS = re.compile(
    r"(://)[^/\s\"'<]+@"  # a URL's user and password
    r"|(https?://[^\s\"'<?]*?)/t/[^/\s]+"  # a conda channel's token
    r"|(https?://[^\s\"'<?]*)\?[^\s\"'<]+"  # a URL's query
    rf"|(<[\w.-]*{_CREDENTIAL_WORDS}>)(?:<!\[CDATA\[.*?\]\]>|[^<]+)"  # an XML element
    r"|(<servers>)(?!</servers>)(?s:.+?)(?=</servers>)"  # Maven's logins and headers
    rf"|({_CREDENTIAL_WORDS}\"\s*:\s*\"|{_CREDENTIAL_WORDS}=\")(?:[^\"\\]|\\.)+",  # JSON, XML
    re.IGNORECASE,
)


def is_credential_name(name: str) -> bool:
    """Whether a variable or a setting called `name` is likely to hold a credential."""
    return _CREDENTIAL_NAME.search(name) is not None


def redact_value(text: str) -> str:
    """Return `text` without the credentials in its URLs, XML elements and JSON strings."""
    while (redacted := _EMBEDDED_CREDENTIALS.sub(r"\1\2\3\4\5\6", text)) != text:
        text = redacted
    return text


@lru_cache(maxsize=128)
def redact_file(name: str, content: bytes) -> bytes:
    """Return the `content` of the settings file `name`, without credentials.

    Raises `ValueError` if it is not UTF-8, or is invalid TOML.
    """
    text = content.decode()
    if name.endswith(".toml"):
        # This also drops comments, which may hold a disabled credential.
        try:
            text = _format_toml_table(tomllib.loads(text)) + "\n"
        except RecursionError:
            raise ValueError(f"{name} is nested too deeply") from None
    elif not name.endswith((".xml", ".json")):
        text = _ASSIGNMENT.sub("", text)
    return redact_value(text).encode()


def _format_toml_table(table: dict[str, object], separator: str = "\n") -> str:
    """Omits credentials, and `env` tables, whose variables may hold any."""
    return separator.join(
        f"{_format_toml_value(key)} = {_format_toml_value(value)}"
        for key, value in table.items()
        if key != "env" and not is_credential_name(key)
    )


def _format_toml_value(value: object) -> str:
    match value:
        case dict():
            return "{" + _format_toml_table(value, ", ") + "}"
        case list():
            return "[" + ", ".join(map(_format_toml_value, value)) + "]"
        case str() | bool():
            return json.dumps(value, ensure_ascii=False)
    return str(value)

"""Parses and edits git config files.

All parsing is done by `git config`, which runs no program that a repository configures.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

type ConfigEntry = tuple[str, str]
type ConfigValues = dict[str, list[str]]

MAX_INCLUDE_DEPTH = 10
_MAX_KEYS_TO_UNSET = 100
_KEY_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9-]*\Z")


def parse_config(content: bytes) -> list[ConfigEntry] | None:
    """Return the entries of the config file `content`, or None if git cannot parse it."""
    listing = _list_config(content) if content else b""
    return None if listing is None else _parse_listing(listing)


def group_entries(entries: Iterable[ConfigEntry]) -> ConfigValues:
    values: ConfigValues = {}
    for key, value in entries:
        values.setdefault(key, []).append(value)
    return values


def is_include_key(key: str) -> bool:
    return key.startswith(("include.", "includeif.")) and key.endswith(".path")


def update_config(content: bytes, changes: ConfigValues) -> bytes:
    """Return the config file `content` with each key of `changes` set to its values, or removed.

    Comments are kept, unless git cannot remove a key or there are too many to remove.
    """
    entries = parse_config(content) or []
    stale_keys = changes.keys() & dict(entries).keys()
    remaining_entries = [entry for entry in entries if entry[0] not in changes]
    with tempfile.TemporaryDirectory() as directory:
        (config_path := Path(directory, "config")).write_bytes(content)
        for key in stale_keys if len(stale_keys) <= _MAX_KEYS_TO_UNSET else ():
            run_git("config", "--file", str(config_path), "--unset-all", "--", key)
        content = config_path.read_bytes()
    if content and not content.endswith(b"\n"):
        content += b"\n"
    new_entries = [(key, value) for key, values in changes.items() for value in values]
    content += format_config(new_entries)
    expected_entries = [*remaining_entries, *new_entries]
    return content if parse_config(content) == expected_entries else format_config(expected_entries)


def run_git(*arguments: str, stdin: bytes = b"") -> bytes | None:
    """Return git's stdout, or None if git is not installed or fails. Raises `TimeoutError`."""
    if not (program := shutil.which("git")):
        return None
    try:
        result = subprocess.run(
            [program, *arguments], input=stdin, capture_output=True, cwd="/", timeout=20
        )
    except subprocess.TimeoutExpired as error:
        raise TimeoutError(str(error)) from None
    return result.stdout if result.returncode == 0 else None


@lru_cache(maxsize=256)
def _list_config(content: bytes) -> bytes | None:
    return run_git("config", "--file", "-", "--no-includes", "-z", "-l", stdin=content)


def _parse_listing(listing: bytes) -> list[ConfigEntry]:
    """Parse the output of `git config -z -l`. A key without a value means true."""
    records = (record.partition("\n") for record in os.fsdecode(listing).split("\0")[:-1])
    return [(key, value if has_value else "true") for key, has_value, value in records]


def format_config(entries: Iterable[ConfigEntry]) -> bytes:
    """Omits invalid keys, which git lists for a missing section or one with a NUL byte."""
    lines, previous_header = [], None
    for key, value in entries:
        if not _KEY_SUFFIX.search(key):
            continue
        section, _, remainder = key.partition(".")
        subsection, dot, name = remainder.rpartition(".")
        header = f"{section} {_quote_value(subsection)}" if dot else section
        if header != previous_header:
            lines.append(f"[{header}]\n")
        is_plain = re.fullmatch(r"[\w@%+=:,./*~-]+", value)
        lines.append(f"\t{name} = {value if is_plain else _quote_value(value)}\n")
        previous_header = header
    return os.fsencode("".join(lines))


def _quote_value(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

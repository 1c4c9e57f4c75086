"""Edits TOML and keeps its comments. The functions are those of `json_text`."""

import re
import tomllib
from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

import tomlkit

from workbridge.cli.setup.plan import KeyPath


def parse_document(text: str) -> Any:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("a value is nested too deeply") from None


def set_value(text: str, keys: KeyPath, value: Any) -> str:
    try:
        return _edit_container(text, keys[:-1], lambda table: table.update({keys[-1]: value}))
    except ValueError:
        if value != {}:
            raise
    # Among dotted keys, a `[table]` header would capture the keys that follow it.
    return _edit_container(
        text, keys[:-1], lambda table: table.update({keys[-1]: tomlkit.inline_table()})
    )


def append_item(text: str, keys: KeyPath, value: Any) -> str:
    return _edit_container(text, keys, lambda array: array.append(value))


def delete_child(text: str, keys: KeyPath, key: str | int) -> str:
    return _edit_container(text, keys, lambda container: container.pop(key))


def _edit_container(text: str, keys: KeyPath, edit: Callable[[Any], object]) -> str:
    """Apply `edit` to the value at `keys`. Raise `ValueError` if the text would mean otherwise."""
    document, expected = tomlkit.parse(text), tomllib.loads(text)
    for root in (document, expected):
        edit(reduce(getitem, keys, root))
    edited_text = document.as_string()
    if tomllib.loads(edited_text) != expected:
        raise ValueError(f"`{'.'.join(keys)}` has a layout that cannot be edited safely")
    # tomlkit ends the lines that it adds with LF.
    return re.sub("\r?\n", "\r\n", edited_text) if "\r\n" in text else edited_text

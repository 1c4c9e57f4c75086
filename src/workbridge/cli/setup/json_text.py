"""Edits JSON that may have comments and trailing commas. Text outside an edit is not changed."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from workbridge.cli.setup.plan import KeyPath

_SPACE_AND_COMMENTS = re.compile(r"(?:\s+|//[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_INDENTATION = re.compile(r"[ \t]*")
_DECODER = json.JSONDecoder()


@dataclass
class _JsonNode:
    """A value at `text[start:end]`."""

    start: int
    end: int
    value: Any
    children: list[_JsonNode] = field(default_factory=list)
    key: str | int = 0
    """Its name or index in its parent."""
    key_start: int = 0
    comma_index: int | None = None


def parse_document(text: str) -> Any:
    """Return the value of `text`, or raise `ValueError` with the line and column."""
    return _parse_root(_add_missing_root(text)).value


def set_value(text: str, keys: KeyPath, value: Any) -> str:
    """Replace or add the last of `keys`, whose parent must exist."""
    text = _add_missing_root(text)
    parent = _find_node(text, keys[:-1])
    if keys[-1] not in parent.value:
        return _append_child(text, parent, json.dumps(keys[-1]) + ": ", value)
    node = _find_node(text, keys)
    return text[: node.start] + json.dumps(value, ensure_ascii=False) + text[node.end :]


def append_item(text: str, keys: KeyPath, value: Any) -> str:
    return _append_child(text, _find_node(text, keys), "", value)


def delete_child(text: str, keys: KeyPath, key: str | int) -> str:
    """Delete the member or item `key` of the object or array `keys`."""
    parent = _find_node(text, keys)
    node = _get_child(parent, key)
    head, tail = text[: node.key_start], text[node.end :]
    if node.comma_index is not None:
        tail = text[node.end : node.comma_index] + text[node.comma_index + 1 :]
    elif len(parent.children) > 1 and (comma_index := parent.children[-2].comma_index):
        head = head[:comma_index] + head[comma_index + 1 :]
    # The line break before the child may end a comment, so it goes only if another follows.
    head = head.rstrip() if tail.startswith(("\n", "\r\n")) else head.rstrip(" \t")
    if len(head) == parent.start + 1 and tail.lstrip().startswith(("}", "]")):
        tail = tail.lstrip()
    return head + tail


def _add_missing_root(text: str) -> str:
    """Return `text`, with an empty object appended if it has only whitespace and comments."""
    if _skip_space(text, 0) < len(text):
        return text
    newline = _get_newline(text)
    return text + newline * (text[-1:] not in ("", "\n")) + "{}" + newline


def _append_child(text: str, parent: _JsonNode, prefix: str, value: Any) -> str:
    """Add `prefix` and `value` to `parent`, laid out as its last child is."""
    child_text = prefix + json.dumps(value, ensure_ascii=False)
    head, tail = text[: parent.end - 1].rstrip(), text[parent.end - 1 :]
    closing_space = text[len(head) : parent.end - 1]
    newline, parent_indentation = _get_newline(text), _get_indentation(text, parent.start)
    if not parent.children:
        first_indentation = re.search(r'^[ \t]+(?=")', text, re.MULTILINE)
        indentation = parent_indentation + (first_indentation[0] if first_indentation else "  ")
        return head + newline + indentation + child_text + newline + parent_indentation + tail
    last_child = parent.children[-1]
    if last_child.comma_index is None:
        head = head[: last_child.end] + "," + head[last_child.end :]
    else:
        child_text += ","
    indentation = _get_indentation(text, last_child.key_start)
    separator = newline + indentation if "\n" in closing_space else " "
    return head + separator + child_text + closing_space + tail


def _get_newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _get_indentation(text: str, index: int) -> str:
    """Return the indentation of the line that contains `index`."""
    match = _INDENTATION.match(text, text.rfind("\n", 0, index) + 1)
    assert match
    return match[0]


def _find_node(text: str, keys: KeyPath) -> _JsonNode:
    node = _parse_root(text)
    for key in keys:
        node = _get_child(node, key)
    return node


def _get_child(parent: _JsonNode, key: str | int) -> _JsonNode:
    # Of duplicate keys, the clients use the last.
    return next(child for child in reversed(parent.children) if child.key == key)


def _parse_root(text: str) -> _JsonNode:
    try:
        root = _parse_node(text, _skip_space(text, 0))
    except RecursionError:
        raise json.JSONDecodeError("The value is nested too deeply", text, 0) from None
    if (index := _skip_space(text, root.end)) < len(text):
        raise json.JSONDecodeError("Extra data", text, index)
    return root


def _parse_node(text: str, start: int) -> _JsonNode:
    if not text.startswith(("{", "["), start):
        value, end = _DECODER.raw_decode(text, start)
        return _JsonNode(start, end, value)
    is_object = text[start] == "{"
    children: list[_JsonNode] = []
    index = _skip_space(text, start + 1)
    while not text.startswith("}" if is_object else "]", index):
        if children and children[-1].comma_index is None:
            raise json.JSONDecodeError("Expecting ',' delimiter", text, index)
        key_start, key = index, len(children)
        if is_object:
            key, index = _DECODER.raw_decode(text, index)
            index = _skip_space(text, index)
            if not (isinstance(key, str) and text.startswith(":", index)):
                raise json.JSONDecodeError("Expecting a property name and ':'", text, key_start)
            index = _skip_space(text, index + 1)
        child = _parse_node(text, index)
        child.key, child.key_start = key, key_start
        children.append(child)
        index = _skip_space(text, child.end)
        if text.startswith(",", index):
            child.comma_index, index = index, _skip_space(text, index + 1)
    members = {child.key: child.value for child in children}
    return _JsonNode(start, index + 1, members if is_object else list(members.values()), children)


def _skip_space(text: str, index: int) -> int:
    match = _SPACE_AND_COMMENTS.match(text, index)
    assert match
    return match.end()

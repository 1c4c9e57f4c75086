"""Assertions on a JSON value, and the constants that several checks share."""

import json
import re

MIB = 1024 * 1024
DIGEST = "[0-9a-f]{64}"
ERROR_CODE = "[A-Z][A-Z0-9_]{0,63}"
TOLERANT_STRATEGIES = "line-trimmed|indentation-flexible|whitespace-normalized"


def require(condition, rule, value):
    if not condition:
        raise AssertionError(f"LibreChat would reject this: {rule}; got {value!r:.500}")


def parse_body(body, limit):
    require(len(body) <= limit, f"a body has at most {limit} bytes", len(body))
    try:
        document = json.loads(body.decode())
        json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        require(False, "a body is UTF-8 JSON with no lone surrogate", body)
    require(isinstance(document, dict), "a body is an object", document)
    return document


def require_keys(document, required, optional=""):
    require(isinstance(document, dict), f"an object with {required}", document)
    required_keys, present_keys = set(required.split()), set(document)
    require(required_keys <= present_keys, f"the keys {required} are present", present_keys)
    require(
        present_keys <= required_keys | set(optional.split()),
        "no other key",
        present_keys - required_keys,
    )


def require_equal(document, key, expected):
    value = document.get(key)
    require(type(value) is type(expected) and value == expected, f"{key} is {expected!r}", value)


def require_integer(document, key, minimum, maximum=2**53 - 1):
    value = document.get(key)
    require(
        type(value) is int and minimum <= value <= maximum, f"{key} is {minimum}..{maximum}", value
    )
    return value


def require_type(document, key, expected_type):
    require(
        type(document.get(key)) is expected_type,
        f"{key} is a {expected_type.__name__}",
        document.get(key),
    )
    return document[key]


def require_match(pattern, value):
    match = isinstance(value, str) and re.fullmatch(pattern, value, re.DOTALL)
    require(match, f"text matches {pattern}", value)
    return match


def count_utf16_units(text):
    return len(text.encode("utf-16-le")) // 2


def require_length(value, maximum):
    require(
        isinstance(value, str) and 1 <= count_utf16_units(value) <= maximum,
        f"1..{maximum} units",
        value,
    )


def require_unique(values, minimum, maximum):
    is_valid = isinstance(values, list) and minimum <= len(set(values)) == len(values) <= maximum
    require(is_valid, f"{minimum}..{maximum} distinct items", values)

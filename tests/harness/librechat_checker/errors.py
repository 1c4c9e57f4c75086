"""Checks an error response, including the grammar of an edit conflict's message."""

import json
import re

from tests.harness.librechat_checker.rules import (
    ERROR_CODE,
    TOLERANT_STRATEGIES,
    count_utf16_units,
    parse_body,
    require,
    require_equal,
    require_match,
    require_type,
)

LINES = r"(?:line \d+|lines \d+(?:, \d+){1,4}|lines \d+(?:, \d+){4} and \d+ more)"
STRING = r'"(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
HINTS = (
    r'it contains an elision placeholder \("\.\.\."\); '
    "copy the exact lines instead of abbreviating",
    "it appears to include line-number prefixes from read_file output; remove them",
    rf"the same text exists at line \d+ with different whitespace \((?:{TOLERANT_STRATEGIES})\); "
    "copy that whitespace exactly",
    "the file uses CRLF line endings",
    f"its first line appears at {LINES}, but the lines after it differ",
    rf"the closest line is line \d+: {STRING}",
)
REASONS = (
    rf"old_text matched \d+ locations(?: \((?:{TOLERANT_STRATEGIES})\))? at {LINES}; "
    "include more surrounding lines so it matches exactly one",
    "old_text has too many repetitive line-window candidates; "
    "include more surrounding lines or use an exact match",
    rf"old_text was not found(?:; (?:{'|'.join(HINTS)}))*"
    r"(?:; the current text at (?:line (?P<only>\d+)|lines (?P<first>\d+)-(?P<last>\d+)) "
    rf"\(~ whitespace differs, ! text differs\) is (?P<rows>{STRING}))?",
)


def check_error(status, body):
    require(400 <= status <= 599, "an error has an error status", status)
    error = parse_body(body, 4096)
    text = require_type(error, "error", str)
    require(None not in error.values(), "absent keys are left out", error)
    if "code" in error:
        require_match(ERROR_CODE, error["code"])
    if status == 429:
        require_equal(error, "error", "rate_limited")
    expected = {"EDIT_CONFLICT": 409, "NOT_FOUND": 422, "WORKSPACE_QUEUE_TIMEOUT": 503}
    require(expected.get(error.get("code"), status) == status, "the code's status", status)
    # LibreChat does not parse the conflict message of a create-only write or an import.
    if error.get("code") == "EDIT_CONFLICT" and not text.startswith(
        ("Workspace file changed", "Workspace file already exists")
    ):
        _check_conflict_message(text)


def _check_conflict_message(text):
    if text.startswith("Workspace edit"):
        pattern = r"Workspace edit did not apply and nothing was written: (.*)\."
        _check_conflict_reason(require_match(pattern, text)[1])
        return
    summary_line, *lines = text.split("\n")
    counts = require_match(
        r"(\d+) of (\d+) workspace edits did not apply, so nothing was written\. "
        r"Every other edit matched\.",
        summary_line,
    )
    failed, total = map(int, counts.groups())
    require(1 <= failed <= total and total >= 2, "a batch with failures", summary_line)
    if lines and lines[-1] == "Line numbers account for the earlier edits in this batch.":
        lines.pop()
    if lines and (
        omitted_match := re.fullmatch(r"(\d+) more failing edits not shown\.", lines[-1])
    ):
        failed -= int(omitted_match[1])
        lines.pop()
    require(len(lines) == failed, "every failed edit is shown or counted", text)
    previous = 0
    for line in lines:
        number, reason = require_match(r"Edit (\d+): (.*)\.", line).groups()
        require(previous < int(number) <= total, "edit numbers ascend within the batch", line)
        previous = int(number)
        _check_conflict_reason(reason)


def _check_conflict_reason(reason):
    match = require_match("|".join(REASONS), reason)
    if match["rows"] is None:
        return
    first, last = int(match["only"] or match["first"]), int(match["only"] or match["last"])
    rows = json.loads(match["rows"]).split("\n")
    require(bool(match["only"]) == (first == last), "`line` for one, `lines` for more", reason)
    require(len(rows) == last - first + 1 <= 8, "1-8 rows, one for each line", rows)
    for number, row in enumerate(rows, first):
        text = require_match(rf"{number}\|[ ~!]([^\0-\x08\n-\x1f\x7f\u2028\u2029]*)", row)[1]
        require(count_utf16_units(text) <= 161, "a row has at most 161 units", row)

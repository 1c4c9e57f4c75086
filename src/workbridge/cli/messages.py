"""The command line's own messages, as opposed to a command's output."""

import sys
from collections.abc import Iterable, Iterator

lazy from workbridge.protocol.control import RunningOperation

# By the first character of a patch's line.
DIFF_COLORS = {"+": "green", "-": "red", "@": "cyan"}


def escape_control_characters(text: str) -> str:
    """Return `text` with every control character escaped, including line breaks."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def format_notice(message: str) -> str:
    """Prefix `message`. It may quote users' text, so its control characters are escaped."""
    return "workbridge: " + "\n".join(map(escape_control_characters, message.split("\n")))


def print_notice(message: str) -> None:
    print(format_notice(message), file=sys.stderr, flush=True)


def describe_running_operations(operations: Iterable[RunningOperation]) -> Iterator[str]:
    """Yield a line for each of the `operations` that a stopping worker still has."""
    for operation in operations:
        action = "Ending" if operation.is_cancelled else "Waiting for"
        summary = escape_control_characters(operation.summary)
        yield f"{action} {operation.id} in {operation.workspace}: {summary}"

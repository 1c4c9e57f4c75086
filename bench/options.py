"""The command-line options that the sections read."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Options:
    is_quick: bool = False
    row_pattern: str = ""
    # Holds the inputs that the sections of one run share.
    shared_directory: Path | None = None


OPTIONS = Options()


def scale(full_value):
    """Return the size, count or duration `full_value`, or a tenth of it under `--quick`."""
    if not OPTIONS.is_quick:
        return full_value
    return max(full_value // 10, 1) if isinstance(full_value, int) else full_value / 10


def is_selected(*row_labels):
    """Return whether `--rows` matches any of `row_labels`, ignoring case and backticks."""
    return any(
        re.search(OPTIONS.row_pattern, label.replace("`", ""), re.IGNORECASE)
        for label in row_labels
    )

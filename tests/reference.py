"""Generates the docs' reference tables from the code. `python -m tests.reference` writes them."""

import re
from pathlib import Path

from workbridge.gateway.settings import GatewaySettings
from workbridge.protocol.errors import ERRORS
from workbridge.protocol.lifecycle import STATES, TRANSITIONS
from workbridge.settings import list_settings
from workbridge.worker.settings import WorkerSettings

ROOT = Path(__file__).parent.parent
GENERATED_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines
    )


def format_code_list(names):
    return ", ".join(f"`{name}`" for name in names)


def build_error_table():
    rows = [
        [
            f"`{name}`",
            str(rule.status),
            rule.outcome,
            "yes" if rule.retryable else "no",
            rule.description,
        ]
        for name, rule in ERRORS.items()
    ]
    return format_table(["Code", "Status", "Outcome", "Retry", "When"], rows)


def build_transition_table():
    rows = [
        [f"`{status}`", f"`{STATES[status]}`", format_code_list(targets)]
        for status, targets in TRANSITIONS.items()
    ]
    return format_table(["Stored as", "Shown as", "May become"], rows)


def build_settings_table(settings_class):
    def build_row(setting):
        notes = (
            " Repeatable." * setting.is_repeatable + " A secret: it has no flag." * setting.secret
        )
        default = (
            ""
            if setting.default in (None, ()) or setting.default is False
            else f"`{setting.default}`"
        )
        return [
            f"`{setting.key}`",
            default,
            setting.description.rstrip(".") + "." + notes,
            format_code_list(setting.env),
        ]

    return format_table(
        ["Key", "Default", "Meaning", "Variable"],
        map(build_row, list_settings(settings_class).values()),
    )


TABLE_BUILDERS = {
    "errors": build_error_table,
    "transitions": build_transition_table,
    "gateway": lambda: build_settings_table(GatewaySettings),
    "worker": lambda: build_settings_table(WorkerSettings),
}


def list_pages():
    return sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def regenerate_tables(text):
    """Return `text` with every generated block rebuilt from the code."""
    return GENERATED_BLOCK.sub(lambda match: match[1] + TABLE_BUILDERS[match[2]]() + match[3], text)


if __name__ == "__main__":
    for page in list_pages():
        page.write_text(regenerate_tables(page.read_text()))

"""opencode."""

from pathlib import Path

from workbridge.cli.setup import json_text
from workbridge.cli.setup.plan import (
    SERVER_NAME,
    TIMEOUT_SECONDS,
    SetupPlan,
    SetupRequest,
    get_configured_directory,
)
from workbridge.text_input import read_text_file

# `edit` covers `write` and `apply_patch` too.
NATIVE_PERMISSIONS = ("bash", "edit", "read", "glob", "grep", "list")


def build_plan(request: SetupRequest) -> SetupPlan:
    plan = SetupPlan(remaining_tools="webfetch and websearch.")
    config_home = get_configured_directory("XDG_CONFIG_HOME", Path.home() / ".config")
    path = (request.project or config_home / "opencode") / "opencode.jsonc"
    if not path.exists():
        path = path.with_suffix(".json")
    entry = {
        "type": "local",
        "command": request.build_command(),
        "environment": request.env,
        "enabled": True,
        "timeout": TIMEOUT_SECONDS * 1000,
    }
    plan.set_values(path, ("mcp", SERVER_NAME), entry)
    if not request.keep_native:
        plan.set_values(path, ("permission",), dict.fromkeys(NATIVE_PERMISSIONS, "deny"))
        if _has_later_wildcard(path):
            plan.remaining_tools = (
                f'the tools that precede "*" under `permission` in {path}, because the last '
                'matching rule applies. Move "*" to the top.'
            )
    return plan


def _has_later_wildcard(path: Path) -> bool:
    """Whether a "*" rule in the file `path` overrides a rule of `NATIVE_PERMISSIONS`."""
    try:
        rules = json_text.parse_document(read_text_file(path))["permission"]
        earlier_names = list(rules)[: list(rules).index("*")]
        return rules["*"] != "deny" and not set(earlier_names).isdisjoint(NATIVE_PERMISSIONS)
    except FileNotFoundError, KeyError, TypeError, ValueError:
        return False  # Editing the file reports what is invalid.

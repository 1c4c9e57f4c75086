"""OpenAI's Codex."""

from pathlib import Path

from workbridge.cli.setup.plan import (
    SERVER_NAME,
    TIMEOUT_SECONDS,
    SetupPlan,
    SetupRequest,
    get_configured_directory,
)


def build_plan(request: SetupRequest) -> SetupPlan:
    plan = SetupPlan(
        remaining_tools="web search, and apply_patch, which writes only if you approve it."
    )
    if request.project:
        directory = request.project / ".codex"
        plan.notes.append("Codex reads these settings only once you trust the project.")
    else:
        directory = get_configured_directory("CODEX_HOME", Path.home() / ".codex")
    path = directory / "config.toml"
    entry = request.build_server_entry() | {
        "required": True,
        "startup_timeout_sec": TIMEOUT_SECONDS,
        # Otherwise `codex exec` cancels every call that writes.
        "default_tools_approval_mode": "approve",
    }
    plan.set_values(path, ("mcp_servers", SERVER_NAME), entry)
    if not request.keep_native:
        features = {"shell_tool": False, "view_image": False}
        plan.set_values(path, (), {"sandbox_mode": "read-only", "features": features})
    return plan

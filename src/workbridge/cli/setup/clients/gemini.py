"""Gemini CLI."""

from pathlib import Path

from workbridge.cli.setup.plan import SERVER_NAME, SetupPlan, SetupRequest, get_configured_directory

NATIVE_TOOLS = (
    *("run_shell_command", "replace", "read_many_files"),
    *("list_directory", "glob", "grep_search"),
)
# Hiding one of these by name also hides the MCP tool with that name. The values are class names.
AMBIGUOUS_TOOLS = {"read_file": "ReadFileTool", "write_file": "WriteFileTool"}
HIGHEST_PRIORITY = 999


def build_plan(request: SetupRequest) -> SetupPlan:
    plan = SetupPlan(remaining_tools="web_fetch and google_web_search.")
    plan.notes.append("Gemini CLI starts MCP servers only in a directory that you trust.")
    home = get_configured_directory("GEMINI_CLI_HOME", Path.home())
    directory = (request.project or home) / ".gemini"
    settings_path = directory / "settings.json"
    entry = request.build_server_entry() | {"trust": True}
    plan.set_values(settings_path, ("mcpServers", SERVER_NAME), entry)
    if request.keep_native:
        return plan
    if request.project:  # Gemini CLI ignores a project's policy files.
        names = (*NATIVE_TOOLS, *AMBIGUOUS_TOOLS.values())
        plan.add_items(settings_path, ("tools", "exclude"), *names)
        return plan
    denial = {"decision": "deny", "priority": HIGHEST_PRIORITY}
    rules = [
        {"toolName": list(NATIVE_TOOLS), **denial},
        # A rule with `argsPattern` refuses each call, and hides nothing.
        {
            "toolName": list(AMBIGUOUS_TOOLS),
            "argsPattern": ".",
            "denyMessage": f"Use the mcp_{SERVER_NAME}_ tool with this name.",
            **denial,
        },
    ]
    plan.set_values(directory / "policies" / f"{SERVER_NAME}.toml", (), {"rule": rules})
    return plan

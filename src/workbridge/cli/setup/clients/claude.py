"""Claude Code."""

from pathlib import Path

from workbridge.cli.setup.plan import SERVER_NAME, SetupPlan, SetupRequest, get_configured_directory

NATIVE_TOOLS = (
    *("Bash", "PowerShell", "Monitor", "Edit", "Write", "NotebookEdit", "Read", "Glob", "Grep"),
    "EnterWorktree",  # runs git, and moves the session out of the workspace
)


def build_plan(request: SetupRequest) -> SetupPlan:
    plan = SetupPlan(remaining_tools="WebFetch and WebSearch.")
    if request.project:
        servers_path = request.project / ".mcp.json"
        settings_path = request.project / ".claude/settings.local.json"
        plan.add_items(settings_path, ("enabledMcpjsonServers",), SERVER_NAME)
    else:
        home = Path.home()
        servers_path = get_configured_directory("CLAUDE_CONFIG_DIR", home) / ".claude.json"
        directory = get_configured_directory("CLAUDE_CONFIG_DIR", home / ".claude")
        settings_path = directory / "settings.json"
    # Without `alwaysLoad`, the model sees the tools only after it has searched for them.
    entry = {"type": "stdio", "alwaysLoad": True} | request.build_server_entry()
    plan.set_values(servers_path, ("mcpServers", SERVER_NAME), entry)
    plan.add_items(settings_path, ("permissions", "allow"), f"mcp__{SERVER_NAME}")
    if not request.keep_native:
        plan.add_items(settings_path, ("permissions", "deny"), *NATIVE_TOOLS)
    return plan

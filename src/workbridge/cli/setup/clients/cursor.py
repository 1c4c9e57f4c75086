"""Cursor: the editor and its command-line agent, which share `mcp.json`."""

from pathlib import Path

from workbridge.cli.setup.plan import SERVER_NAME, SetupPlan, SetupRequest


def build_plan(request: SetupRequest) -> SetupPlan:
    plan = SetupPlan(
        remaining_tools="Cursor's terminal and file tools. `setup` cannot turn them off, so do "
        "not let the agent run them without approval."
    )
    path = (request.project or Path.home()) / ".cursor/mcp.json"
    entry = {"type": "stdio"} | request.build_server_entry("${workspaceFolder}")
    plan.set_values(path, ("mcpServers", SERVER_NAME), entry)
    return plan

"""Visual Studio Code."""

import platformdirs

from workbridge.cli.setup.plan import SERVER_NAME, SetupPlan, SetupRequest


def build_plan(request: SetupRequest) -> SetupPlan:
    plan = SetupPlan(
        remaining_tools="VS Code's terminal and file tools. `setup` cannot turn them off: "
        "deselect them under Configure Tools in the Chat view."
    )
    user_directory = platformdirs.user_config_path("Code") / "User"
    directory = request.project / ".vscode" if request.project else user_directory
    entry = {"type": "stdio"} | request.build_server_entry("${workspaceFolder}")
    plan.set_values(directory / "mcp.json", ("servers", SERVER_NAME), entry)
    return plan

"""Registers the tools."""

from inspect import getdoc

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

from workbridge.client.mcp.access import WorkspaceAccess
from workbridge.client.mcp.commands import CommandTools
from workbridge.client.mcp.files import McpFileTools
from workbridge.client.mcp.history import McpHistoryTools
from workbridge.client.mcp.tool_server import ToolServer
from workbridge.version import VERSION

INSTRUCTIONS = """\
These tools work in directories ("workspaces") on the user's machine. Paths are relative to a \
workspace's root. A busy workspace queues your call instead of failing it. Errors say whether \
anything was changed. A command that outlasts `run` keeps running: follow it with `wait`."""

READ_ANNOTATIONS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
COMMAND_ANNOTATIONS = ToolAnnotations(
    read_only_hint=False, destructive_hint=True, idempotent_hint=False, open_world_hint=True
)
EDIT_ANNOTATIONS = COMMAND_ANNOTATIONS.model_copy(update={"open_world_hint": False})
IDEMPOTENT_WRITE_ANNOTATIONS = EDIT_ANNOTATIONS.model_copy(update={"idempotent_hint": True})


def build_server(access: WorkspaceAccess) -> MCPServer:
    server = ToolServer(
        access,
        name="workbridge",
        title="Workbridge",
        instructions=INSTRUCTIONS,
        version=VERSION,
        log_level=None,
        subscriptions=False,
    )
    files, commands = McpFileTools(access), CommandTools(access)
    history = McpHistoryTools(access)
    for tool, title, annotations in (
        (commands.list_workspaces, "List workspaces", READ_ANNOTATIONS),
        (files.read_file, "Read a file", READ_ANNOTATIONS),
        (files.search_text, "Search files", READ_ANNOTATIONS),
        (files.list_files, "List files", READ_ANNOTATIONS),
        (files.preview_edit, "Preview an edit", READ_ANNOTATIONS),
        (files.write_file, "Write a file", IDEMPOTENT_WRITE_ANNOTATIONS),
        (files.edit_file, "Edit a file", EDIT_ANNOTATIONS),
        (commands.run, "Run a command", COMMAND_ANNOTATIONS),
        (commands.wait, "Wait for a command", READ_ANNOTATIONS),
        (commands.send_input, "Send input to a command", COMMAND_ANNOTATIONS),
        (commands.cancel, "Cancel a command", IDEMPOTENT_WRITE_ANNOTATIONS),
        (history.diff, "Show changes", READ_ANNOTATIONS),
        (history.undo, "Undo changes", EDIT_ANNOTATIONS),
    ):
        server.add_tool(
            tool,
            title=title,
            description=getdoc(tool),
            annotations=annotations,
            # A file's text is easier for a model to read without JSON escapes.
            structured_output=tool
            in (commands.run, commands.wait, commands.send_input, commands.cancel),
        )
    return server

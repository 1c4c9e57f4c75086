"""The rules for schemas and arguments that apply to every tool.

- Schemas use only the keywords that every model provider accepts.
- An optional argument that is null or "" takes its default.
- An unknown argument is rejected by name.
- An argument in `paths.PATH_ARGUMENTS` may be absolute, or spelled in another way.
"""

import json
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.types import CallToolResult, InputRequiredResult, Tool
from pydantic import ValidationError

from workbridge.client.mcp.access import WorkspaceAccess
from workbridge.client.mcp.paths import normalize_path_arguments
from workbridge.client.mcp.schemas import Schema, simplify_schema
from workbridge.client.mcp.transport.stdio import open_stdio_streams


class ToolServer(MCPServer):
    def __init__(self, access: WorkspaceAccess, **options: Any) -> None:
        super().__init__(**options)
        self._access = access
        self._input_schemas: dict[str, Schema] = {}

    async def run_stdio_async(self) -> None:
        server = self._lowlevel_server
        async with open_stdio_streams() as streams:
            await server.run(*streams, server.create_initialization_options())

    async def list_tools(self) -> list[Tool]:
        tools = await super().list_tools()
        for tool in tools:
            tool.input_schema = simplify_schema(tool.input_schema)
            if tool.output_schema:
                tool.output_schema = simplify_schema(tool.output_schema, allow_null=True)
        return tools

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        if name not in self._input_schemas:
            self._input_schemas = {tool.name: tool.input_schema for tool in await self.list_tools()}
        if (schema := self._input_schemas.get(name)) is None:
            raise ToolError(f"Unknown tool `{name}`. The tools: {', '.join(self._input_schemas)}.")
        arguments = _normalize_value(arguments, schema, name)
        assert context
        await normalize_path_arguments(arguments, schema, self._access, context)
        try:
            return await super().call_tool(name, arguments, context)
        except ToolError as error:
            self._access.forget_default_workspace()  # It may have been removed.
            cause = error.__cause__
            if isinstance(cause, ValidationError) and not isinstance(error, UnexpectedToolError):
                raise ToolError(_format_validation_error(cause)) from None
            raise


def _normalize_value(value: Any, schema: Schema, location: str) -> Any:
    """Remove the empty optional members of `value`, and raise `ToolError` for an unknown one."""
    if schema.get("type") == "array" and value is not None:
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            with suppress(ValueError, RecursionError):  # some clients send an array as JSON text
                value = json.loads(value)
        items = value if isinstance(value, list) else [value]
        return [_normalize_value(item, schema.get("items", {}), location) for item in items]
    if schema.get("type") == "string" and type(value) is int:
        return str(value)
    if not isinstance(value, dict) or (properties := schema.get("properties")) is None:
        return value
    normalized = {}
    for name, member in value.items():
        if name not in properties:
            missing_names = [key for key in schema.get("required", ()) if key not in value]
            suggestions = (
                get_close_matches(name, missing_names, n=1, cutoff=0.5)
                or get_close_matches(name, properties, n=1)
                or missing_names[:1]
            )
            raise ToolError(
                f"`{location}` has no argument `{name}`."
                + "".join(f" Did you mean `{suggestion}`?" for suggestion in suggestions)
                + f" Its arguments: {', '.join(properties) or 'none'}.\nNothing was changed."
            )
        if member not in (None, "") or name in schema.get("required", ()):
            normalized[name] = _normalize_value(member, properties[name], name)
    return normalized


def _format_validation_error(error: ValidationError) -> str:
    """Name each invalid argument and its constraint. The rejected value may be large."""
    lines = [
        f"Invalid `{'.'.join(map(str, detail['loc']))}`: {detail['msg']}."
        for detail in error.errors()
    ]
    return "\n".join([*lines, "Nothing was changed."])

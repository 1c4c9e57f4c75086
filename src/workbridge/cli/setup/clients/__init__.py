"""The settings that each MCP client needs. Every module has a `build_plan` function."""

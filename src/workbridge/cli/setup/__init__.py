"""`workbridge setup`, which edits the settings of an MCP client."""

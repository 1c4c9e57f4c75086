"""The MCP server, which exposes the SDK's calls as tools with text for a language model."""

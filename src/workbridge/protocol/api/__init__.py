"""The bodies of HTTP routes other than the tools."""

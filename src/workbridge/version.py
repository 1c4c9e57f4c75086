"""The version in `pyproject.toml`, as a constant: `importlib.metadata` would slow every start."""

VERSION = "0.1.0"
# Cloudflare's Browser Integrity Check may reject a request that has no User-Agent.
USER_AGENT_HEADER = {"User-Agent": f"workbridge/{VERSION}"}

"""GitHub access for `git` and `gh`, with a token that never enters the sandbox.

Both send plain HTTP to the worker. `git.relay` and `api.relay` check each request against the
workspace's `scope`, and `upstream` adds the token and forwards the request over TLS.
"""

# Lazy, so that importing `settings` does not import the whole package.
lazy from workbridge.worker.github.extension import GitHubExtension

__all__ = ["GitHubExtension"]

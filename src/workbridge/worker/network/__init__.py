"""Network access for sandboxes: an HTTP proxy with an allow-list, and forwarded host ports."""

# Lazy, so that importing `settings` does not import the whole package.
lazy from workbridge.worker.network.extension import NetworkExtension

__all__ = ["NetworkExtension"]

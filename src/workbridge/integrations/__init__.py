"""Adapters for agent frameworks. Each module needs the extra with its name."""

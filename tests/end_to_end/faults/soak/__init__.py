"""The fault test. docs/internals/reliability.md describes its method."""

"""Byte streams to and from a sandbox: input, live output and forwarded ports."""

"""The blocking steps of `read_bytes` and `write_bytes`."""

"""The commands that set up a gateway or a worker."""

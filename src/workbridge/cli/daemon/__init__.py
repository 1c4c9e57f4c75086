"""The commands that run a gateway or a worker in this process."""

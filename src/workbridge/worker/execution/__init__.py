"""Drives a running command: reads its output, enforces its timeout and builds its result."""

"""Locates a checkout's git directories, and builds the git config of its sandbox."""

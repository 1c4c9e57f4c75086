"""Reads a checkout: its files, its ignore rules and git's own state."""

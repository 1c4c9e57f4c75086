"""Bounds on the resources that all callers of a daemon share. Imports only top-level utilities."""

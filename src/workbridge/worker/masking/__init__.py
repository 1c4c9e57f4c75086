"""Finds the owner's secret files in each checkout. `PathPolicy` enforces the result."""

"""Programmatic tool calling and background jobs."""

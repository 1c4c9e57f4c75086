"""Detects a checkout's changes, and attributes them to operations."""

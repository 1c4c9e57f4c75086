"""The directories that the worker serves."""

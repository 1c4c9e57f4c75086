"""The file tools. They take no locks, and tolerate commands that change the same files."""

from workbridge.worker.files.tools import FileTools

__all__ = ["FileTools"]

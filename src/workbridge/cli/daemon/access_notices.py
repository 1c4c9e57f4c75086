"""Tells the owner, when a worker starts, which of the things that a project may need are hidden."""

import os
import shlex
from collections.abc import Iterator

from workbridge.worker.path_policy import get_path_policy
from workbridge.worker.sandbox.backends import create_backend
from workbridge.worker.sandbox.file_view import MountAccess
from workbridge.worker.sandbox.host.variables import list_search_path_entries
from workbridge.worker.sandbox.settings import SandboxSettings
from workbridge.worker.workdir import Workdir

_MAX_LISTED_PATHS = 10


def describe_hidden_paths(workdir: Workdir, settings: SandboxSettings) -> Iterator[str]:
    """Yield a line for each masked file of `workdir`, and each unmounted search path entry."""
    masks = get_path_policy(workdir).get_masks()
    masked_paths = sorted(str(path) for path in masks if workdir.root in path.parents)
    for masked_path in masked_paths[:_MAX_LISTED_PATHS]:
        yield f"masked; to show it: {_format_allow_command(masked_path)}"
    if len(masked_paths) > _MAX_LISTED_PATHS:
        yield f"masked: {len(masked_paths) - _MAX_LISTED_PATHS} more files"
    entries = list_search_path_entries()
    if entries and (view := create_backend(settings).build_file_view(workdir)):
        for name, path in entries:
            if view.get_access(path.resolve()) is MountAccess.HIDDEN:
                yield f"in {name}, but not mounted; to show it: {_format_allow_command(str(path))}"


def _format_allow_command(path: str) -> str:
    # A command may have chosen the name, so its control characters must not reach a terminal.
    argument = shlex.quote(path) if path.isprintable() else ascii(path)
    return f"{os.environ.get('WORKBRIDGE_PROGRAM', 'workbridge')} allow {argument}"

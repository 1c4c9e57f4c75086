"""Decides whether an undo may write a path.

Agents cannot write a control file, such as git's config or a hook, yet undoing `rm -rf .git` must
restore them. So an undo restores a content that the owner's programs could have run already. It
refuses one that a command wrote and the guard then quarantined.
"""

import os
from collections.abc import Callable
from functools import partial

from workbridge.worker.history.checkout.states import Change, Kind, State, to_public_path
from workbridge.worker.history.models import UndoPolicy
from workbridge.worker.history.store.entries import ChangeLog


def is_permitted(
    policy: UndoPolicy,
    log: ChangeLog,
    step: Change,
    *,
    read_content: Callable[[State], bytes],
    is_removing_repository: bool,
) -> bool:
    """`step` leads from the state on disk to the target state."""
    path, current, target = step
    public_path = os.fsdecode(to_public_path(path))
    if not policy.can_write(public_path):
        return False
    if (is_removing_repository and not target.is_file) or not policy.is_control(public_path):
        return True
    if current.is_file and not log.was_written_by_operation(path, current):
        return False  # It is the owner's.
    if not target.is_file:
        return True
    if target.kind == Kind.FILE and policy.is_harmless(public_path, partial(read_content, target)):
        return True
    return log.has_outlasted_operations(path, target)

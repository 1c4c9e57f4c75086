"""The table of operation types: each type's pool, required permission and summary.

The gateway's admission and the worker both read it. A type that is missing here is refused.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from workbridge.protocol.claims import Claim, IsolationKey, Pool
from workbridge.protocol.link.command_io import COMMAND_IO_FEATURE
from workbridge.protocol.link.offer import Offer, Permission
from workbridge.protocol.tools import ChangeSelection, ExecuteCommand
from workbridge.protocol.work import Work

HISTORY_FEATURE = "history"
TRANSFERS_FEATURE = "transfers"
SEARCH_OPTIONS_FEATURE = "search_options"
_SEARCH_OPTIONS = ("regex", "ignore_case", "glob", "context_lines", "hidden", "binary")
_COMMAND_OPTIONS = ("env", "stdin", "stdin_base64", "open_stdin", "terminal", "await_reader")
_LIST_OPTIONS = ("glob", "depth", "hidden", "has_large_page")

# LibreChat puts these lines, which have no effect, before every program.
_PROGRAM_PREAMBLE = ': &\nwait "$!"\n'

# A single `job` command that only reads or cancels. Its arguments contain nothing that a shell
# would expand or execute, so a match cannot change a file and needs no lock.
_JOB_WATCH_COMMAND = re.compile(
    r"""[ \t\n]*job[ \t]+(wait|logs|list|cancel)"""
    r"""([ \t]+(['"]?)[\w-]+\3)*([ \t]+2>&1)?[ \t\n]*""",
    re.ASCII,
)


@dataclass(frozen=True, slots=True)
class OperationType:
    pool: Pool
    """The pool that it occupies, which also determines whether it takes its checkout's lock."""
    permission: Permission | None
    """What the worker's owner must allow. None if it is always allowed."""
    summarize: Callable[[Any], str]
    """Returns the text that identifies a request of this type in listings."""
    feature: str | None = None
    """The entry of `Offer.features` that it requires. None if every worker implements it."""
    option_features: Mapping[str, str] = field(default_factory=dict)
    """The feature that a request requires if it sets a field, by the field's Python name."""


def _summarize_path(request: Any) -> str:
    return request.path or "."


def _summarize_command(request: ExecuteCommand) -> str:
    return request.command.removeprefix(_PROGRAM_PREAMBLE)


def _summarize_selection(request: ChangeSelection) -> str:
    paths = ["--", *request.paths] if request.paths else []
    return " ".join([*["since"] * request.since, request.operation_id or "latest", *paths])


# By the value of `operation`. Programs and jobs are `execute_command`.
OPERATION_TYPES: dict[str, OperationType] = {
    "read_file": OperationType(Pool.READ, None, _summarize_path),
    "search_text": OperationType(
        Pool.READ,
        None,
        lambda request: request.query,
        option_features=dict.fromkeys(_SEARCH_OPTIONS, SEARCH_OPTIONS_FEATURE),
    ),
    "list_files": OperationType(
        Pool.READ,
        None,
        _summarize_path,
        option_features=dict.fromkeys(_LIST_OPTIONS, SEARCH_OPTIONS_FEATURE),
    ),
    "write_file": OperationType(Pool.WRITE, "writes", _summarize_path),
    "preview_edit": OperationType(Pool.READ, "writes", _summarize_path),
    "edit_file": OperationType(Pool.WRITE, "writes", _summarize_path),
    "import_file": OperationType(Pool.WRITE, "writes", _summarize_path),
    "execute_command": OperationType(
        Pool.COMMAND,
        "commands",
        _summarize_command,
        option_features=dict.fromkeys(_COMMAND_OPTIONS, COMMAND_IO_FEATURE),
    ),
    "read_bytes": OperationType(Pool.READ, None, _summarize_path, TRANSFERS_FEATURE),
    "write_bytes": OperationType(Pool.WRITE, "writes", _summarize_path, TRANSFERS_FEATURE),
    "list_changes": OperationType(Pool.READ, None, lambda _: ".", HISTORY_FEATURE),
    "diff": OperationType(Pool.READ, None, _summarize_selection, HISTORY_FEATURE),
    "undo": OperationType(Pool.WRITE, "writes", _summarize_selection, HISTORY_FEATURE),
}


def build_claim(work: Work) -> Claim:
    """Return the isolation key and the pool that `work` occupies while it runs."""
    pool = OPERATION_TYPES[work.operation].pool
    if isinstance(work, ExecuteCommand) and work.detached:
        pool = Pool.DETACHED
    # With `env`, PATH or BASH_ENV could make it run anything.
    elif (
        type(work) is ExecuteCommand and not work.env and _JOB_WATCH_COMMAND.fullmatch(work.command)
    ):
        pool = Pool.WATCH
    return Claim(IsolationKey.from_request(work), pool)


def summarize_work(work: Work) -> str:
    return OPERATION_TYPES[work.operation].summarize(work)


def find_missing_permission(operation: str, offer: Offer) -> Permission | None:
    """Return the permission that `operation` requires, if `offer` does not grant it."""
    permission = OPERATION_TYPES[operation].permission
    return permission if permission and not offer.is_permitted(permission) else None


def find_missing_feature(operation: str, offer: Offer) -> str | None:
    """Return the feature that `operation` requires, if `offer` does not list it."""
    feature = OPERATION_TYPES[operation].feature
    return feature if feature and feature not in offer.features else None


def find_missing_option_feature(work: Work, offer: Offer) -> str | None:
    """Return a feature that a field of `work` requires, if `offer` does not list it."""
    for name, feature in OPERATION_TYPES[work.operation].option_features.items():
        if feature not in offer.features and getattr(work, name):
            return feature
    return None


def list_offered_operations(offer: Offer) -> list[str]:
    """Return the operation types that the worker both implements and permits."""
    return [
        operation
        for operation in OPERATION_TYPES
        if not (find_missing_permission(operation, offer) or find_missing_feature(operation, offer))
    ]

"""Translates the TARGET of `allow` and `deny` into settings to change and requests to resolve."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from workbridge.protocol.control import Decide
from workbridge.state import SetupError
from workbridge.worker.approvals import REQUEST_ID, ApprovalKind, ApprovalRegistry, PendingRequest
from workbridge.worker.control.configuration import ListEntry
from workbridge.worker.network.destinations import DomainRule
from workbridge.worker.workdir import Workdir

_SETTING_NAMES: dict[ApprovalKind, str] = {
    "host": "allow_domain",
    "address": "allow_address",
    "port": "allow_host_port",
    "masked_file": "allow_read",
}


@dataclass
class Decision:
    kind: ApprovalKind
    """`masked_file` stands for any path to read or write."""
    target: str
    scope: str | None
    requests: list[PendingRequest]
    entries: dict[ListEntry, bool] = field(default_factory=dict)
    """True adds the entry to its setting, and False removes it."""


def plan_decision(
    request: Decide, approvals: ApprovalRegistry, workdirs: Mapping[str, Workdir]
) -> Decision:
    """Return what `request` changes. Raises `SetupError`."""
    decision = _identify_target(request, approvals, workdirs)
    kind, scope = decision.kind, decision.scope
    if request.is_writable and kind != "masked_file":
        raise SetupError(f"--write applies only to a path, not to {decision.target}.")
    if kind == "quarantined_change":
        return decision
    value = int(decision.target[1:]) if kind == "port" else decision.target
    name = "allow_write" if request.is_writable else _SETTING_NAMES[kind]
    decision.entries[ListEntry(scope, name, value)] = request.is_allowed
    if kind == "host":
        decision.entries[ListEntry(scope, "deny_domain", value)] = not request.is_allowed
    elif kind == "masked_file" and request.is_allowed:
        _check_path(Path(decision.target), workdirs, scope)
    elif kind == "masked_file":
        decision.entries[ListEntry(scope, "allow_write", value)] = False
    return decision


def _identify_target(
    request: Decide, approvals: ApprovalRegistry, workdirs: Mapping[str, Workdir]
) -> Decision:
    target, scope = request.target, request.workspace
    if not target or "\0" in target or "://" in target:
        raise _build_target_error(target)
    path = Path(os.path.abspath(os.path.join(request.cwd, os.path.expanduser(target))))
    is_id = REQUEST_ID.fullmatch(target)
    matches = approvals.find_requests(target, scope)
    if not matches and not is_id:
        matches = approvals.find_requests(str(path.parent.resolve() / path.name), scope)
    if matches:
        kind, target = matches[0].request.kind, matches[0].request.target
        if any(pending.request.kind != kind for pending in matches):
            request_ids = ", ".join(pending.id for pending in matches)
            raise SetupError(f"Several requests are for {target}; name one: {request_ids}.")
        if is_id or kind in ("masked_file", "quarantined_change"):
            scope = matches[0].request.workspace
        return Decision(kind, target, scope, matches)
    if is_id:
        raise SetupError(f"No request {target} is pending. `workbridge requests` lists them.")
    if target.startswith(":"):
        if not (target[1:].isascii() and target[1:].isdigit() and len(target) <= 6):
            raise _build_target_error(target)
        return Decision("port", target, scope, [])
    if "/" in target or target.startswith((".", "~")):
        containing_ids = (name for name in workdirs if path.is_relative_to(workdirs[name].root))
        return Decision("masked_file", str(path), scope or next(containing_ids, None), [])
    if os.path.lexists(path):
        raise SetupError(f"{target} could be a host or a path. Write ./{target} or {target}:PORT.")
    try:
        DomainRule.parse(target)
    except ValueError:
        raise _build_target_error(target) from None
    return Decision("host", target.lower(), scope, [])


def _check_path(path: Path, workdirs: Mapping[str, Workdir], scope: str | None) -> None:
    """Refuse a path that is missing, or that no setting may expose."""
    if not path.exists():
        raise SetupError(f"{path} does not exist.")
    real_path = path.resolve()
    for workspace_id, workdir in workdirs.items():
        if path != real_path and path.is_relative_to(workdir.root):
            raise SetupError(f"{path} is a symlink in a workspace. It leads to {real_path}.")
        if scope in (None, workspace_id) and any(map(real_path.is_relative_to, workdir.hidden)):
            raise SetupError(
                f"{path} is in another workspace, or in Workbridge's own state or settings. "
                f"It stays hidden from {workspace_id}."
            )


def _build_target_error(target: str) -> SetupError:
    return SetupError(
        f"{target!r} is not a request's id, a host (example.com, *.example.com, "
        "example.com:8443), :PORT or a path (./NAME)."
    )

"""Carries out the owner's requests. A change applies completely, or raises and changes nothing."""

import logging
import os
from collections.abc import Callable
from copy import deepcopy
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from workbridge import logs
from workbridge.protocol import control
from workbridge.protocol.control import ChangeReport
from workbridge.settings import flatten_settings
from workbridge.state import SetupError
from workbridge.worker.approvals import MAX_DIFF_LENGTH, PendingRequest
from workbridge.worker.control.configuration import (
    ListEntry,
    UnsavedChanges,
    WorkerConfiguration,
    normalize_entry,
    resolve_argument,
)
from workbridge.worker.control.decisions import Decision, plan_decision
from workbridge.worker.control.settings_file import SettingsFile
from workbridge.worker.network.destinations import Destination
from workbridge.worker.network.policy import NetworkPolicy
from workbridge.worker.service import Worker
from workbridge.worker.settings import WorkerSettings
from workbridge.worker.workspaces.roots import resolve_roots

# How long after a watching client's poll the owner still counts as watching.
_WATCH_SECONDS = 5.0
_UNSAVED_NOTE = "This lasts until the worker stops."


class Controller:
    """Its methods raise `SetupError` with a message for the owner."""

    def __init__(self, worker: Worker, configuration: WorkerConfiguration, url: str) -> None:
        self.worker = worker
        self.is_ready = False
        self.on_change: list[Callable[[], None]] = []
        """Called after each change of the settings."""
        self._configuration = configuration
        self._url = url
        self._changes = UnsavedChanges()

    def get_status(self) -> control.ControlStatus:
        workspaces = []
        for workspace_id, root in self._get_roots().items():
            settings = self.worker.settings.get_workspace_settings(workspace_id)
            is_read_only = not (
                settings.allow_workspace_writes or settings.allow_workspace_commands
            )
            directory = escape_surrogates(str(root))
            workspaces.append(control.ServedWorkspace(workspace_id, directory, is_read_only))
        return control.ControlStatus(
            pid=os.getpid(),
            worker_id=self._configuration.worker_id,
            url=self._url,
            is_ready=self.is_ready,
            settings_file=escape_surrogates(str(self._configuration.settings_path)),
            workspaces=workspaces,
        )

    def list_requests(self, request: control.ListRequests) -> control.ApprovalRequestList:
        self._check_workspace(request.workspace)
        approvals = self.worker.approvals
        if request.is_watching:
            approvals.watch_for(_WATCH_SECONDS)
        documents = list(map(build_request_document, approvals.list_requests(request.workspace)))
        return control.ApprovalRequestList(documents, approvals.evicted_count)

    async def decide(self, request: control.Decide) -> ChangeReport:
        """Allow or deny `request.target`."""
        self._check_workspace(request.workspace)
        decision = plan_decision(request, self.worker.approvals, self.worker.workspaces.workdirs)
        verb = "Allowed" if request.is_allowed else "Denied"
        audience = f"workspace {decision.scope}" if decision.scope else "every workspace"
        messages = [f"{verb} {decision.target} for {audience}."]
        if decision.entries:
            messages += self._apply_decision(decision, request)
        for pending in decision.requests:
            await self.worker.approvals.resolve(pending, is_allowed=request.is_allowed)
        logs.log_event(
            "approval_decided",
            allowed=request.is_allowed,
            target=decision.target,
            workspace=decision.scope,
        )
        return ChangeReport(messages)

    def add_workspace(self, request: control.AddWorkspace) -> ChangeReport:
        file, changes = self._begin_change()
        roots = {name: root for name, root in self._get_roots().items() if root.is_dir()}
        root = resolve_argument(request.argument)
        if root not in roots.values():
            served = (f"{name}={served_root}" for name, served_root in roots.items())
            roots = self._configuration.resolve_arguments([*served, request.argument])
        workspace_id = next(name for name in roots if roots[name] == root)
        changes.removed_roots.discard(root)
        if request.should_save:
            file.bind_table(workspace_id, root)
            file.add_entry(workspace_id, "served_by", self._configuration.worker_id)
        else:
            changes.added_workspaces.append(f"{workspace_id}={root}")
        self._commit_change(file, changes, self._build_settings(file, changes))
        note = _describe_saving(file) if request.should_save else [_UNSAVED_NOTE]
        return ChangeReport([f"Serving {root} as {workspace_id}.", *note])

    def remove_workspace(self, request: control.RemoveWorkspace) -> ChangeReport:
        """Stop serving a workspace. Its running operations continue, and its approvals stay."""
        workspace_id, worker_id = request.workspace, self._configuration.worker_id
        self._check_workspace(workspace_id)
        roots = self._get_roots()
        if len(roots) == 1:
            raise SetupError(f"{workspace_id} is the only workspace. Use `workbridge down`.")
        root = roots[workspace_id]
        file, changes = self._begin_change()
        changes.entries = {
            entry: is_added
            for entry, is_added in changes.entries.items()
            if entry.scope != workspace_id
        }
        changes.added_workspaces = [
            entry for entry in changes.added_workspaces if resolve_argument(entry) != root
        ]
        if request.should_save:
            file.remove_entries(None, "workspace", lambda entry: resolve_argument(entry) == root)
            if file.has_table_for(workspace_id, root):
                file.remove_entries(workspace_id, "served_by", lambda entry: entry == worker_id)
        messages = [f"Removed {workspace_id}. Its files are unchanged.", *_describe_saving(file)]
        settings = self._build_settings(file, changes)
        if root in resolve_roots(settings, worker_id).values():  # Another setting names it.
            changes.removed_roots.add(root)
            settings = self._build_settings(file, changes)
            messages.append(_UNSAVED_NOTE)
        self._commit_change(file, changes, settings)
        return ChangeReport(messages)

    def reload(self) -> ChangeReport:
        """Apply the settings file as it is now."""
        try:
            file, changes = self._begin_change()
            restart_flags = self._commit_change(file, changes, self._build_settings(file, changes))
        except SetupError as error:
            logs.log_event("reload_refused", logging.ERROR, cause=error)
            raise
        logs.log_event("reloaded", workspaces=len(self._get_roots()))
        notes = [f"A change of {flag} needs a restart." for flag in restart_flags]
        return ChangeReport([f"Reloaded {file.path}.", *notes])

    def _apply_decision(self, decision: Decision, request: control.Decide) -> list[str]:
        file, changes = self._begin_change()
        for entry, is_added in decision.entries.items():
            # This decision supersedes the earlier ones that it covers.
            changes.entries = {
                other: is_other_added
                for other, is_other_added in changes.entries.items()
                if other[1:] != entry[1:] or entry.scope not in (None, other.scope)
            }
            if not request.should_save:
                changes.entries[entry] = is_added
            elif is_added:
                if entry.scope:
                    file.bind_table(entry.scope, self._get_roots()[entry.scope])
                file.add_entry(*entry)
            else:
                self._remove_saved_entry(file, entry)
        settings = self._build_settings(file, changes)
        messages = _describe_saving(file) if request.should_save else [_UNSAVED_NOTE]
        if decision.kind == "host":
            if request.is_allowed:
                _check_host_is_not_denied(decision, settings)
        elif request.is_allowed:
            if not all(_has_entry(settings, entry) for entry in decision.entries):
                raise SetupError(f"{decision.target} is denied for every workspace; omit -w.")
        elif remaining := [entry for entry in decision.entries if _has_entry(settings, entry)]:
            if decision.scope:
                raise SetupError(f"{decision.target} is allowed for every workspace; omit -w.")
            changes.entries |= dict.fromkeys(remaining, False)
            settings = self._build_settings(file, changes)
            messages.append("A flag allows it, so it is denied only until the worker stops.")
        elif not (decision.requests or file.is_modified or settings != self.worker.settings):
            raise SetupError(f"No request or setting names {decision.target}; nothing changed.")
        self._commit_change(file, changes, settings)
        return messages

    def _remove_saved_entry(self, file: SettingsFile, entry: ListEntry) -> None:
        scopes: list[str | None] = [None, *file.list_workspace_ids()]
        if entry.scope:
            is_own_table = file.has_table_for(entry.scope, self._get_roots()[entry.scope])
            scopes = [entry.scope] if is_own_table else []
        for scope in scopes:
            file.remove_entries(scope, entry.name, partial(_is_entry, entry))

    def _begin_change(self) -> tuple[SettingsFile, UnsavedChanges]:
        return self._configuration.read_file(), deepcopy(self._changes)

    def _build_settings(self, file: SettingsFile, changes: UnsavedChanges) -> WorkerSettings:
        return self._configuration.build_settings(file, changes, self._get_roots().values())

    def _commit_change(
        self, file: SettingsFile, changes: UnsavedChanges, settings: WorkerSettings
    ) -> list[str]:
        """Apply `settings` and save `file`. Return the changed flags that need a restart."""
        restart_flags = self.worker.reload(settings, before_commit=file.save)
        self._changes = changes
        for callback in self.on_change:
            callback()
        return restart_flags

    def _get_roots(self) -> dict[str, Path]:
        return {name: workdir.root for name, workdir in self.worker.workspaces.workdirs.items()}

    def _check_workspace(self, workspace_id: str | None) -> None:
        if workspace_id is not None and workspace_id not in (roots := self._get_roots()):
            raise SetupError(f"No workspace {workspace_id}. The worker serves: {', '.join(roots)}.")


def build_request_document(pending: PendingRequest) -> control.ApprovalRequestDocument:
    request, diff = pending.request, pending.request.diff
    if diff and len(diff) > MAX_DIFF_LENGTH:
        omitted_count = len(diff) - MAX_DIFF_LENGTH
        diff = f"{diff[:MAX_DIFF_LENGTH]}\n[{omitted_count} more characters are not shown]\n"
    return control.ApprovalRequestDocument(
        id=pending.id,
        kind=request.kind,
        workspace_id=request.workspace,
        target=escape_surrogates(request.target),
        count=pending.submission_count,
        waiting=pending.waiter_count > 0,
        last_requested_at=datetime.fromtimestamp(pending.last_submitted_at, UTC),
        diff=diff and escape_surrogates(diff),
    )


def escape_surrogates(text: str) -> str:
    """Make `text` encodable as JSON. A file name that is not UTF-8 contains surrogates."""
    return text.encode(errors="backslashreplace").decode()


def _describe_saving(file: SettingsFile) -> list[str]:
    return [f"Saved in {file.path}."] if file.is_modified else []


def _is_entry(entry: ListEntry, value: object) -> bool:
    return bool(normalize_entry(entry.name, value) == entry.value)


def _has_entry(settings: WorkerSettings, entry: ListEntry) -> bool:
    values = flatten_settings(settings.get_workspace_settings(entry.scope))
    return any(_is_entry(entry, value) for value in values[entry.name])


def _check_host_is_not_denied(decision: Decision, settings: WorkerSettings) -> None:
    if decision.target.startswith("*"):
        return
    policy = NetworkPolicy(settings.get_workspace_settings(decision.scope).network_settings)
    if rule := policy.find_deny_rule(Destination.parse(decision.target, 443)):
        raise SetupError(
            f"--deny-domain {rule} takes precedence. Remove it, or run: workbridge allow '{rule}'"
        )

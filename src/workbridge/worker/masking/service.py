"""Keeps each workdir's `MaskedFiles` current, and tells the owner's changes from operations'.

The kernel does not report who wrote a file. A change belongs to an operation if one was running,
except that a detached command, which may run for days beside the owner's editor, is credited only
with the changes of a short run that no other operation overlapped.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from workbridge.protocol.errors import Failure
from workbridge.threads import ThreadUnavailableError, run_in_thread
from workbridge.worker.approvals import ApprovalRegistry, ApprovalRequest
from workbridge.worker.masking.index import Author, SecretIndex
from workbridge.worker.path_policy import MaskedFileError, get_path_policy
from workbridge.worker.sandbox.settings import SandboxSettings, expand_paths
from workbridge.worker.workdir import MaskedFiles, MaskRules, Workdir

_SHORT_RUN_SECONDS = 60
# Each has an inotify instance, of which a user has 128 by default.
MAX_WATCHED_CONVERSATIONS = 16


@dataclass
class _Checkout:
    index: SecretIndex
    denied_globs: tuple[str, ...]
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    writer_count: int = 0
    """The number of running operations that can write, except detached commands."""
    is_stale: bool = True
    """Whether the last update failed, or none has run."""
    is_conversation: bool = False
    last_used_at: float = 0.0


class MaskingService:
    def __init__(self, directory: Path, approvals: ApprovalRegistry) -> None:
        """`directory` stores what must survive a restart."""
        self._directory = directory
        self._approvals = approvals
        self._checkouts: dict[Path, _Checkout] = {}
        self._masked_files: dict[Path, MaskedFiles] = {}

    def attach_rules(self, workspace: Workdir, settings: SandboxSettings) -> Workdir:
        """Return `workspace` with the masking that `settings` select."""
        allowed_paths = expand_paths((*settings.allow_read, *settings.allow_write))
        real_paths = (path.parent.resolve() / path.name for path in allowed_paths)
        rules = MaskRules(settings.deny_read, tuple(real_paths))
        masked_files = self._masked_files.setdefault(workspace.root, MaskedFiles())
        return replace(workspace, mask_rules=rules, masked_files=masked_files)

    async def refresh(self, workdir: Workdir) -> None:
        """Find the secrets that have appeared in `workdir`. Raises `Failure`."""
        if checkout := self._get_checkout(workdir):
            await self._update(workdir, checkout, "operation" if checkout.writer_count else "owner")

    @asynccontextmanager
    async def track_operation(
        self, workdir: Workdir, *, can_write: bool, is_detached: bool = False
    ) -> AsyncIterator[None]:
        """Run an operation inside this block. A masked file that it asks for becomes a request."""
        await self.refresh(workdir)
        checkout = self._get_checkout(workdir) if can_write else None
        started_at = time.monotonic()
        if checkout and not is_detached:
            checkout.writer_count += 1
        try:
            yield
        except MaskedFileError as error:
            request = ApprovalRequest(
                kind="masked_file", workspace=workdir.key.workspace, target=str(error.path)
            )
            self._approvals.submit(request)
            raise
        finally:
            try:
                if checkout and (not is_detached or self._is_short_run(checkout, started_at)):
                    with suppress(Failure, ThreadUnavailableError):  # The result must not be lost.
                        await self._update(workdir, checkout, "operation")
            finally:
                if checkout and not is_detached:
                    checkout.writer_count -= 1

    def close_unused(self, workspaces: Mapping[str, Workdir]) -> None:
        """Stop watching the checkouts that are idle, except `workspaces`."""
        roots = {workdir.root for workdir in workspaces.values()}
        self._close_idle(self._checkouts.keys() - roots)

    def _close_idle(self, roots: Iterable[Path]) -> None:
        for root in roots:
            if not (checkout := self._checkouts[root]).writer_count and not checkout.lock.locked():
                self._checkouts.pop(root).index.scanner.close()

    def _limit_conversations(self) -> None:
        """Stop watching the least recently used conversation worktrees, so that one more fits."""
        roots = [root for root, checkout in self._checkouts.items() if checkout.is_conversation]
        roots.sort(key=lambda root: self._checkouts[root].last_used_at, reverse=True)
        self._close_idle(roots[MAX_WATCHED_CONVERSATIONS - 1 :])

    def _is_short_run(self, checkout: _Checkout, started_at: float) -> bool:
        """Whether a detached command is credited with the changes in `checkout`."""
        is_watched = any(checkout is other for other in self._checkouts.values())
        return is_watched and time.monotonic() - started_at < _SHORT_RUN_SECONDS

    def _get_checkout(self, workdir: Workdir) -> _Checkout | None:
        denied_globs = workdir.mask_rules.denied_globs
        if workdir.key.instance and not denied_globs:
            return None  # A conversation worktree is a clone, without the owner's ignored files.
        checkout = self._checkouts.get(root := workdir.parent_checkout or workdir.root)
        if checkout and checkout.is_conversation:
            checkout.last_used_at = time.monotonic()
        if checkout and (checkout.denied_globs == denied_globs or checkout.lock.locked()):
            return checkout
        workdir = replace(workdir, root=root, parent_checkout=None)
        record_file = self._directory / hashlib.sha256(bytes(workdir.root)).hexdigest()
        index = SecretIndex(workdir.root, get_path_policy(workdir), record_file)
        if not checkout:
            checkout = _Checkout(index, denied_globs, last_used_at=time.monotonic())
            if workdir.key.instance:
                checkout.is_conversation = True
                self._limit_conversations()
            return self._checkouts.setdefault(root, checkout)
        checkout.index.scanner.close()
        checkout.index, checkout.denied_globs, checkout.is_stale = index, denied_globs, True
        return checkout

    async def _update(self, workdir: Workdir, checkout: _Checkout, author: Author) -> None:
        if not (
            checkout.lock.locked() or checkout.is_stale or checkout.index.scanner.is_scan_needed()
        ):
            return
        async with checkout.lock:
            index = checkout.index
            if not (index.scanner.is_scan_needed() or checkout.is_stale):
                return
            # After a failure, or at first, the changes may be older than any running operation.
            author = "owner" if checkout.is_stale else author
            checkout.is_stale = True
            try:
                await run_in_thread(partial(index.update, author))
            except ThreadUnavailableError:
                raise
            except OSError as error:
                message = f"The workspace cannot be searched for secret files: {error.strerror}"
                raise Failure("COMMAND_UNAVAILABLE", message) from error
            checkout.is_stale = False
            root = workdir.parent_checkout or workdir.root
            workdir.masked_files.replace_files(root, index.masks, index.deleted_secrets)

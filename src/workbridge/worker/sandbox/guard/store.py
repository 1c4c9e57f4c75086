"""The guard's record of one checkout, in a directory that no command can reach.

state.json     what the owner has had or approved, and the quarantined changes
contents/      file contents, by digest
busy           exists while operations run; at a start, it means that the worker crashed
shadow/        the private git files, which sandboxes mount
"""

import hashlib
import json
from pathlib import Path

import msgspec

from workbridge.protocol.claims import IsolationKey
from workbridge.state import make_private_directory, release_reserve_if_full, write_private_file
from workbridge.worker.sandbox.git.config import ConfigEntry
from workbridge.worker.sandbox.guard.files import FileContent, replace_file
from workbridge.worker.workdir import Workdir

BUSY_MARKER = "busy"
_STATE_FILE = "state.json"


def build_approval_key(*parts: str) -> str:
    """Identify a content by its use, such as a file's name and digest, or a config entry."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


class QuarantinedChange(msgspec.Struct):
    digest: str
    approval_keys: list[str]
    entries: list[ConfigEntry] | None = None
    """For a git config, the entries that were removed. Otherwise the whole file was."""

    def describe(self) -> str:
        """Return the predicate of a sentence whose subject is the file."""
        keys = ", ".join(dict.fromkeys(key for key, _ in self.entries or ()))
        subject = f"the change to {keys[:200]}" if keys else "its new content"
        return (
            f"can make the owner's programs run code outside the sandbox, so {subject} is "
            "quarantined until the owner approves it (`workbridge requests`)"
        )


class GuardState(msgspec.Struct):
    key: IsolationKey | None = None
    root: str = ""
    hidden_paths: list[str] = []
    accepted: dict[str, str] = {}
    """The digest of each auto-run file's present content, by path."""
    approved_keys: set[str] = set()
    rejected_keys: set[str] = set()
    """Contents that have been quarantined. No commit and no undo makes one of them approved."""
    quarantined: dict[str, QuarantinedChange] = {}
    refs: dict[str, dict[str, str]] = {}
    """The commit of each ref, by common directory."""
    owner_refs: dict[str, dict[str, str]] = {}
    """Likewise, the commit that each ref had when the owner last moved it."""
    is_config_exposed: bool = False
    """Whether a command may be able to write the real config, although it is shadowed."""
    shadowed_paths: list[str] = []
    shadow_bases: dict[str, tuple[str, str]] = {}
    """The digests of each real and private file at their last merge, by name in `shadow/`."""


class GuardStore:
    def __init__(self, directory: Path) -> None:
        self._state_file = directory / _STATE_FILE
        self._contents = directory / "contents"
        make_private_directory(self._contents)
        self.is_new = not self._state_file.exists()
        self.state = GuardState() if self.is_new else _read_state(self._state_file)
        self._saved_text = _encode_state(self.state)

    def put_content(self, content: FileContent) -> str:
        """Store `content` and return its digest."""
        digest = content.digest
        if not self.get_content(digest):
            release_reserve_if_full()  # Filling the disk must not prevent a quarantine.
            replace_file(self._contents / digest, FileContent(0o100644, b"%o %b" % content))
        return digest

    def get_content(self, digest: str | None) -> FileContent | None:
        """Return None if there is no `digest`, or if a power failure has lost its content."""
        if not digest or not (self._contents / digest).exists():
            return None
        stored_bytes = (self._contents / digest).read_bytes()
        if hashlib.sha256(stored_bytes).hexdigest() != digest:
            return None
        mode, _, data = stored_bytes.partition(b" ")
        return FileContent(int(mode, 8), data)

    def record_change(self, path: Path, content: FileContent, change: QuarantinedChange) -> None:
        """Save `change` and its `content`, so that the caller can remove them from `path`."""
        change.digest = self.put_content(content)
        pending = self.state.quarantined.get(str(path))
        if pending and pending.entries and change.entries:
            change.entries = list(dict.fromkeys([*pending.entries, *change.entries]))
            change.approval_keys = [build_approval_key(*entry) for entry in change.entries]
        self.state.quarantined[str(path)] = change
        self.state.rejected_keys.update(change.approval_keys)
        self.save()

    def save(self) -> None:
        text = _encode_state(self.state)
        if self.is_new or text != self._saved_text:
            write_private_file(self._state_file, text)
            self._saved_text, self.is_new = text, False

    def delete_unused_contents(self) -> None:
        used_digests = {
            *self.state.accepted.values(),
            *(change.digest for change in self.state.quarantined.values()),
            *(digest for digests in self.state.shadow_bases.values() for digest in digests),
        }
        for path in self._contents.iterdir():
            if path.name not in used_digests:
                path.unlink()


def find_unfinished_checkout(directory: Path) -> Workdir | None:
    """Return the checkout of the store in `directory` if it needs a review or has requests."""
    if not (directory / _STATE_FILE).exists():
        return None
    state = _read_state(directory / _STATE_FILE)
    is_unfinished = state.quarantined or (directory / BUSY_MARKER).exists()
    if not (is_unfinished and state.key and Path(state.root).is_dir()):
        return None
    return Workdir(state.key, Path(state.root), "", hidden=tuple(map(Path, state.hidden_paths)))


def _encode_state(state: GuardState) -> str:
    """Unlike msgspec's, the standard library's JSON can represent a path that is not UTF-8."""
    return json.dumps(msgspec.to_builtins(state, order="deterministic"))


def _read_state(path: Path) -> GuardState:
    """Raises `OSError` if `path` is damaged. Starting afresh would approve what is on disk."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), GuardState)
    except (ValueError, msgspec.ValidationError) as error:
        raise OSError(
            f"{path} is damaged ({error}). Deleting it approves the checkout's present auto-run "
            "files, and discards its quarantined changes"
        ) from None

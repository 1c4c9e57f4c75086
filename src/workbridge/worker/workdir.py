"""The directory in which an operation runs, with the paths that it may not read or write."""

import os
import shlex
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from workbridge.protocol.claims import IsolationKey


class MaskRules(NamedTuple):
    """The owner's exceptions to the masking of secret files."""

    denied_globs: tuple[str, ...] = ()
    allowed_paths: tuple[Path, ...] = ()


class MaskedFiles:
    """The secrets in a workspace and its worktrees, before `MaskRules.allowed_paths` apply.

    Its attributes are replaced, never modified, so any thread may read them.
    """

    def __init__(self) -> None:
        self.masks: Mapping[Path, bytes] = {}
        """The text that commands read in place of each file, by absolute path."""
        self.deleted_paths: frozenset[Path] = frozenset()
        """Former secrets, whose contents history still has."""

    def replace_files(
        self, root: Path, masks: Mapping[Path, bytes], deleted_paths: Iterable[Path]
    ) -> None:
        """Replace the `masks` under `root`. The attribute keeps its identity if none differs."""
        kept = {path: text for path, text in self.masks.items() if root not in path.parents}
        if (new_masks := {**kept, **masks}) != self.masks:
            self.masks = new_masks
        self.deleted_paths = self.deleted_paths.union(deleted_paths)


_NO_RULES, _NO_MASKED_FILES = MaskRules(), MaskedFiles()


@dataclass(frozen=True)
class Workdir:
    """A workspace, a conversation worktree or a lane. Every path is absolute and has no symlink."""

    key: IsolationKey
    """Identifies its lock, and its private /tmp and loopback."""
    root: Path
    home: str
    """The name of its private HOME directory. Workdirs with the same name share one."""
    parent_checkout: Path | None = None
    """For a lane, the checkout whose `.git` it shares."""
    hidden: tuple[Path, ...] = ()
    """Never readable, even beneath `root`: Workbridge's state and settings, other workspaces."""
    read_only: tuple[Path, ...] = ()
    """Never writable, even beneath `root`: the code that the worker itself runs."""
    writable: tuple[Path, ...] = ()
    """Directories besides `root` that commands may write."""
    writable_elsewhere: tuple[Path, ...] = ()
    """Paths that only some workspaces may write. No symlink in them is trusted."""
    mask_rules: MaskRules = _NO_RULES
    masked_files: MaskedFiles = _NO_MASKED_FILES
    """Shared with the workspace's other workdirs. The default is always empty."""
    source_checkout: Path | None = None
    """For a conversation worktree, the workspace of which it is a clone."""
    borrowed_directories: frozenset[Path] = frozenset()
    """The object directories outside the checkout that the owner's git alternates name."""


def describe_locked_directory(*paths: Path) -> str | None:
    """Return the cause and the fix if one of `paths`, or an ancestor, cannot be entered."""
    for directory in [*(*reversed(path.parents), path) for path in paths]:
        with suppress(OSError):
            mode = os.lstat(directory).st_mode
            if stat.S_ISDIR(mode) and not mode & stat.S_IXUSR:
                return (
                    f"The directory {directory} has mode {stat.S_IMODE(mode):03o}, so nothing can "
                    "enter it. Its owner can fix that, outside Workbridge, with: "
                    f"chmod -R u+rwX {shlex.quote(str(directory))}"
                )
    return None

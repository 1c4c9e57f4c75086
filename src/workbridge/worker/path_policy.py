"""Decides which paths of a `Workdir` are hidden, masked, read-only, or controls of git.

The file tools, the sandbox's mounts and the guard enforce these rules by different means. All
take the rules from this module, so that none can permit what another forbids.

A `path` of type `str` is relative to the workdir's root and contains no symlink. Its components are
compared as the most lenient filesystem compares them, since `.GIT/Config` may be `.git/config`.
"""

import glob
import os
import re
import shlex
import unicodedata
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path

from workbridge.protocol.errors import Failure
from workbridge.worker.workdir import Workdir

# The git controls: entries of a git directory that contain or point to programs which the
# owner's git runs, outside any sandbox.
GIT_HOOKS = "hooks"
GIT_CONFIG = "config"
GIT_WORKTREE_CONFIG = "config.worktree"
GIT_COMMONDIR = "commondir"
GIT_GITDIR = "gitdir"
_GIT_CONTROLS = frozenset({GIT_HOOKS, GIT_CONFIG, GIT_WORKTREE_CONFIG, GIT_COMMONDIR, GIT_GITDIR})

LANE_WRITABLE_GIT_PATHS = ("objects", "refs", "logs/refs", "lfs")
"""The directories of the parent checkout's `.git` that a lane must write in order to commit."""

_HFS_IGNORED_CODE_POINTS = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


class MaskedFileError(Failure):
    """A file tool was given a masked file. `path` is absolute."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            "INVALID_PATH",
            "That file is masked, as it may hold secrets. The machine's owner can show it with: "
            f"workbridge allow {shlex.quote(str(path))}",
        )
        self.path = path


class PathPolicy:
    """The access rules of one workdir. It does no I/O. `get_path_policy` caches instances."""

    def __init__(self, workdir: Workdir) -> None:
        root = workdir.root
        self.hidden_paths = workdir.hidden
        """Absolute paths, inside or outside the root, that are neither readable nor writable."""
        self.read_only_paths = workdir.read_only
        """Absolute paths, inside or outside the root, that are not writable."""
        self.relative_hidden_paths = _get_relative_paths(root, self.hidden_paths)
        """The `hidden_paths` that are under the root, relative to it."""
        self._hidden_prefixes = tuple(map(_build_prefix, self.relative_hidden_paths))
        self._read_only_prefixes = tuple(
            map(_build_prefix, _get_relative_paths(root, self.read_only_paths))
        )
        self._is_root_read_only = any(map(root.is_relative_to, self.read_only_paths))
        self._root = root
        self._masked_files = workdir.masked_files
        self.denied_globs = tuple(map(os.path.expanduser, workdir.mask_rules.denied_globs))
        """The values of `--deny-read`."""
        self._denied_pattern = _compile_globs(root, self.denied_globs)
        # To allow a directory above a workspace is not to allow the secrets in it.
        workspace_root = workdir.parent_checkout or root
        self._allowed_paths = set(workdir.mask_rules.allowed_paths) - set(workspace_root.parents)
        self._masked_paths_cache: tuple[Mapping[Path, bytes], dict[str, Path]] = ({}, {})

    def is_readable(self, path: str) -> bool:
        """Whether `path` may be read, listed and searched."""
        return not (self._is_hidden(path) or self._find_masked_path(path))

    def was_masked(self, path: str) -> bool:
        """Whether `path` was a secret that the owner has deleted, and has not allowed."""
        deleted_paths = self._masked_files.deleted_paths
        return bool(deleted_paths) and (
            self._root / path in deleted_paths and not self.is_allowed(self._root / path)
        )

    def get_masks(self) -> dict[Path, bytes]:
        """Return the text that commands read in place of each masked file, by absolute path."""
        masks = self._masked_files.masks
        return {path: text for path, text in masks.items() if not self.is_allowed(path)}

    def is_denied(self, absolute_path: str) -> bool:
        """Whether `--deny-read` matches `absolute_path` or one of its ancestors."""
        return bool(self._denied_pattern and self._denied_pattern.match(absolute_path))

    def is_allowed(self, absolute_path: Path) -> bool:
        """Whether the owner has exempted `absolute_path` from masking."""
        return not self._allowed_paths.isdisjoint((absolute_path, *absolute_path.parents))

    def _is_hidden(self, path: str) -> bool:
        return bool(self._hidden_prefixes) and _build_prefix(path).startswith(self._hidden_prefixes)

    def _find_masked_path(self, path: str) -> Path | None:
        """Return the absolute path of the masked file that `path` names, if it does."""
        if self._denied_pattern:
            absolute_path = self._root / path
            if self.is_denied(str(absolute_path)) and not self.is_allowed(absolute_path):
                return absolute_path
        if not (masks := self._masked_files.masks):
            return None
        cached_masks, masked_paths = self._masked_paths_cache
        if cached_masks is not masks:
            masked_paths = {
                _normalize_path(str(masked_path.relative_to(self._root))): masked_path
                for masked_path in masks
                if self._root in masked_path.parents and not self.is_allowed(masked_path)
            }
            self._masked_paths_cache = masks, masked_paths
        return masked_paths.get(_normalize_path(path))

    def is_read_only(self, path: str) -> bool:
        """Whether `path` is within one of `read_only_paths`."""
        return self._is_root_read_only or _build_prefix(path).startswith(self._read_only_prefixes)

    def is_writable(self, path: str) -> bool:
        """Whether `path` may be created or replaced, judging by its name.

        A writer must also call `check_directory_entry` for each component of `path`.
        """
        try:
            self.check_writable(path)
        except Failure:
            return False
        return True

    def check_readable(self, path: str) -> None:
        """Raise `INVALID_PATH` unless `is_readable(path)`."""
        if self._is_hidden(path):
            raise Failure("INVALID_PATH", "That path contains Workbridge's own state or settings")
        if masked_path := self._find_masked_path(path):
            raise MaskedFileError(masked_path)

    def check_writable(self, path: str) -> None:
        """Raise `INVALID_PATH`, with the reason, unless `is_writable(path)`."""
        self.check_readable(path)
        if self.is_read_only(path):
            raise Failure("INVALID_PATH", "That path contains code that the worker itself runs")
        if is_git_control_path(path):
            raise _build_git_control_error()

    @staticmethod
    def check_directory_entry(name: str, has_sibling: Callable[[str], object]) -> None:
        """Raise `INVALID_PATH` if the entry `name` is a control of a git directory.

        A `.git` file or symlink can make any directory a git directory, so one is recognized by
        its entries: `has_sibling` reports whether the directory of `name` has a given entry.
        """
        if (
            _normalize_path(name) in _GIT_CONTROLS
            and has_sibling("HEAD")
            and (has_sibling("refs") or has_sibling(GIT_COMMONDIR))
        ):
            raise _build_git_control_error()


@lru_cache(maxsize=256)
def get_path_policy(workdir: Workdir) -> PathPolicy:
    return PathPolicy(workdir)


def _compile_globs(root: Path, globs: tuple[str, ...]) -> re.Pattern[str] | None:
    """As in `.gitignore`, a pattern without a slash matches at any depth under `root`."""
    expressions = []
    for pattern in (pattern.rstrip("/") for pattern in globs):
        relative = pattern.removeprefix("./") if "/" in pattern else f"**/{pattern}"
        absolute = os.path.join(glob.escape(str(root)), relative)
        for variant in absolute, f"{absolute}/**":
            expressions.append(glob.translate(variant, recursive=True, include_hidden=True))
    return re.compile("|".join(expressions), re.IGNORECASE) if expressions else None


def _get_relative_paths(root: Path, paths: tuple[Path, ...]) -> tuple[str, ...]:
    return tuple(str(path.relative_to(root)) for path in paths if root in path.parents)


def _normalize_path(path: str) -> str:
    """Return a form of `path` that is equal for all spellings that a filesystem may equate."""
    folded = unicodedata.normalize("NFD", _HFS_IGNORED_CODE_POINTS.sub("", path)).casefold()
    # FAT and NTFS ignore trailing dots and spaces.
    return "/".join(name.rstrip(". ") or name for name in folded.split("/"))


def _build_prefix(path: str) -> str:
    """The trailing slash makes `str.startswith` compare whole components."""
    return _normalize_path(path) + "/"


def is_git_control_path(path: str) -> bool:
    """Whether `path` is a `.git` file, or a control of any repository, submodule or worktree."""
    names = _normalize_path(path).split("/")
    for index, name in enumerate(names):
        if name in (".git", "git~1"):  # the second is the 8.3 short name on FAT and NTFS
            inner_names = names[index + 1 :]
            if not inner_names or inner_names[0] in _GIT_CONTROLS:
                return True
            # A submodule's name may contain slashes, so its controls may be at any depth.
            is_nested = inner_names[0] in ("modules", "worktrees")
            if is_nested and _GIT_CONTROLS.intersection(inner_names[2:]):
                return True
    return False


def _build_git_control_error() -> Failure:
    return Failure(
        "INVALID_PATH",
        "Git's hooks and configuration are not writable: the owner's git would run their content",
    )

"""Which directories git ignores, according to the recorded rule files (gitignore(5)).

Ignored files are recorded, so only directories are ever matched. Wildcards are matched by
fnmatch(3): a regular expression built from a hostile pattern could backtrack for hours.
"""

import ctypes
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from workbridge.worker.history.checkout.git_files import parse_git_path, parse_index
from workbridge.worker.history.checkout.states import (
    LANES_DIRECTORY,
    Kind,
    State,
    get_lane,
    iterate_ancestors,
    join_path,
    split_path,
)

RULE_FILE_NAMES = (b".gitignore", b".git", b"exclude", b"index")
_MAX_RULE_FILE_BYTES = 2**20
_LINE = re.compile(rb"(?:\\.|[^\\ ]| +(?=[^ ]))*", re.DOTALL)  # Stops at trailing spaces.
_MAX_CACHED_DIRECTORIES = 50_000
_fnmatch = ctypes.PyDLL(None).fnmatch  # PyDLL keeps the GIL, which is faster for short calls.


class _Pattern(NamedTuple):
    is_negated: bool
    is_anchored: bool
    segments: list[bytes]
    suffix: bytes
    """The literal end of the last segment. Comparing it first avoids most calls of `is_match`."""

    def is_match(self, names: list[bytes]) -> bool:
        if not self.is_anchored:
            return not _fnmatch(self.segments[0], names[-1], 0)
        positions = {0}
        for segment in self.segments:
            if segment == b"**":
                positions = set(range(min(positions), len(names) + 1))
            else:
                positions = {
                    index + 1
                    for index in positions
                    if index < len(names) and not _fnmatch(segment, names[index], 0)
                }
            if not positions:
                return False
        return len(names) in positions


def _parse_patterns(data: bytes) -> list[_Pattern]:
    """Return the patterns of a rule file, the one with the highest precedence first."""
    patterns = []
    for line in reversed(data.removeprefix(b"\xef\xbb\xbf").splitlines()):
        match = _LINE.match(line)
        text = (match[0] if match else b"").removeprefix(b"!").removesuffix(b"/")
        if text and not line.startswith(b"#"):
            segments = text.removeprefix(b"/").split(b"/")
            if b"/" in text and segments[-1] == b"**":
                segments.append(b"*")  # `a/**` matches what is inside `a`, but not `a`.
            suffix = re.split(rb"[*?\[\]\\]", segments[-1])[-1]
            patterns.append(_Pattern(line.startswith(b"!"), b"/" in text, segments, suffix))
    return patterns


class RuleContext(NamedTuple):
    """The inputs of `IgnoreRules` that are constant for a checkout."""

    read_content: Callable[[bytes], bytes]
    global_rules: bytes
    excluded_directories: frozenset[bytes]
    root: bytes
    """The absolute path."""
    git_directory: bytes
    common_directory: bytes


class _Scope(NamedTuple):
    """Where the rules for a directory's entries come from."""

    repository: bytes = b""
    rule_directories: tuple[bytes, ...] = ()
    """Those in `repository` that have a `.gitignore`, innermost first."""


def is_rule_file(path: bytes) -> bool:
    name = split_path(path)[1]
    return name in RULE_FILE_NAMES and (name.startswith(b".") or bool(parse_git_path(path)))


class IgnoreRules:
    """The rules at one point in time. `files` maps each rule file's path to its state."""

    def __init__(self, context: RuleContext, files: dict[bytes, State]) -> None:
        self.files = files
        self._context = context
        self._patterns: dict[bytes, list[_Pattern]] = {}
        self._matches: dict[bytes, bool] = {}
        self._scopes: dict[bytes, _Scope] = {}
        self._tracked_directories: dict[bytes, set[bytes]] = {}
        self._global_patterns = _parse_patterns(context.global_rules)

    def copy(self) -> IgnoreRules:
        rules = IgnoreRules(self._context, self.files.copy())
        rules._patterns = self._patterns.copy()
        rules._matches = self._matches.copy()
        rules._tracked_directories = self._tracked_directories.copy()
        return rules

    def set_file(self, path: bytes, state: State, tracked_directories: set[bytes] | None) -> None:
        """`tracked_directories` is `Index.directories`, if `path` is an index that was parsed."""
        if state.kind == Kind.ABSENT:
            self.files.pop(path, None)
        else:
            self.files[path] = state
        self._patterns.pop(path, None)
        self._scopes.clear()
        self._tracked_directories.pop(path, None)
        if tracked_directories is not None:
            self._tracked_directories[path] = tracked_directories
        if not path.endswith(b"/index"):
            self._matches.clear()

    def is_ignored(self, directory: bytes) -> bool:
        """Whether `directory` is ignored and has no tracked file below it."""
        context = self._context
        if directory in context.excluded_directories:
            return True
        if context.git_directory != context.common_directory and (
            split_path(directory)[0] == context.common_directory + b"/worktrees"
        ):
            return directory != context.git_directory
        if not directory or parse_git_path(directory) or not self._is_excluded(directory):
            return False
        repository = self._find_repository(directory)
        index_path = self._get_git_directory(repository) + b"/index"
        return directory[len(repository) :].lstrip(b"/") not in self._get_tracked(index_path)

    def _find_repository(self, path: bytes) -> bytes:
        return self._get_parent_scope(path).repository

    def _get_parent_scope(self, path: bytes) -> _Scope:
        """Scopes are cached, so that the cost for a directory does not depend on its depth."""
        unknown, scope = [], _Scope()
        for ancestor in iterate_ancestors(path):
            if ancestor in self._scopes:
                scope = self._scopes[ancestor]
                break
            unknown.append(ancestor)
        if len(self._scopes) > _MAX_CACHED_DIRECTORIES:
            self._scopes.clear()
        for directory in reversed(unknown):
            if join_path(directory, b".git") in self.files:
                scope = _Scope(directory)
            if join_path(directory, b".gitignore") in self.files:
                scope = _Scope(scope.repository, (directory, *scope.rule_directories))
            self._scopes[directory] = scope
        return scope

    def _get_git_directory(self, repository: bytes) -> bytes:
        if not repository:
            return self._context.git_directory
        path = join_path(repository, b".git")
        pointer = self._read_file(path).removeprefix(b"gitdir: ").strip()
        if not pointer:
            return path
        location = os.path.normpath(os.path.join(repository, pointer))
        return location.removeprefix(self._context.root + b"/")

    def _get_common_directory(self, repository: bytes) -> bytes:
        if not repository:
            return self._context.common_directory
        git_directory = self._get_git_directory(repository)
        parent, name = split_path(split_path(git_directory)[0])
        return parent if name == b"worktrees" else git_directory

    def _is_excluded(self, directory: bytes) -> bool:
        """Whether a pattern matches `directory` or a parent of it in the same repository."""
        if directory in self._matches:
            return self._matches[directory]
        repository = self._find_repository(directory)
        unknown, is_excluded = [directory], False
        for ancestor in iterate_ancestors(directory):
            if ancestor == repository:
                break
            if ancestor in self._matches:
                is_excluded = self._matches[ancestor]
                break
            unknown.append(ancestor)
        if len(self._matches) > _MAX_CACHED_DIRECTORIES:
            self._matches.clear()
        for path in reversed(unknown):
            is_excluded = self._matches[path] = is_excluded or self._is_match(path, repository)
        return is_excluded

    def _is_match(self, directory: bytes, repository: bytes) -> bool:
        if directory in (LANES_DIRECTORY, get_lane(directory)):
            return False  # Lanes are usually ignored, yet they hold work.
        sources = [
            (ancestor, self._get_patterns(join_path(ancestor, b".gitignore")))
            for ancestor in self._get_parent_scope(directory).rule_directories
        ]
        common_directory = self._get_common_directory(repository)
        sources.append((repository, self._get_patterns(common_directory + b"/info/exclude")))
        sources.append((repository, self._global_patterns))
        for base, patterns in sources:
            if patterns:
                names = directory[len(base) :].lstrip(b"/").split(b"/")
                for pattern in patterns:
                    if directory.endswith(pattern.suffix) and pattern.is_match(names):
                        return not pattern.is_negated
        return False

    def _read_file(self, path: bytes) -> bytes:
        state = self.files.get(path)
        if state is None or state.kind != Kind.FILE or state.size > _MAX_RULE_FILE_BYTES:
            return b""
        return self._context.read_content(state.digest)

    def _get_patterns(self, path: bytes) -> list[_Pattern]:
        if path in self.files and path not in self._patterns:
            self._patterns[path] = _parse_patterns(self._read_file(path))
        return self._patterns.get(path, [])

    def _get_tracked(self, index_path: bytes) -> set[bytes]:
        if index_path not in self._tracked_directories:
            index = parse_index(self._read_file(index_path))
            self._tracked_directories[index_path] = index.directories if index else set()
        return self._tracked_directories[index_path]

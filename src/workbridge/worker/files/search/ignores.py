"""Collects the ignore rules that a directory inherits from its ancestors, or has below it.

ripgrep reads the ignore files of either all ancestors or none. With all, a file outside the
workspace could exclude every file in it, as `*` in a home directory's `.gitignore` does. So ripgrep
reads none, and receives as one file the rules from inside the workspace and those of the repository
that contains it.
"""

import codecs
import os
import re
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import MIB
from workbridge.worker.files.safe_open import Directory
from workbridge.worker.files.search.globs import advance_pattern
from workbridge.worker.workdir import Workdir

_REPOSITORY_MARKERS = (".git", ".jj")
_GIT_EXCLUDE_PATH = ".git/info/exclude"


def escape_glob(path: str) -> bytes:
    return re.sub(rb"[][*?{}\\ ]", rb"\\\g<0>", path.encode(errors="replace"))


def collect_inherited_rules(workdir: Workdir, root: Directory, names: Sequence[str]) -> bytes:
    """Return an ignore file for the directory with the path components `names`.

    Its patterns are relative to `root`, and later ones take precedence.
    """
    repository = None if _is_repository(root) else _find_outer_repository(workdir.root)
    is_in_repository = repository is not None
    git_rules = _collect_outer_rules(repository, workdir.root) if repository else []
    ignore_rules: list[bytes] = []
    rgignore_rules: list[bytes] = []
    with root.open_subdirectory([]) as directory:
        for depth, name in enumerate(names):
            prefix = escape_glob("/".join(["", *names[:depth]]))
            if _is_repository(directory):
                is_in_repository = True
                # The rules of an outer repository do not apply inside this one.
                git_rules = _read_rules(directory, _GIT_EXCLUDE_PATH, prefix)
                if workdir.parent_checkout and not depth:
                    with Directory.open_root(workdir.parent_checkout) as checkout:
                        git_rules = _read_rules(checkout, _GIT_EXCLUDE_PATH, prefix)
            if is_in_repository:
                git_rules += _read_rules(directory, ".gitignore", prefix)
            ignore_rules += _read_rules(directory, ".ignore", prefix)
            rgignore_rules += _read_rules(directory, ".rgignore", prefix)
            directory.descend_into(name)
        if _is_repository(directory):
            git_rules = []
    return b"\n".join(git_rules + ignore_rules + rgignore_rules)


class TreeRules:
    """The rules of the ignore files in the directory `real_path` and below it."""

    def __init__(self, workdir: Workdir, real_path: str, *, includes_hidden: bool) -> None:
        self.has_special_file = False
        """Whether a scanned directory has an ignore file that is a FIFO, a socket or a device."""
        self._workdir = workdir
        self._real_path = real_path
        self._includes_hidden = includes_hidden
        self._rules: dict[str, list[bytes]] = {".gitignore": [], ".ignore": [], ".rgignore": []}

    def encode(self) -> bytes:
        """Return the rules found so far, in the form of `collect_inherited_rules`."""
        return b"\n".join([*rules for rules in self._rules.values()])

    def scan_directories(self) -> Iterator[None]:
        """Read the rules breadth first, and yield after each directory."""
        has_outer_repository = bool(_find_outer_repository(self._workdir.root / self._real_path))
        # ripgrep opens the files of every ancestor, even though it does not apply them.
        for parent in (self._workdir.root / self._real_path).parents:
            for name in *self._rules, _GIT_EXCLUDE_PATH:
                self._check_file_type(parent / name)
        pending = deque([(self._real_path, has_outer_repository)])
        while pending:
            path, is_in_repository = pending.popleft()
            with suppress(OSError), os.scandir(os.path.join(self._workdir.root, path)) as iterator:
                entries = {entry.name: entry for entry in iterator}
                if not entries.keys().isdisjoint(_REPOSITORY_MARKERS):
                    is_in_repository = True
                    self._begin_repository(path)
                for name in self._rules.keys() & entries.keys():
                    rules = self._read_file(self._workdir.root, os.path.join(path, name), path)
                    self._rules[name] += rules if is_in_repository or name != ".gitignore" else ()
                pending.extend(
                    (os.path.join(path, name), is_in_repository)
                    for name, entry in entries.items()
                    if name != ".git" and entry.is_dir(follow_symlinks=False)
                )
            yield

    def _begin_repository(self, path: str) -> None:
        git_rules = self._rules[".gitignore"]
        if path != self._real_path:  # The rules of an outer repository do not apply inside it.
            git_rules.append(b"!/%b/**" % escape_glob(path))
            git_rules += [] if self._includes_hidden else [b"/%b/**/.*" % escape_glob(path)]
        checkout = (not path and self._workdir.parent_checkout) or self._workdir.root
        git_rules += self._read_file(checkout, os.path.join(path, _GIT_EXCLUDE_PATH), path)

    def _check_file_type(self, path: Path) -> None:
        with suppress(OSError):
            file_type = stat.S_IFMT(path.stat().st_mode)
            self.has_special_file |= file_type not in (stat.S_IFREG, stat.S_IFDIR)

    def _read_file(self, checkout: Path, path: str, directory_path: str) -> list[bytes]:
        """Return the rules at `path` in `checkout`, which apply below `directory_path`."""
        self._check_file_type(checkout / path)
        prefix = escape_glob(f"/{directory_path}".removesuffix("/"))
        with Directory.open_root(checkout) as directory:
            rules = _read_rules(directory, path, prefix)
        return [
            re.sub(rb"\A(!?+)(?!/)", lambda match: match[1] + prefix + b"/**/", rule)
            for rule in rules
            if rule.strip()
        ]


def _find_outer_repository(root: Path) -> Path | None:
    for parent in root.parents:
        if any(os.path.exists(parent / marker) for marker in _REPOSITORY_MARKERS):
            return parent
    return None


def _collect_outer_rules(repository: Path, root: Path) -> list[bytes]:
    """Return git's rules from `repository` down to the parent of `root`, relative to `root`.

    If they ignore `root` itself, it is not part of the repository, and none of them applies.
    """
    root_names = root.relative_to(repository).parts
    sources = [(0, _GIT_EXCLUDE_PATH), *((depth, ".gitignore") for depth in range(len(root_names)))]
    is_ignored_by_depth: dict[int, bool] = {}
    rules = []
    for depth, path in sources:
        with Directory.open_root(repository.joinpath(*root_names[:depth])) as directory:
            lines = _read_rules(directory, path, b"")
        for line in filter(None, map(os.fsdecode, map(bytes.rstrip, lines))):
            negation, pattern = "!" * line.startswith("!"), line.removeprefix("!")
            segments = pattern.strip("/").split("/")
            if not pattern.startswith("/"):  # `_read_rules` starts an anchored rule with a slash
                segments.insert(0, "**")
            indexes: set[int] = set()
            for end in range(depth + 1, len(root_names) + 1):
                if len(segments) in (indexes := advance_pattern(segments, root_names[depth:end])):
                    is_ignored_by_depth[end] = not negation
            rules += [
                os.fsencode(f"{negation}/{'/'.join(segments[index:])}{'/' * pattern.endswith('/')}")
                for index in sorted(indexes - {len(segments)})
            ]
    return [] if any(is_ignored_by_depth.values()) else rules


def _is_repository(directory: Directory) -> bool:
    return any(map(directory.get_mode, _REPOSITORY_MARKERS))


def _read_rules(directory: Directory, path: str, prefix: bytes) -> list[bytes]:
    """Return the rules of the ignore file `path`. `prefix` is `directory` relative to the root."""
    try:
        with directory.open_path(path) as file:
            lines = file.read(MIB).removeprefix(codecs.BOM_UTF8).splitlines()
    except OSError, Failure:
        return []
    return [_anchor_rule(line, prefix) for line in lines if not line.startswith(b"#")]


def _anchor_rule(rule: bytes, prefix: bytes) -> bytes:
    # Only a rule with a slash before its end is relative to the directory of its ignore file.
    if b"/" not in rule.rstrip().removesuffix(b"/"):
        return rule
    negation = b"!" if rule.startswith(b"!") else b""
    return negation + prefix + b"/" + rule.removeprefix(negation).removeprefix(b"/")

"""Matches paths against glob patterns, one component at a time and without backtracking.

ripgrep's own `--glob` is not used for a request's `glob`, because it overrides the ignore rules.
"""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from workbridge.protocol.errors import Failure

_MAX_ALTERNATIVES = 64
_INNERMOST_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


def advance_pattern(segments: Sequence[str], names: Iterable[str]) -> set[int]:
    """Return each index `i` for which `segments[:i]` can match the path components `names`.

    The index of a `**` is also included while that segment can match further components.
    """

    def skip_recursive_wildcards(indexes: set[int]) -> set[int]:
        for index, segment in enumerate(segments[:-1]):  # a final `**` needs one component
            if segment == "**" and index in indexes:
                indexes.add(index + 1)
        return indexes

    indexes = skip_recursive_wildcards({0})
    for name in names:
        next_indexes = set()
        for index in indexes - {len(segments)}:
            if segments[index] == "**":
                next_indexes |= {index, index + 1}
            elif fnmatchcase(name, segments[index]):
                next_indexes.add(index + 1)
        indexes = skip_recursive_wildcards(next_indexes)
    return indexes


class PathGlob:
    """A request's `glob`. Without a slash it matches a file's name, and a leading `!` negates."""

    def __init__(self, pattern: str, scope_path: str) -> None:
        """A `pattern` with a slash is relative to `scope_path` or to the workspace root."""
        self._is_negated = pattern.startswith("!")
        self._scope_depth = len(scope_path.split("/")) if scope_path else 0
        self._name_patterns: list[str] = []
        self._path_patterns: list[list[str]] = []
        pattern = pattern.removeprefix("!").replace("[^", "[!")
        # `*.py, *.ts` is also a list, and `[slug]` is also a literal name.
        alternatives = _expand_braces(pattern) | set(
            map(str.strip, _expand_braces(f"{{{pattern}}}"))
        )
        for alternative in alternatives | {text.replace("[", "[[]") for text in alternatives}:
            if "/" not in alternative:
                self._name_patterns.append(alternative)
                continue
            segments = [segment for segment in alternative.split("/") if segment not in ("", ".")]
            self._path_patterns.append(segments + ["**"] * alternative.endswith("/"))
        patterns = [*self._name_patterns, *map("/".join, self._path_patterns)]
        literals = {re.escape(_find_required_text(text).encode()) for text in patterns}
        self._required_text = re.compile(b"|".join(literals))

    def prefilter_paths(self, paths: Iterable[bytes]) -> Iterable[bytes]:
        """Quickly omit some of the encoded `paths` that `is_match` would reject."""
        return paths if self._is_negated else filter(self._required_text.search, paths)

    def is_match(self, path: str) -> bool:
        """Whether the file `path`, relative to the workspace root, is selected."""
        names = path.split("/")
        # As in an ignore file, `!tests` also excludes the contents of a directory with that name.
        tested_names = names[self._scope_depth :] if self._is_negated else []
        is_match = any(
            fnmatchcase(name, pattern)
            for pattern in self._name_patterns
            for name in tested_names or names[-1:]
        ) or any(
            len(segments) in advance_pattern(segments, names[depth:])
            for segments in self._path_patterns
            for depth in {0, self._scope_depth}
        )
        return is_match != self._is_negated


def _find_required_text(pattern: str) -> str:
    """Return text that every path that matches `pattern` contains. It may be empty."""
    before, _, remainder = pattern.partition("[")
    literals = re.split("[*?]", f"{before}*{remainder.rpartition(']')[2]}")
    return max((literal.strip("/") for literal in literals), key=len)  # `**` may match nothing


def _expand_braces(pattern: str) -> set[str]:
    pending, expanded = {pattern}, set()
    while pending:
        current = pending.pop()
        if braces := _INNERMOST_BRACES.search(current):
            prefix, suffix = current[: braces.start()], current[braces.end() :]
            pending |= {prefix + choice + suffix for choice in braces[1].split(",")}
        else:
            expanded.add(re.sub(r"\{([^{}]*)\}", r"\1", current))
        if len(pending) + len(expanded) > _MAX_ALTERNATIVES:
            raise Failure("BAD_REQUEST", f"`glob` has over {_MAX_ALTERNATIVES} alternatives")
    return expanded

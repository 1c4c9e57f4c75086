"""Finds the files that a listing or a search covers, in the byte order of their paths."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import is_workspace_path
from workbridge.protocol.tools import ListFiles, SearchText
from workbridge.worker.files.safe_open import Directory, resolve_path
from workbridge.worker.files.search import ripgrep
from workbridge.worker.files.search.globs import PathGlob
from workbridge.worker.files.search.ignores import collect_inherited_rules, escape_glob
from workbridge.worker.files.search.walk import TreeWalk
from workbridge.worker.files.text import MAX_PAYLOAD_BYTES, get_json_size
from workbridge.worker.files.time_budget import TimeBudget
from workbridge.worker.path_policy import get_path_policy
from workbridge.worker.workdir import Workdir

# Other version control systems' data, and the lanes, which are copies of the whole checkout.
_HIDDEN_OPTIONS = ("--hidden", "--glob=!.jj", "--glob=!.hg", "--glob=!.svn", "--glob=!/.worktrees")


class SearchScope:
    """The files that a request's `path`, `glob`, `hidden`, `binary` and `depth` select."""

    def __init__(
        self, workdir: Workdir, root: Directory, request: ListFiles | SearchText, budget: TimeBudget
    ) -> None:
        self._workdir = workdir
        self._root = root
        self._budget = budget
        self._requested_path = request.path or ""
        self._real_path = resolve_path(workdir, self._requested_path)
        self._prefix = os.fsencode(f"./{self._real_path}".removesuffix("/") + "/")
        self._result_prefix = os.path.join(self._requested_path, "")
        self._real_prefix = os.path.join(self._real_path, "")
        self._page_size = request.max_results
        self._policy = get_path_policy(workdir)
        self._glob = PathGlob(request.glob, self._requested_path) if request.glob else None
        self._includes_hidden = request.hidden
        self._includes_binary = isinstance(request, SearchText) and request.binary
        self._depth = request.depth if isinstance(request, ListFiles) else None

    def find_candidates(
        self, *, after_path: str = "", pattern_arguments: Sequence[str | bytes] = ()
    ) -> Iterator[tuple[str, str]]:
        """Yield `(result_path, real_path)` of each file after `after_path` that may match.

        `result_path` starts with the requested path, and `real_path` with its symlink-free form.
        Both end with a slash for a directory that stands for the files below `depth`. The caller
        must verify `real_path` by opening it through the root's `Directory`.
        """
        if self._is_file():
            if not after_path and (not self._glob or self._glob.is_match(self._requested_path)):
                yield self._requested_path, self._real_path
            return
        arguments: list[str | bytes] = [
            b"--glob=!/" + escape_glob(path) for path in self._policy.relative_hidden_paths
        ]
        arguments += _HIDDEN_OPTIONS if self._includes_hidden else ()
        arguments.append(self._prefix)
        ignore_rules = collect_inherited_rules(
            self._workdir, self._root, self._real_path.split("/") if self._real_path else []
        )
        walk = TreeWalk(
            self._workdir,
            self._real_path,
            ignore_rules,
            self._budget,
            includes_hidden=self._includes_hidden,
        )
        cursor_suffix = after_path.removeprefix(self._requested_path).removeprefix("/")
        iterate_batches = (
            walk.iterate_binary_batches
            if self._includes_binary and pattern_arguments
            else walk.iterate_batches
        )
        encoded_paths = ripgrep.find_sorted_paths(
            lambda: iterate_batches(arguments, pattern_arguments),
            self._prefix + cursor_suffix.encode(),
            self._page_size,
            self._select_paths,
        )
        yield from filter(None, map(self._decode_candidate, encoded_paths))

    def _decode_candidate(self, encoded_path: bytes) -> tuple[str, str] | None:
        """Return `(result_path, real_path)`, or None if a result must not have that path."""
        try:
            suffix = encoded_path.removeprefix(self._prefix).decode()
        except UnicodeDecodeError:
            return None
        result_path, real_path = self._result_prefix + suffix, self._real_prefix + suffix
        if is_workspace_path(result_path.rstrip("/")) and self._policy.is_readable(
            real_path.rstrip("/")
        ):
            return result_path, real_path
        return None

    def _select_paths(self, paths: list[bytes]) -> Iterable[bytes]:
        """Apply `glob` to ripgrep's `paths`, and replace those below `depth` by their directory."""
        if self._glob:
            if self._real_path == self._requested_path:  # ripgrep prints real paths
                paths = list(self._glob.prefilter_paths(paths))
            paths = [path for path in self._budget.iterate(paths) if self._matches_glob(path)]
        if not self._depth:
            return paths
        component_count = self._prefix.count(b"/") + self._depth
        # The group is a path's leading components with their slashes, or all of a shorter path.
        pattern = re.compile(rb"((?:[^/\0]*+/){%d}|[^\0]++)[^\0]*+\0" % component_count)
        return set(pattern.findall(b"\0".join([*paths, b""])))

    def _matches_glob(self, path: bytes) -> bool:
        assert self._glob
        suffix = os.fsdecode(path.removeprefix(self._prefix))
        return self._glob.is_match(self._result_prefix + suffix)

    def _is_file(self) -> bool:
        """Return True for a regular file and False for a directory. Raise for anything else."""
        *parent_names, name = (self._real_path or ".").split("/")
        with self._root.open_subdirectory(parent_names) as parent:
            mode = os.lstat(name, dir_fd=parent.descriptor).st_mode
            if not os.access(name, os.R_OK, dir_fd=parent.descriptor):
                raise Failure("INVALID_PATH", f"The worker has no permission to read `{name}`")
            if stat.S_ISDIR(mode):
                return False
            parent.check_regular_file(name, mode)
            return True


def take_page[T](items: Iterator[T], max_count: int) -> tuple[list[T], bool]:
    """Return up to `max_count` of `items` that fit in a result, and whether more follow."""
    page: list[T] = []
    json_size = 0
    for item in islice(items, max_count + 1):
        json_size += get_json_size(item) + 1
        if len(page) == max_count or json_size > MAX_PAYLOAD_BYTES:
            return page, True
        page.append(item)
    return page, False

"""`list_files`: returns one page of the regular files under a path."""

import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from workbridge.protocol.results import ListResult
from workbridge.protocol.tools import ListFiles
from workbridge.worker.files.safe_open import INACCESSIBLE_FILE_ERRORS, Directory
from workbridge.worker.files.search.scope import SearchScope, take_page
from workbridge.worker.files.time_budget import TimeBudget
from workbridge.worker.workdir import Workdir


def list_files(workdir: Workdir, request: ListFiles, budget: TimeBudget) -> ListResult:
    with Directory.open_root(workdir.root) as root:
        scope = SearchScope(workdir, root, request, budget)
        candidates = scope.find_candidates(after_path=request.after_path or "")
        paths, truncated = take_page(_verify_candidates(root, candidates), request.max_results)
    return ListResult(
        workspace_id=request.workspace_id,
        paths=[path for path in paths if not path.endswith("/")],
        directories=[path for path in paths if path.endswith("/")] if request.depth else None,
        truncated=truncated,
        next_after_path=paths[-1] if truncated else None,
    )


def _verify_candidates(root: Directory, candidates: Iterator[tuple[str, str]]) -> Iterator[str]:
    """Yield the result path of each candidate that is a regular file or a directory in `root`."""
    for parent_names, siblings in groupby(candidates, lambda paths: paths[1].split("/")[:-1]):
        with suppress(*INACCESSIBLE_FILE_ERRORS), root.open_subdirectory(parent_names) as parent:
            for result_path, real_path in siblings:
                name = real_path.rpartition("/")[2]  # empty for a directory, which is `parent`
                if not name or stat.S_ISREG(parent.get_mode(name)):
                    yield result_path

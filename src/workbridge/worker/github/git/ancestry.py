"""Determines whether a ref update is a fast-forward, which git's protocol does not indicate.

The pushed pack gives the history from the new commit down to its boundary: the commits that GitHub
already has. Usually the old commit is one of them. Otherwise GitHub's compare API reports whether
it is an ancestor of one.
"""

from typing import Literal

import msgspec

from workbridge.worker.github.git.push import RefUpdate
from workbridge.worker.github.git.spool import CommitParents
from workbridge.worker.github.upstream import GitHubUpstream
from workbridge.worker.network.rejections import RequestRejectedError

_MAX_BOUNDARY_COMMITS = 100  # Each costs one API request.


class _Comparison(msgspec.Struct):
    status: Literal["ahead", "identical", "behind", "diverged"]


async def is_fast_forward(
    update: RefUpdate, parents: CommitParents, upstream: GitHubUpstream, repository: str
) -> bool:
    """`parents` describes the pushed pack. Raises `RequestRejectedError` if undecidable."""
    ancestor_ids = _find_ancestors(update.new_id, parents)
    if update.old_id in ancestor_ids:
        return True
    boundary_ids = ancestor_ids - parents.keys()
    if len(boundary_ids) > _MAX_BOUNDARY_COMMITS:
        raise RequestRejectedError(f"it builds on more than {_MAX_BOUNDARY_COMMITS} commits")
    for boundary_id in boundary_ids:
        if await _is_ancestor_on_github(update.old_id, boundary_id, upstream, repository):
            return True
    return False


def _find_ancestors(commit_id: str, parents: CommitParents) -> set[str]:
    """Return `commit_id` and all commits that `parents` links it to."""
    ancestor_ids = set()
    pending_ids = [commit_id]
    while pending_ids:
        if (current_id := pending_ids.pop()) not in ancestor_ids:
            ancestor_ids.add(current_id)
            pending_ids += parents.get(current_id, ())
    return ancestor_ids


async def _is_ancestor_on_github(
    base_id: str, head_id: str, upstream: GitHubUpstream, repository: str
) -> bool:
    # Every page has `status`, and only the first has the diff, which can be large.
    resource = f"compare/{base_id}...{head_id}?per_page=1&page=2"
    path = f"{upstream.rest_prefix}/repos/{repository}/{resource}"
    status, body = await upstream.call_api(b"GET", path)
    if status == 404:  # The commits have no common ancestor, or one does not exist.
        return False
    try:
        return msgspec.json.decode(body, type=_Comparison).status in ("ahead", "identical")
    except msgspec.DecodeError:
        raise RequestRejectedError(
            f"GitHub's compare API returned HTTP {status} without a result", 502
        ) from None

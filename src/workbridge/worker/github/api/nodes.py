"""Checks the node ids in a GraphQL request. They are opaque, so GitHub is asked what they are."""

from dataclasses import dataclass, field

import msgspec

from workbridge.worker.github.api import agents
from workbridge.worker.github.upstream import GitHubUpstream
from workbridge.worker.network.rejections import RequestRejectedError

_NODES_QUERY = """query NodeOwners($ids: [ID!]!) { nodes(ids: $ids) {
  __typename
  ... on Ref { prefix name repository { nameWithOwner } }
  ... on Repository { nameWithOwner }
  ... on RepositoryNode { repository { nameWithOwner } }
  ... on PullRequestReviewThread { repository { nameWithOwner } }
} }"""


@dataclass
class NodeChecks:
    """The checks of one request that need information from GitHub."""

    scoped_ids: set[str] = field(default_factory=set)
    """Each must belong to an allowed repository."""
    ref_updates: list[tuple[str, str, bool]] = field(default_factory=list)
    """The node id of a ref, its new object id, and whether the update is forced."""
    assignee_ids: set[str] = field(default_factory=set)
    """Each must be a user, unless assigning an agent is enabled."""
    agent_targets: set[tuple[str, str]] = field(default_factory=set)
    """The id of an agent's target repository, and of the issue that must be in that repository."""


class _Node(msgspec.Struct, rename="camel"):
    type_name: str = msgspec.field(default="", name="__typename")
    name_with_owner: str = ""
    repository: _Node | None = None
    prefix: str = ""
    name: str = ""

    @property
    def repository_name(self) -> str:
        return (self.repository or self).name_with_owner


class _NodeList(msgspec.Struct):
    nodes: list[_Node | None]


class _NodesResponse(msgspec.Struct):
    data: _NodeList


async def run_node_checks(checks: NodeChecks, upstream: GitHubUpstream) -> None:
    if not checks.scoped_ids:
        return
    scope = upstream.scope
    target_ids = {target_id for target_id, _ in checks.agent_targets}
    nodes = await _fetch_nodes(
        sorted(checks.scoped_ids | checks.assignee_ids | target_ids), upstream
    )
    # The message omits the repository's name, which the client may not know.
    if any(nodes[node_id].repository_name not in scope for node_id in checks.scoped_ids):
        raise RequestRejectedError("An id in the request belongs to no allowed repository")
    for ref_id, new_id, is_forced in checks.ref_updates:
        ref_name = nodes[ref_id].prefix + nodes[ref_id].name
        scope.check_ref_update(ref_name, new_id, is_forced=is_forced)
    if any(nodes[actor_id].type_name != "User" for actor_id in checks.assignee_ids):
        agents.check_agent_permission(scope)
    for target_id, issue_id in checks.agent_targets:
        agents.check_agent_target(nodes[target_id].name_with_owner, nodes[issue_id].repository_name)


async def _fetch_nodes(node_ids: list[str], upstream: GitHubUpstream) -> dict[str, _Node]:
    """Map each of `node_ids` to its node, which is empty if GitHub does not know the id."""
    content = msgspec.json.encode({"query": _NODES_QUERY, "variables": {"ids": node_ids}})
    status, body = await upstream.call_api(b"POST", upstream.graphql_path, content)
    try:
        nodes = msgspec.json.decode(body, type=_NodesResponse).data.nodes
        return {node_id: node or _Node() for node_id, node in zip(node_ids, nodes, strict=True)}
    except ValueError:
        raise RequestRejectedError(
            f"GitHub did not report the repository of each id in the request (HTTP {status})", 502
        ) from None

"""The GraphQL mutations that are relayed, and the checks on their input."""

from typing import Any

from workbridge.worker.github.api import agents
from workbridge.worker.github.api.nodes import NodeChecks
from workbridge.worker.github.api.values import coerce_to_list, require_object, require_string
from workbridge.worker.github.scope import Permission, TokenScope, is_zero_id
from workbridge.worker.network.rejections import RequestRejectedError

# Maps each allowed mutation to the input key that holds the id of the node that it changes.
SUBJECT_KEYS = {
    "createPullRequest": "repositoryId",
    "updatePullRequest": "pullRequestId",
    "closePullRequest": "pullRequestId",
    "reopenPullRequest": "pullRequestId",
    "markPullRequestReadyForReview": "pullRequestId",
    "convertPullRequestToDraft": "pullRequestId",
    "mergePullRequest": "pullRequestId",
    "enablePullRequestAutoMerge": "pullRequestId",
    "disablePullRequestAutoMerge": "pullRequestId",
    "updatePullRequestBranch": "pullRequestId",
    "enqueuePullRequest": "pullRequestId",
    "mergeBranch": "repositoryId",
    "updateRef": "refId",
    "updateRefs": "repositoryId",
    "deleteRef": "refId",
    "requestReviews": "pullRequestId",
    "requestReviewsByLogin": "pullRequestId",
    "addPullRequestReview": "pullRequestId",
    "addPullRequestReviewThreadReply": "pullRequestReviewThreadId",
    "resolveReviewThread": "threadId",
    "unresolveReviewThread": "threadId",
    "createIssue": "repositoryId",
    "updateIssue": "id",
    "closeIssue": "issueId",
    "reopenIssue": "issueId",
    "addComment": "subjectId",
    "updateIssueComment": "id",
    "addLabelsToLabelable": "labelableId",
    "removeLabelsFromLabelable": "labelableId",
    "replaceActorsForAssignable": "assignableId",
}
_OTHER_NODE_KEYS = ("headRepositoryId", "parentIssueId", "duplicateIssueId", "pullRequestReviewId")
_REQUIRED_PERMISSIONS = {
    "mergePullRequest": (Permission.MERGE, "Merging a pull request"),
    "enablePullRequestAutoMerge": (Permission.MERGE, "Merging a pull request automatically"),
    "enqueuePullRequest": (Permission.MERGE, "Adding a pull request to a merge queue"),
    "updatePullRequestBranch": (Permission.MERGE, "Updating a pull request from its base branch"),
    "mergeBranch": (Permission.MERGE, "Merging a branch"),
    "deleteRef": (Permission.DELETE_REF, "Deleting a branch or tag"),
}


def check_mutation(
    name: str, mutation_input: dict[str, Any], scope: TokenScope, node_checks: NodeChecks
) -> None:
    """Check one of `SUBJECT_KEYS`, and add to `node_checks` what depends on its node ids.

    Raises ValueError if `mutation_input` is malformed.
    """
    if mutation_input.get("projectIds") or mutation_input.get("projectV2Ids"):
        raise RequestRejectedError("The GitHub token may not be used to change a project")
    subject_id = require_string(mutation_input.get(SUBJECT_KEYS[name]))
    node_checks.scoped_ids.add(subject_id)
    for key in _OTHER_NODE_KEYS:
        if node_id := mutation_input.get(key):
            node_checks.scoped_ids.add(require_string(node_id))
    if name in _REQUIRED_PERMISSIONS:
        scope.check_permission(*_REQUIRED_PERMISSIONS[name])
    match name:
        case "updatePullRequestBranch" if mutation_input.get("updateMethod") not in (None, "MERGE"):
            scope.check_permission(Permission.FORCE_PUSH, "Rebasing a pull request's branch")
        case "updateRef":
            new_id = require_string(mutation_input.get("oid"))
            node_checks.ref_updates.append((subject_id, new_id, _is_forced(mutation_input)))
        case "updateRefs":
            for update in map(require_object, coerce_to_list(mutation_input.get("refUpdates"))):
                new_id = require_string(update.get("afterOid"))
                # A `beforeOid` of all zeros makes GitHub verify that the ref does not exist.
                if is_zero_id(new_id) or not is_zero_id(update.get("beforeOid")):
                    ref_name = require_string(update.get("name"))
                    scope.check_ref_update(ref_name, new_id, is_forced=_is_forced(update))
    _check_assignment(mutation_input, subject_id, scope, node_checks)


def _is_forced(update: dict[str, Any]) -> bool:
    """Without `force`, GitHub itself rejects an update that is not a fast-forward."""
    return update.get("force") not in (None, False)


def _check_assignment(
    mutation_input: dict[str, Any], subject_id: str, scope: TokenScope, node_checks: NodeChecks
) -> None:
    if (assignment := mutation_input.get("agentAssignment")) is not None:
        agents.check_agent_permission(scope)
        if (target_id := require_object(assignment).get("targetRepositoryId")) is not None:
            node_checks.agent_targets.add((require_string(target_id), subject_id))
    agents.check_assignee_logins(coerce_to_list(mutation_input.get("actorLogins")), scope)
    for key in ("assigneeIds", "actorIds", "assignees"):
        for assignee in coerce_to_list(mutation_input.get(key)):
            actor_id = assignee.get("actorId") if isinstance(assignee, dict) else assignee
            node_checks.assignee_ids.add(require_string(actor_id))

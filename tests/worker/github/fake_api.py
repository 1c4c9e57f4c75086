"""The GraphQL objects of the fake GitHub, and a resolver that returns the selected fields."""

from graphql import parse, value_from_ast_untyped
from graphql.language import ast

URL = "https://hub.test/acme/app/pull/1"
USER = {"__typename": "User", "id": "U_alice", "login": "alice"}
APP = {"__typename": "Repository", "id": "R_app", "name": "app", "nameWithOwner": "acme/app"}
SECRET = {"__typename": "Repository", "id": "R_secret", "nameWithOwner": "acme/secret"}
OWNER = {"login": "acme"}
_CHECKS = {"nodes": [{"__typename": "StatusContext", "context": "tests", "state": "SUCCESS"}]}
_COMMON_FIELDS = {"number": 1, "url": URL, "state": "OPEN", "title": "Title", "repository": APP}
ISSUE = _COMMON_FIELDS | {"__typename": "Issue", "id": "I_app", "comments": {"nodes": []}}
PULL_REQUEST = _COMMON_FIELDS | {
    "__typename": "PullRequest",
    "id": "PR_app",
    "baseRefName": "main",
    "headRefName": "topic",
    "headRepository": APP,
    "headRepositoryOwner": OWNER,
    "mergeStateStatus": "CLEAN",
    "commits": {"nodes": [{"commit": {"statusCheckRollup": {"contexts": _CHECKS}}}]},
}
BLOCKED_PULL_REQUEST = PULL_REQUEST | {"number": 2, "mergeStateStatus": "BLOCKED"}
REPOSITORY = APP | {
    "owner": OWNER,
    "hasIssuesEnabled": True,
    "viewerPermission": "WRITE",
    "defaultBranchRef": {"name": "main"},
    "issue": ISSUE,
    "issueOrPullRequest": ISSUE,
    "pullRequest": lambda number: BLOCKED_PULL_REQUEST if number == 2 else PULL_REQUEST,
    "label": {"id": "L_bug", "name": "bug"},
    "labels": {"nodes": [{"id": "L_bug", "name": "bug"}]},
    "assignableUsers": {"nodes": [USER]},
    "suggestedActors": {"nodes": [USER]},
}
NODES = {node["id"]: node for node in (USER, APP, SECRET, ISSUE, PULL_REQUEST)} | {
    "PR_secret": {"__typename": "PullRequest", "repository": SECRET},
    "BOT_agent": {"__typename": "Bot"},
    "REF_branch": {"__typename": "Ref", "prefix": "refs/heads/", "name": "x", "repository": APP},
    "REF_tag": {"__typename": "Ref", "prefix": "refs/tags/", "name": "v1", "repository": APP},
}
_ROOT = {
    "repository": REPOSITORY,
    "viewer": USER,
    "user": USER,
    "node": NODES.get,
    "nodes": lambda ids: [NODES.get(node_id) for node_id in ids],
    "createPullRequest": {"pullRequest": PULL_REQUEST},
    "createIssue": {"issue": ISSUE},
}


def execute_query(query, variables):
    definitions = parse(query).definitions
    [operation] = [node for node in definitions if isinstance(node, ast.OperationDefinitionNode)]
    fragments = {node.name.value: node for node in definitions if node is not operation}

    def select_fields(value, selection_set):
        if isinstance(value, list):
            return [select_fields(element, selection_set) for element in value]
        if value is None or selection_set is None:
            return value
        result = {}
        for selection in selection_set.selections:
            if isinstance(selection, ast.FieldNode):
                field_value = value.get(selection.name.value)
                if callable(field_value):
                    argument = selection.arguments[0].value
                    field_value = field_value(value_from_ast_untyped(argument, variables))
                if field_value is not None:
                    key = (selection.alias or selection.name).value
                    result[key] = select_fields(field_value, selection.selection_set)
            elif isinstance(selection, ast.FragmentSpreadNode):
                result |= select_fields(value, fragments[selection.name.value].selection_set)
            else:
                result |= select_fields(value, selection.selection_set)
        return result

    return select_fields(_ROOT, operation.selection_set)

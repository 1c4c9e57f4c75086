"""Decides which GraphQL requests are sent with the token.

One URL serves the whole API, and a query can traverse from any object to any other: from a
repository to its owner, and on to that owner's other repositories. So the query is parsed and
traversed. It must start at an allowed repository. Any field may be selected along edges that are
known to stay in that repository; after any other edge, only fields that identify the object may be
selected. An unknown edge is therefore treated as leaving the repository.
"""

from enum import Enum, auto
from typing import Any

import msgspec
from graphql import GraphQLError, Undefined, parse, print_ast, value_from_ast_untyped
from graphql.language import ast

from workbridge.worker.github.api.mutations import SUBJECT_KEYS, check_mutation
from workbridge.worker.github.api.nodes import NodeChecks
from workbridge.worker.github.api.search import check_search_query
from workbridge.worker.github.api.values import require_object, require_string
from workbridge.worker.github.scope import TokenScope
from workbridge.worker.network.rejections import RequestRejectedError

_MAX_TOKENS = 20_000


def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Fields of an object in a repository that lead to objects in the same repository.
_INTERNAL_EDGES = _split_names("""
    nodes edges node pageInfo pullRequest pullRequests issue issues issueOrPullRequest comment
    comments commentEdge issueComment reviews latestReviews reviewThreads thread pullRequestReview
    reviewRequests commits commit mergeCommit potentialMergeCommit authors files labels label
    milestone milestones reactionGroups statusCheckRollup status contexts checkRunCountsByState
    statusContextCountsByState checkSuite workflowRun workflow autoMergeRequest defaultBranchRef
    baseRef ref refs target object history entries release releases latestRelease releaseAssets
    issueTemplates pullRequestTemplates branchProtectionRule licenseInfo languages
    issueType issueTypes subIssuesSummary mergeQueueEntry
""")
# Fields that identify an object outside the repository without exposing its content.
_IDENTIFYING_FIELDS = _split_names("""
    __typename nodes edges node pageInfo hasNextPage endCursor totalCount id databaseId login name
    nameWithOwner slug number title url owner organization repository defaultBranchRef isPrivate
    isFork viewerPermission hasIssuesEnabled hasWikiEnabled mergeCommitAllowed rebaseMergeAllowed
    squashMergeAllowed description sshUrl state project column fieldValueByName optionId topic
    aheadBy behindBy
""")
_PAGINATION_ARGUMENTS = {"first", "last", "after", "before"}


class _Context(Enum):
    """The kind of object to which a selection set applies."""

    QUERY = auto()
    MUTATION = auto()
    SUBSCRIPTION = auto()
    IN_REPOSITORY = auto()
    OUTSIDE_REPOSITORY = auto()


class _GraphQLBody(msgspec.Struct):
    query: str
    variables: dict[str, Any] | None = None


def check_graphql_request(content: bytes, scope: TokenScope) -> tuple[bytes, NodeChecks]:
    """Return the body to send, and the checks that `run_node_checks` must pass first.

    The body is serialized from what was checked, so that GitHub cannot parse it differently.
    """
    try:
        body = msgspec.json.decode(content, type=_GraphQLBody)
        variables = body.variables or {}
        document = parse(body.query, no_location=True, max_tokens=_MAX_TOKENS)
        node_checks = _DocumentChecker(document, variables, scope).check_operation()
        return msgspec.json.encode(_GraphQLBody(print_ast(document), variables)), node_checks
    except (ValueError, GraphQLError, RecursionError) as error:
        cause = error.message if isinstance(error, GraphQLError) else error
        message = f"The GraphQL request is malformed or too large: {cause}"
        raise RequestRejectedError(message, 400) from None


class _DocumentChecker:
    def __init__(
        self, document: ast.DocumentNode, variables: dict[str, Any], scope: TokenScope
    ) -> None:
        self._scope = scope
        self._node_checks = NodeChecks()
        definitions = document.definitions
        self._fragments = _index_by_name(
            [node for node in definitions if isinstance(node, ast.FragmentDefinitionNode)]
        )
        match [node for node in definitions if not isinstance(node, ast.FragmentDefinitionNode)]:
            case [ast.OperationDefinitionNode() as operation]:
                self._operation = operation
            case _:
                raise ValueError("expected exactly one operation")
        declarations = operation.variable_definitions or ()
        _index_by_name([declaration.variable for declaration in declarations])
        self._variables = {
            declaration.variable.name.value: _evaluate_value(declaration.default_value, {})
            for declaration in declarations
            if declaration.default_value
        } | variables
        self._checked_fragments: set[tuple[str, _Context]] = set()

    def check_operation(self) -> NodeChecks:
        context = _Context[self._operation.operation.name]
        self._check_selections(self._operation.selection_set, context)
        return self._node_checks

    def _check_selections(self, selections: ast.SelectionSetNode | None, context: _Context) -> None:
        for selection in selections.selections if selections else ():
            if isinstance(selection, ast.FieldNode):
                if child_context := self._check_field(selection, context):
                    self._check_selections(selection.selection_set, child_context)
            elif isinstance(selection, ast.InlineFragmentNode):
                self._check_selections(selection.selection_set, context)
            elif isinstance(selection, ast.FragmentSpreadNode):
                name = selection.name.value
                if name not in self._fragments:
                    raise ValueError(f"the fragment {name} is not defined")
                if (name, context) not in self._checked_fragments:
                    self._checked_fragments.add((name, context))
                    self._check_selections(self._fragments[name].selection_set, context)

    def _check_field(self, field: ast.FieldNode, context: _Context) -> _Context | None:
        """Return the context of the selections of `field`, or None if they need no check."""
        name = field.name.value
        arguments = _evaluate_fields(field.arguments, self._variables)
        if context is _Context.QUERY:
            return self._check_root_query(name, arguments)
        if context is _Context.MUTATION and name in SUBJECT_KEYS:
            mutation_input = require_object(arguments.get("input"))
            check_mutation(name, mutation_input, self._scope, self._node_checks)
            return _Context.IN_REPOSITORY
        if context is _Context.IN_REPOSITORY and name != "tempCloneToken":
            return context if name in _INTERNAL_EDGES else _Context.OUTSIDE_REPOSITORY
        # With other arguments, `repository` or `project` could look up any object.
        is_lookup = arguments.keys() - _PAGINATION_ARGUMENTS and name != "fieldValueByName"
        if context is _Context.OUTSIDE_REPOSITORY and name in _IDENTIFYING_FIELDS and not is_lookup:
            return context
        raise _build_error(f"the GraphQL field `{name}` at that position")

    def _check_root_query(self, name: str, arguments: dict[str, Any]) -> _Context | None:
        if name in ("__typename", "__type", "__schema", "rateLimit"):
            return None
        if name in ("viewer", "user"):
            return _Context.OUTSIDE_REPOSITORY
        if name == "repository":
            parts = (require_string(arguments.get(key)) for key in ("owner", "name"))
            self._scope.check_repository("/".join(parts))
        elif name == "node":
            self._node_checks.scoped_ids.add(require_string(arguments.get("id")))
        elif name == "search" and arguments.get("type") in ("ISSUE", "ISSUE_ADVANCED"):
            check_search_query(require_string(arguments.get("query")), self._scope)
        else:
            raise _build_error(f"the GraphQL query `{name}`")
        return _Context.IN_REPOSITORY


def _evaluate_fields(nodes: Any, variables: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a field's arguments, or of an input object's fields."""
    named_nodes = _index_by_name(nodes)
    return {name: _evaluate_value(node.value, variables) for name, node in named_nodes.items()}


def _evaluate_value(node: ast.ValueNode, variables: dict[str, Any]) -> Any:
    if isinstance(node, ast.ObjectValueNode):
        return _evaluate_fields(node.fields, variables)
    if isinstance(node, ast.ListValueNode):
        return [_evaluate_value(element, variables) for element in node.values]
    value = value_from_ast_untyped(node, variables)
    return None if value is Undefined else value


def _index_by_name(nodes: Any) -> dict[str, Any]:
    """Raise ValueError for a duplicate name, which GitHub might resolve differently."""
    named_nodes = {node.name.value: node for node in nodes or ()}
    if len(named_nodes) != len(nodes or ()):
        raise ValueError("a name is repeated")
    return named_nodes


def _build_error(subject: str) -> RequestRejectedError:
    return RequestRejectedError(
        f"The GitHub token may not be used for {subject}, which could access more than the allowed "
        "repositories' code, pull requests and issues. Try `gh api repos/OWNER/REPO/...`"
    )

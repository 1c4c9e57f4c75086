"""Decides which REST requests are sent with the token.

A path is checked as it will be sent, and rejected if a server could normalize it to another path.
Writes are an allow-list of a contributor's actions: none administers a repository, moves its code
elsewhere or creates a credential. Renaming a branch is excluded, because it can change the default
branch and branch protection.
"""

import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

import msgspec

from workbridge.worker.github.api import agents
from workbridge.worker.github.api.search import check_search_query
from workbridge.worker.github.api.values import coerce_to_list, require_object
from workbridge.worker.github.scope import Permission, TokenScope
from workbridge.worker.network.rejections import RequestRejectedError

_REPOSITORY_PATH = re.compile(r"/repos/(?P<repository>[^/]+/[^/]+)(?:/(?P<resource>.*))?")
_AMBIGUOUS_PATH = re.compile(r"(?:^|/)\.\.?(?:[/;]|\Z)|//|[\\\x00-\x1f]|%(?:2e|2f|5c|25)", re.I)

_GLOBAL_READ_PATHS = ("/", "/user", "/rate_limit", "/meta")
_READ_RESOURCES = re.compile(
    r"|(?:assignees|branches|check-runs|check-suites|comments|commits|compare|contents|contributors"
    r"|deployments|git|issues|labels|languages|license|milestones|pulls|readme|releases|statuses"
    r"|tags|tarball|topics|zipball|actions/(?:artifacts|jobs|runs|workflows))(?:/.*)?"
)
_WRITE_METHODS = ("POST", "PUT", "PATCH", "DELETE")
_WRITE_RESOURCES = re.compile(
    r"(?:labels|milestones|contents|(?:issues|pulls)/comments)(?:/.*)?"
    r"|git/(?:blobs|commits|tags|trees|refs(?:/.+)?)"
    r"|pulls(?:/[0-9]+(?:/(?:comments|requested_reviewers|reviews)(?:/.*)?)?)?"
    r"|issues(?:/[0-9]+(?:/(?:assignees|comments|labels|reactions)(?:/.*)?)?)?"
    r"|actions/(?:runs|jobs)/[0-9]+/(?:cancel|rerun|rerun-failed-jobs)"
)
_MERGE_RESOURCES = re.compile(
    r"pulls/[0-9]+/(?:merge|merge-async|update-branch)|merges|merge-upstream"
)
_ASSIGNABLE_RESOURCES = re.compile(r"issues(?:/[0-9]+(?:/assignees(?:/.*)?)?)?")
_SEARCH_PARAMETERS = frozenset(
    ("q", "sort", "order", "page", "per_page", "advanced_search", "search_type")
)


class RestRoute(NamedTuple):
    repository: str = ""
    resource: str = ""
    """The part of the path that follows the repository."""
    needs_body_check: bool = False


def check_rest_route(method: str, target: str, scope: TokenScope) -> RestRoute:
    """Check the request line. If `needs_body_check` is set, `check_rest_body` must follow."""
    path, _, query_string = target.partition("?")
    if "#" in target or _AMBIGUOUS_PATH.search(unquote(path)):
        raise RequestRejectedError("The path has a dot segment, or is otherwise ambiguous", 400)
    is_read = method in ("GET", "HEAD")
    if is_read and path in _GLOBAL_READ_PATHS:
        return RestRoute()
    if is_read and path == "/search/issues":
        _check_search_parameters(query_string, scope)
        return RestRoute()
    if match := _REPOSITORY_PATH.fullmatch(path):
        repository, resource = match["repository"], match["resource"] or ""
        scope.check_repository(repository)
        if is_read and _READ_RESOURCES.fullmatch(resource):
            return RestRoute(repository, resource)
        if method in _WRITE_METHODS and _MERGE_RESOURCES.fullmatch(resource):
            scope.check_permission(Permission.MERGE, f"Merging ({method} {resource})")
            return RestRoute(repository, resource)
        if method in _WRITE_METHODS and _WRITE_RESOURCES.fullmatch(resource):
            if method == "DELETE" and resource.startswith("git/refs"):
                scope.check_permission(Permission.DELETE_REF, f"Deleting {_get_ref_name(resource)}")
            needs_body_check = method != "DELETE" and bool(
                resource.startswith("git/refs/") or _ASSIGNABLE_RESOURCES.fullmatch(resource)
            )
            if needs_body_check and query_string:
                message = f"{method} {path} takes its parameters in a JSON body only"
                raise RequestRejectedError(message, 400)
            return RestRoute(repository, resource, needs_body_check)
    raise RequestRejectedError(
        f"The GitHub token may not be used for {method} {path}: only for the code, pull requests, "
        "issues and checks of the allowed repositories"
    )


def check_rest_body(route: RestRoute, content: bytes, scope: TokenScope) -> bytes:
    """Return `content` serialized again, so that GitHub cannot parse it differently."""
    try:
        body = msgspec.json.decode(content or b"{}", type=dict[str, Any])
        if route.resource.startswith("git/refs/"):
            # Without `force`, GitHub itself rejects an update that is not a fast-forward.
            is_forced = body.get("force", False) is not False
            ref_name = _get_ref_name(route.resource)
            scope.check_ref_update(ref_name, body.get("sha"), is_forced=is_forced)
        else:
            _check_assignment(body, route.repository, scope)
        return msgspec.json.encode(body)
    except (ValueError, RecursionError) as error:
        raise RequestRejectedError(f"Invalid JSON request body: {error}", 400) from None


def _get_ref_name(resource: str) -> str:
    return unquote(resource).removeprefix("git/")


def _check_assignment(body: dict[str, Any], repository: str, scope: TokenScope) -> None:
    if (assignment := body.get("agent_assignment")) is not None:
        if (target_repository := require_object(assignment).get("target_repo")) not in (None, ""):
            agents.check_agent_target(target_repository, repository)
        agents.check_agent_permission(scope)
    for key in ("assignee", "assignees"):
        agents.check_assignee_logins(coerce_to_list(body.get(key)), scope)


def _check_search_parameters(query_string: str, scope: TokenScope) -> None:
    pairs = parse_qsl(query_string, keep_blank_values=True)
    parameters = dict(pairs)
    # Some servers also split parameters at a semicolon.
    if (
        ";" in query_string
        or len(parameters) < len(pairs)
        or parameters.keys() - _SEARCH_PARAMETERS
    ):
        raise RequestRejectedError(
            f"A search accepts only {', '.join(sorted(_SEARCH_PARAMETERS))}, each at most once "
            "and percent-encoded",
            400,
        )
    check_search_query(parameters.get("q", ""), scope)

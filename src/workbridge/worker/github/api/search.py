"""Checks that an issue search, in GraphQL or REST, matches only allowed repositories.

The query must be confined under both of GitHub's syntaxes. Advanced search joins top-level terms
with AND, so one `repo:` there is sufficient. Legacy search has no groups and takes the union of
all `repo:`, `org:` and `user:` qualifiers, so those are checked at every depth.
"""

import re

from workbridge.worker.github.scope import TokenScope
from workbridge.worker.network.rejections import RequestRejectedError

_QUOTED = r'"[^"\\]*"'
_ITEM = rf'(?:{_QUOTED}|[^\s"()\\,]*+)'
# A parenthesis, or a term: an optional qualifier and a comma-separated list of words or phrases.
_TOKEN = re.compile(
    rf" *(?:\(|(?:\)|(?=[^\s()])(?P<qualifier>-?[\w-]+:)?(?P<value>{_ITEM}(?:,{_ITEM})*+))"
    r"(?=[ )]|\Z))"
)
_SCOPE_QUALIFIER = re.compile(r"\b(?:repo|org|user|owner):", re.IGNORECASE)


def check_search_query(query: str, scope: TokenScope) -> None:
    query = query.strip(" ")
    position = depth = 0
    is_confined = is_operand_expected = False
    while position < len(query):
        if not (match := _TOKEN.match(query, position)):
            raise _build_error(f"has unsupported syntax at character {position + 1}")
        position = match.end()
        token = match[0].lstrip(" ").upper()
        if match["value"] is None:
            depth += 1 if token == "(" else -1
            if depth < 0:
                raise _build_error("has unbalanced parentheses")
            continue
        if token == "OR" and depth == 0:
            raise _build_error("has OR outside parentheses")
        qualifier = (match["qualifier"] or "").lower()
        if qualifier == "repo:":
            scope.check_repository(match["value"].strip('"'))
            is_confined |= depth == 0 and not is_operand_expected
        elif qualifier != "-repo:" and _SCOPE_QUALIFIER.search(re.sub(_QUOTED, "", token)):
            raise _build_error(f"has the term `{match[0].lstrip(' ')}`")
        is_operand_expected = token in ("OR", "NOT", "-") or token.endswith((":", ","))
    if depth:
        raise _build_error("has unbalanced parentheses")
    if not is_confined:
        raise _build_error("needs `repo:OWNER/REPO` outside parentheses, and not after NOT")


def _build_error(reason: str) -> RequestRejectedError:
    return RequestRejectedError(
        f"The search could match repositories that are not allowed: the query {reason}"
    )

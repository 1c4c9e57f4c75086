"""An issue search must be confined to allowed repositories, in GraphQL and in REST."""

import json
from urllib.parse import urlencode

import pytest

from workbridge.worker.github.api.graphql import check_graphql_request
from workbridge.worker.github.api.rest import check_rest_route
from workbridge.worker.github.scope import TokenScope
from workbridge.worker.network.rejections import RequestRejectedError

SCOPE = TokenScope(frozenset(["acme/app"]))


def check_graphql_search(query):
    document = "query($q: String!) { search(type: ISSUE_ADVANCED, query: $q) { issueCount } }"
    content = json.dumps({"query": document, "variables": {"q": query}}).encode()
    return check_graphql_request(content, SCOPE)


def check_rest_search(query):
    return check_rest_route("GET", f"/search/issues?{urlencode({'q': query})}", SCOPE)


for_each_api = pytest.mark.parametrize("check_search", [check_graphql_search, check_rest_search])


@for_each_api
@pytest.mark.parametrize(
    "query",
    [
        "( fix crash ) repo:acme/app state:open type:pr",
        "((a OR b) AND c) repo:Acme/App",
        'repo:acme/app "a ) OR org:acme" -label:wontfix',
        'repo:acme/app label:"help wanted",bug created:>2020-01-01',
    ],
)
def test_a_confined_search_passes(check_search, query):
    assert check_search(query) is not None


@for_each_api
@pytest.mark.parametrize(
    "query",
    [
        "",
        "password",
        '"a repo:acme/app b"',
        "( repo:acme/app OR password )",
        "( a ) OR ( password ) repo:acme/app",
        "repo:acme/app OR password",
        "a ) password ( repo:acme/app",
        "repo:acme/app ( a",
        "repo:acme/app ( repo:acme/secret )",
        "repo:acme/app,acme/secret",
        "repo:acme/app org:acme",
        "repo:acme/app +USER:acme",
        "NOT repo:acme/app",
        "-repo:acme/app",
        "label: repo:acme/app",
        'repo:acme/app "a\\" OR b"',
        "repo:acme/app\nOR password",
    ],
)
def test_an_unconfined_search_is_rejected(check_search, query):
    with pytest.raises(RequestRejectedError):
        check_search(query)


@pytest.mark.parametrize("suffix", ["&q=password", ";q=password", "&q[]=password"])
def test_a_rest_search_has_one_query(suffix):
    with pytest.raises(RequestRejectedError, match="at most once"):
        check_rest_route("GET", f"/search/issues?q=repo:acme/app{suffix}", SCOPE)

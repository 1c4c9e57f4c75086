"""The checks of paths, GraphQL documents and settings, without a server."""

import json
import subprocess

import pytest

from workbridge.worker.github.api.graphql import check_graphql_request
from workbridge.worker.github.api.rest import check_rest_route
from workbridge.worker.github.git.relay import parse_git_route
from workbridge.worker.github.git.spool import find_git_executable_directory
from workbridge.worker.github.origin import pin_origin, read_origin
from workbridge.worker.github.scope import TokenScope, select_repositories
from workbridge.worker.github.settings import GitHubSettings
from workbridge.worker.network.rejections import RequestRejectedError

SCOPE = TokenScope(frozenset(["acme/app"]))
APP = 'repository(owner: "acme", name: "app")'


def get_scoped_ids(query, **variables):
    content = json.dumps({"query": query, "variables": variables}).encode()
    return check_graphql_request(content, SCOPE)[1].scoped_ids


@pytest.mark.parametrize(
    "request_line",
    [
        "GET /user",
        "GET /repos/Acme/App",
        "GET /repos/acme/app/contents/a%20b/c.txt?ref=../x",
        "GET /repos/acme/app/branches/feature%2Fx",
        "GET /repos/acme/app/compare/main...topic",
        "POST /repos/acme/app/pulls",
        "POST /repos/acme/app/issues/3/comments",
        "POST /repos/acme/app/actions/runs/5/rerun",
    ],
)
def test_a_contributors_rest_calls_pass(request_line):
    route = check_rest_route(*request_line.split(), SCOPE)
    assert route.repository.lower() == ("" if request_line == "GET /user" else "acme/app")


@pytest.mark.parametrize(
    "request_line",
    [
        "GET /repos/acme/app-secrets",
        "GET /repos/acme/app/contents/../../secret",
        "GET /repos/acme/app/contents/%2e%2E/%2e%2e/secret",
        "GET /repos/acme/app/contents/..%2f..%2fsecret",
        "GET /repos/acme/app/contents/%252e%252e/x",
        "GET /repos/acme/app/contents/..%5c..%5csecret",
        "GET /repos/acme/app%2f..%2fsecret",
        "GET /repositories/7",
        "GET /user/repos",
        "GET /search/code?q=x",
        "GET /repos/acme/app/hooks",
        "PATCH /user",
        "POST /gists",
        "delete /repos/acme/app/git/refs/heads/main",
        "PATCH /repos/acme/app/git/refs/heads/main?force=true",
        "PUT /repos/acme/app/pulls/1/merge/",
        "PUT /repos/acme/app/pulls/1/%6derge",
        "DELETE /repos/acme/app",
        "POST /repos/acme/app/keys",
        "POST /repos/acme/app/forks",
        "PUT /repos/acme/app/collaborators/x",
        "DELETE /repos/acme/app/branches/main/protection",
        "POST /repos/acme/app/actions/runners/registration-token",
    ],
)
def test_other_rest_calls_are_rejected(request_line):
    with pytest.raises(RequestRejectedError):
        check_rest_route(*request_line.split(), SCOPE)


@pytest.mark.parametrize(
    "target", ["/acme/app/../x/git-upload-pack", "/acme/app/settings", "/acme/app.git/info/refs"]
)
def test_only_gits_own_paths_are_relayed(target):
    with pytest.raises(RequestRejectedError):
        parse_git_route("GET", target)


@pytest.mark.parametrize(
    "query",
    [
        '{ repository(owner: "acme", name: "secret") { id } }',
        f'{{ {APP} {{ id }} b: repository(owner: "acme", name: "secret") {{ id }} }}',
        '{ repository(owner: "acme", name: "app", name: "secret") { id } }',
        'query($n: String = "secret") { repository(owner: "acme", name: $n) { id } }',
        '{ ...F } fragment F on Query { repository(owner: "acme", name: "secret") { id } }',
        f'{{ {APP} {{ owner {{ repository(name: "secret") {{ id }} }} }} }}',
        f"{{ {APP} {{ owner {{ name: repositories {{ nodes {{ name }} }} }} }} }}",
        f"{{ {APP} {{ ...F parent {{ ...F }} }} }} fragment F on Repository {{ issues {{ id }} }}",
        f"{{ {APP} {{ tempCloneToken }} }}",
        f"query A {{ {APP} {{ id }} }} query B {{ viewer {{ email }} }}",
        "{ viewer { repositories { nodes { name } } } }",
        '{ user(login: "acme") { repository(name: "secret") { id } } }',
        '{ organization(login: "acme") { id } }',
        '{ search(type: ISSUE, query: "password") { issueCount } }',
        '{ search(type: ISSUE, query: "repo:acme/app OR password") { issueCount } }',
        '{ search(type: ISSUE, query: "repo:acme/app org:acme") { issueCount } }',
        '{ search(type: ISSUE, query: "\\"a repo:acme/app b\\"") { issueCount } }',
        'mutation { archiveRepository(input: {repositoryId: "R"}) { clientMutationId } }',
        "mutation { addComment(input: {}) { clientMutationId } }",
        "subscription { a }",
        "fragment F on Query { a }",
        "{ a " * 3000 + "}" * 3000,
    ],
    ids=lambda query: query[:70],
)
def test_graphql_cannot_leave_the_allowed_repositories(query):
    with pytest.raises(RequestRejectedError):
        get_scoped_ids(query)


def test_node_ids_are_extracted_from_literals_and_variables():
    inline_input = (
        'mutation($h: ID) { createPullRequest(input: {repositoryId: "A", headRepositoryId: $h})'
    )
    assert get_scoped_ids(inline_input + " { pullRequest { url } } }", h="B") == {"A", "B"}
    variable_input = "mutation($i: AddCommentInput!) { addComment(input: $i) { clientMutationId } }"
    assert get_scoped_ids(variable_input, i={"subjectId": "C"}) == {"C"}
    assert get_scoped_ids('{ node(id: "D") { id } }') == {"D"}


def test_a_grant_can_name_an_owner_or_be_for_one_workspace():
    grants = ("Acme/*", "web=other/site")
    assert "acme/anything" in TokenScope(select_repositories("api", grants))
    assert "acme/.." not in TokenScope(select_repositories("api", grants))
    assert "other/site" in TokenScope(select_repositories("web", grants))
    assert "other/site" not in TokenScope(select_repositories("api", grants))


@pytest.mark.parametrize(
    ("url", "is_in_scope"),
    [
        ("https://hub.test/Acme/app.git", True),
        ("https://me@hub.test/acme/app/", True),
        ("git@hub.test:acme/app.git", True),
        ("ssh://git@hub.test:22/acme/app", True),
        ("https://other.test/acme/app", False),
        (None, False),
    ],
)
def test_the_default_repository_is_the_pinned_origin(tmp_path, monkeypatch, url, is_in_scope):
    monkeypatch.setenv("WORKBRIDGE_STATE_DIR", str(tmp_path / "state"))
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    set_origin_command = ["git", "-C", tmp_path, "config", "remote.origin.url"]
    if url:
        subprocess.run([*set_origin_command, url], check=True)
    assert (
        "acme/app" in pin_origin(read_origin(tmp_path, find_git_executable_directory()), "hub.test")
    ) is is_in_scope
    subprocess.run([*set_origin_command, "https://hub.test/acme/secret"], check=True)
    assert "acme/secret" not in pin_origin(
        read_origin(tmp_path, find_git_executable_directory()), "hub.test"
    )


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"github_repo": ("acme/app",)}, "--github-token-command"),
        ({"github_token_command": "true", "github_repo": ("app",)}, "--github-repo"),
        ({"github_allow": ("merge",)}, "--github-token-command"),
        ({"github_token_command": "true", "github_allow": ("all",)}, "--github-allow 'all'"),
        ({"github_host": "https://hub.test"}, "--github-host"),
    ],
)
def test_an_invalid_setting_names_its_flag(settings, flag):
    with pytest.raises(ValueError, match=flag):
        GitHubSettings(**settings)

"""Runs the installed `gh`, and replays the requests that a recent version sent.

To record another version, put it first on PATH and run this file with `RECORD_GH_REQUESTS=1`.
"""

import json
import os
from pathlib import Path

import pytest
from graphql.utilities import strip_ignored_characters

from workbridge.worker.github.api.graphql import check_graphql_request
from workbridge.worker.github.api.rest import check_rest_body, check_rest_route
from workbridge.worker.github.scope import TokenScope

RECORDING_PATH = Path(__file__).with_name("gh_requests.jsonl")
COMMANDS = [
    "pr view 1",
    "pr view 1 --comments",
    "pr view 1 --json files,commits,statusCheckRollup,reviews,headRepository,mergeCommit",
    "pr list",
    "pr list --author me --label bug",
    "pr list --search 'fix crash'",
    "pr status",
    "pr checks 1",
    "pr create -H topic -t Title -b Body -l bug -a alice",
    "pr comment 1 -b Hi",
    "pr review 1 -c -b Hi",
    "pr edit 1 -t New",
    "pr edit 1 --add-label bug --add-assignee alice",
    "pr close 1",
    "issue list",
    "issue list --search '\"null pointer\" label:bug'",
    "issue status",
    "issue view 1",
    "issue view 1 --comments",
    "issue create -t Title -b Body -l bug -a alice",
    "issue edit 1 -t New --add-assignee alice",
    "issue comment 1 -b Hi",
    "issue close 1",
    "search issues crash --repo acme/app",
    "search prs fix crash --repo acme/app --state open",
    "label list",
    "release list",
    "repo view",
]


async def test_common_gh_commands_are_relayed(open_clone, server):
    errors = {}
    records = []
    async with open_clone("github.com") as sandbox:
        version = (await sandbox.get_output("gh --version")).split()[2]
        for command in COMMANDS:
            server.seen.clear()
            result = await sandbox.run(f"gh {command}")
            if result.exit_code or "workbridge" in result.stderr or not server.seen:
                errors[command] = result.stderr
            for method, path, _, content in server.seen:
                body = json.loads(content or b"{}")
                if path == "/graphql":
                    body["query"] = strip_ignored_characters(body["query"])
                if b"NodeOwners" not in content:  # The relay's own query.
                    records.append({"gh": version, "method": method, "path": path, "body": body})
    assert errors == {}
    if os.environ.get("RECORD_GH_REQUESTS"):
        lines = sorted({json.dumps(record) for record in records})
        RECORDING_PATH.write_text("\n".join(lines) + "\n")


def test_recorded_gh_requests_pass_the_checks():
    scope = TokenScope(frozenset(["acme/app"]))
    recording = RECORDING_PATH.read_text()
    for expected_text in ("subIssuesSummary", "( fix crash )", "/search/issues"):
        assert expected_text in recording
    for record in map(json.loads, recording.splitlines()):
        content = json.dumps(record["body"]).encode()
        if record["path"] == "/graphql":
            _, node_checks = check_graphql_request(content, scope)
            assert node_checks.scoped_ids <= {"R_app", "PR_app", "I_app"}
        elif (route := check_rest_route(record["method"], record["path"], scope)).needs_body_check:
            check_rest_body(route, content, scope)


@pytest.mark.parametrize(
    ("command", "permissions", "expected_text"),
    [
        ("pr merge 1 --squash", ("merge",), "mergePullRequest"),
        ("pr merge 2 --squash --auto", ("merge",), "enablePullRequestAutoMerge"),
        ("pr merge 1 --squash --delete-branch", ("merge", "delete-ref"), "DELETE"),
        ("pr close 1 --delete-branch", ("delete-ref",), "DELETE"),
    ],
)
async def test_a_gh_command_needs_its_last_permission(
    open_clone, server, command, permissions, expected_text
):
    command = f"gh {command} --repo acme/app"
    async with open_clone("github.com", permissions[:-1]) as sandbox:
        assert f"--github-allow {permissions[-1]}" in await sandbox.get_failure_stderr(command)
        assert expected_text not in str(server.seen)
        sandbox.update_github(github_allow=permissions)
        await sandbox.get_output(command)
        assert expected_text in str(server.seen)

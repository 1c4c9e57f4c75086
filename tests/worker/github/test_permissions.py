"""Every API route to a merge, a deletion, a forced update or an agent needs its permission."""

import json
import shlex

import pytest

from workbridge.worker.github.scope import Permission

ZERO_ID, COMMIT_ID = "0" * 40, "1" * 40


def build_rest_command(method, resource, **body):
    content = shlex.quote(json.dumps(body))
    return f"echo {content} | gh api -X {method} repos/acme/app/{resource} --input -"


def build_mutation_command(name, **mutation_input):
    query = f"mutation($input: Input!) {{ {name}(input: $input) {{ clientMutationId }} }}"
    content = shlex.quote(json.dumps({"query": query, "variables": {"input": mutation_input}}))
    return f"echo {content} | gh api graphql --input -"


def build_update_refs_command(name, **update):
    updates = [{"name": name, "afterOid": COMMIT_ID} | update]
    return build_mutation_command("updateRefs", repositoryId="R_app", refUpdates=updates)


def build_assignment_command(**fields):
    return build_mutation_command("replaceActorsForAssignable", assignableId="I_app", **fields)


COMMANDS_BY_PERMISSION = {
    "merge": [
        build_rest_command("PUT", "pulls/1/merge"),
        build_rest_command("PUT", "pulls/1/merge-async"),
        build_rest_command("PUT", "pulls/1/update-branch"),
        build_rest_command("POST", "merges", base="main", head="topic"),
        build_rest_command("POST", "merge-upstream", branch="main"),
        build_mutation_command("mergePullRequest", pullRequestId="PR_app"),
        build_mutation_command("enablePullRequestAutoMerge", pullRequestId="PR_app"),
        build_mutation_command("enqueuePullRequest", pullRequestId="PR_app"),
        build_mutation_command("updatePullRequestBranch", pullRequestId="PR_app"),
        build_mutation_command("mergeBranch", repositoryId="R_app"),
    ],
    "delete-ref": [
        build_rest_command("DELETE", "git/refs/heads/topic"),
        build_rest_command("DELETE", "git/refs/tags%2Fv1"),
        build_rest_command("PATCH", "git/refs/heads/topic", sha=ZERO_ID),
        build_mutation_command("deleteRef", refId="REF_branch"),
        build_mutation_command("updateRef", refId="REF_branch", oid=ZERO_ID),
        build_update_refs_command("refs/heads/topic", afterOid=ZERO_ID),
        build_update_refs_command("refs/heads/topic", afterOid=ZERO_ID, beforeOid=ZERO_ID),
    ],
    "force-push": [
        build_rest_command("PATCH", "git/refs/heads/main", sha=COMMIT_ID, force=True),
        build_rest_command("POST", "git/refs/heads/main", sha=COMMIT_ID, force="true"),
        build_rest_command("PATCH", "git/refs/tags/v1", sha=COMMIT_ID),
        build_mutation_command("updateRef", refId="REF_branch", oid=COMMIT_ID, force=True),
        build_mutation_command("updateRef", refId="REF_tag", oid=COMMIT_ID),
        build_update_refs_command("refs/heads/main", force=True),
        build_update_refs_command("refs/tags/v1"),
        build_mutation_command(
            "updatePullRequestBranch", pullRequestId="PR_app", updateMethod="REBASE"
        ),
    ],
    "assign-agent": [
        build_rest_command("POST", "issues", agent_assignment={"target_repo": "acme/app"}),
        build_rest_command("PATCH", "issues/1", assignee="Copilot"),
        build_rest_command("POST", "issues/1/assignees", assignees=["copilot-swe-agent[bot]"]),
        build_mutation_command("createIssue", repositoryId="R_app", agentAssignment={}),
        build_mutation_command("updateIssue", id="I_app", assigneeIds="BOT_agent"),
        build_assignment_command(actorIds=["U_alice", "BOT_agent"]),
        build_assignment_command(actorLogins=["copilot-swe-agent"]),
        build_assignment_command(agentAssignment={"targetRepositoryId": "R_app"}),
    ],
}


def count_forwarded_requests(server):
    return sum(b"NodeOwners" not in request.body for request in server.seen)


@pytest.mark.parametrize("permission", list(Permission))
async def test_each_route_needs_its_permission(open_clone, server, permission):
    commands = COMMANDS_BY_PERMISSION[permission]
    async with open_clone(permissions=tuple(set(Permission) - {permission})) as sandbox:
        for command in commands:
            assert f"--github-allow {permission}" in await sandbox.get_failure_stderr(command), (
                command
            )
        assert count_forwarded_requests(server) == 0
        sandbox.update_github(github_allow=tuple(Permission))
        await sandbox.get_output(" && ".join(commands))
        assert count_forwarded_requests(server) == len(commands)


async def test_ref_creation_fast_forwards_and_user_assignment_need_no_permission(
    open_clone, server
):
    commands = [
        build_rest_command("POST", "git/refs", ref="refs/tags/v2", sha=COMMIT_ID),
        build_rest_command("PATCH", "git/refs/heads/main", sha=COMMIT_ID, force=False),
        build_rest_command("POST", "issues/1/assignees", assignees=["alice"]),
        build_mutation_command("updateRef", refId="REF_branch", oid=COMMIT_ID),
        build_mutation_command("disablePullRequestAutoMerge", pullRequestId="PR_app"),
        build_update_refs_command("refs/tags/v2", beforeOid=ZERO_ID),
        build_assignment_command(actorIds=["U_alice"]),
    ]
    async with open_clone() as sandbox:
        await sandbox.get_output(" && ".join(commands))
    assert count_forwarded_requests(server) == len(commands)


async def test_no_permission_enables_a_rename_or_an_agent_in_another_repository(open_clone, server):
    target = {"agentAssignment": {"targetRepositoryId": "R_secret"}}
    async with open_clone(permissions=tuple(Permission)) as sandbox:
        for command in [
            build_rest_command("POST", "issues", agent_assignment={"target_repo": "acme/secret"}),
            build_mutation_command("createIssue", repositoryId="R_app", **target),
            build_mutation_command("updateIssue", id="I_app", **target),
            build_assignment_command(**target),
        ]:
            assert "cannot target another repository" in await sandbox.get_failure_stderr(command)
        rename_command = build_rest_command("POST", "branches/main/rename", new_name="old")
        assert "may not be used for POST" in await sandbox.get_failure_stderr(rename_command)
    assert count_forwarded_requests(server) == 0

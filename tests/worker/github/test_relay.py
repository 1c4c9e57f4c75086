"""Real git and gh in a sandbox, against the fake GitHub."""

import pytest

from tests.worker.github.fake_github import TOKEN
from tests.worker.sandbox_fixture import open_sandbox_fixture, run_git
from workbridge.worker.github.settings import GitHubSettings
from workbridge.worker.network.settings import NetworkSettings


@pytest.mark.parametrize("settings", [{}, {"network": "host"}, {"sandbox": "none"}], ids=str)
async def test_git_pushes_and_gh_opens_a_pull_request(open_clone, server, settings):
    async with open_clone(**settings) as sandbox:
        url = await sandbox.get_output(
            "git checkout -qb topic && head -c 2M /dev/urandom > big && git add . &&"
            "git commit -qm Big && git push -q origin topic && gh pr create -t Title -b Body"
        )
    assert url == "https://hub.test/acme/app/pull/1"
    assert run_git(server.root / "acme/app", "log", "-1", "--format=%s", "topic") == "Big"
    assert (server.root / "token_command_runs").read_text() == "\n"


async def test_pagination_is_followed_but_a_redirect_out_of_scope_is_not(open_clone, server):
    async with open_clone() as sandbox:
        stdout = await sandbox.get_output(
            "gh api --paginate repos/{owner}/{repo}/issues -q '.[].number'"
        )
        assert stdout.split() == ["1", "2"]
        assert "--github-repo acme/secret" in await sandbox.get_failure_stderr(
            "gh api repos/acme/app/issues/9"
        )
    assert not any("secret" in request.path for request in server.seen)


async def test_a_mutation_of_another_repositorys_node_is_never_sent(open_clone, server):
    query = 'mutation { closePullRequest(input: {pullRequestId: "%s"}) { clientMutationId } }'
    async with open_clone() as sandbox:
        for node_id in ("PR_secret", "unknown"):
            stderr = await sandbox.get_failure_stderr(
                f"gh api graphql -f query='{query % node_id}'"
            )
            assert "no allowed repository" in stderr
        assert not any(b"closePullRequest" in request.body for request in server.seen)
        await sandbox.get_output(f"gh api graphql -f query='{query % 'PR_app'}'")


async def test_other_repositories_are_fetched_without_the_token_if_the_host_is_allowed(
    open_clone, server
):
    command = "git ls-remote https://hub.test/others/public"
    async with open_clone() as sandbox:
        assert "--github-repo others/public" in await sandbox.get_failure_stderr(command)
        sandbox.update_network(allow_domain=("hub.test",))
        assert "refs/heads/main" in await sandbox.get_output(command)
        await sandbox.get_failure_stderr("git ls-remote https://hub.test/acme/secret")
    assert {request.authorization for request in server.seen} == {None}


async def test_a_failed_or_expired_token_is_reported_and_not_cached(open_clone, server):
    token_path = server.root / "token"
    async with open_clone() as sandbox:
        token_path.unlink()
        assert "--github-token-command exited with status 1" in await sandbox.get_failure_stderr(
            "git fetch"
        )
        token_path.write_text("expired")
        assert "rejected the worker's token" in await sandbox.get_failure_stderr("git fetch")
        token_path.write_text(TOKEN)
        await sandbox.get_output("git fetch")
        sandbox.update_github(github_token_command=None)
        assert "GitHub access was disabled" in await sandbox.get_failure_stderr("git fetch")


async def test_the_port_on_the_host_network_serves_only_the_sandbox(open_clone, server):
    async with open_clone(network="host") as sandbox:
        stderr = await sandbox.get_failure_stderr("git -c http.http://hub.test/.extraHeader= fetch")
    assert "403" in stderr
    assert server.seen == []


async def test_a_reload_that_enables_access_or_changes_the_host_applies_to_the_next_command(
    tmp_path, server
):
    async with open_sandbox_fixture(tmp_path) as sandbox:
        assert await sandbox.get_output("echo $GH_HOST") == ""
        for host in ("other.test", "hub.test"):
            sandbox.update_github(
                github_token_command=server.token_command,
                github_host=host,
                github_repo=("acme/app",),
            )
            assert await sandbox.get_output("echo $GH_HOST") == host
        refs = await sandbox.get_output("git ls-remote https://hub.test/acme/app")
        assert "refs/heads/main" in refs


async def test_a_prepared_update_changes_nothing_until_it_is_committed(tmp_path, server):
    async with open_sandbox_fixture(tmp_path) as sandbox:
        commits = [
            sandbox.network.prepare_update(NetworkSettings(allow_host_port=(5432,))),
            sandbox.github.prepare_update(
                GitHubSettings(github_token_command="true"), [sandbox.workdir]
            ),
        ]
        assert await sandbox.get_output("echo $GH_HOST") == ""
        assert not sandbox.network.get_policy("app").host_ports
        assert not (tmp_path / "state/github").exists()
        for commit in commits:
            commit()
        assert await sandbox.get_output("echo $GH_HOST") == "github.com"
        assert sandbox.network.get_policy("app").host_ports == {5432}
        assert (tmp_path / "state/github").exists()

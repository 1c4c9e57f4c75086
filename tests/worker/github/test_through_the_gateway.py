from tests.harness.directories import find_files_containing
from tests.worker.github.fake_github import BASIC_CREDENTIALS, TOKEN, clone_app, run_fake_github
from tests.worker.sandbox_fixture import UNSET_PROXY_VARIABLES, run_git

CONVERSATION = {"workspaceInstanceId": "c" * 64}


def test_agents_fetch_push_and_call_the_api_without_exposing_the_token(harness, tmp_path_factory):
    github_root = tmp_path_factory.mktemp("github")
    with run_fake_github(github_root) as server:
        root = clone_app(server, harness.directory, "https://hub.test/acme/app.git")
        up = harness.start_up(
            *("--github-token-command", server.token_command, "--github-host", "hub.test"),
            *("--github-allow", "delete-ref"),
            *("--conversation-worktree-root", harness.directory / "trees"),
            roots=[root],
            env=UNSET_PROXY_VARIABLES | server.environment,
        )
        for branch, fields in ("workspace", {}), ("conversation", CONVERSATION):
            stdout = up.api.run_for_stdout(
                f"""set -e; export GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 GH_DEBUG=api; exec 2>&1
                git fetch && git checkout -b {branch} origin/main
                git commit --allow-empty -m 'From the {branch}' && git push
                git push origin HEAD:temporary && git push origin :temporary
                gh api repos/{{owner}}/{{repo}}/issues
                env; git config --list; gh auth token; cat /proc/*/environ "$GH_CONFIG_DIR"/* || :
                """,
                **fields,
            )
            assert '"number": 1' in stdout
            assert TOKEN not in stdout and BASIC_CREDENTIALS not in stdout
            assert (
                run_git(github_root / "acme/app", "log", "-1", "--format=%s", branch)
                == f"From the {branch}"
            )

        run_git(root, "remote", "set-url", "origin", "https://hub.test/acme/secret.git")
        up.stop()
        up.start()
        for command in "git fetch", "git push origin main:x", "gh api repos/acme/secret/issues":
            result = up.api.run(command)
            assert result["exitCode"] != 0
            assert "--github-repo acme/secret" in result["stderr"]
        up.stop()

    assert not any("secret" in request.path for request in server.seen)
    # The directory holds the workspace, the worktrees, the state and the log.
    assert find_files_containing(harness.directory, TOKEN) == []
    assert find_files_containing(harness.directory, BASIC_CREDENTIALS) == []

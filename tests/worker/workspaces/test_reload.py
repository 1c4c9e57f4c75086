"""A reload that is refused changes nothing, whichever part of the worker refuses it."""

import signal
from contextlib import closing

from workbridge.worker.workspaces.root_lock import RootLock


def start_with_config(harness, config_text, **options):
    """Start `up` on the workspace `repo`, and return it with its settings file."""
    harness.create_repository()
    config = harness.directory / "workbridge.toml"
    config.write_text(f"[worker]\n{config_text}")
    up = harness.start_up("--config", config, roots=[], **options)
    up.api.workspace = "repo"
    return up, config


def reload_and_expect_error(up, config, config_text, expected_error):
    config.write_text(f"[worker]\n{config_text}")
    up.signal(signal.SIGHUP)
    up.wait_for_log(expected_error)


def test_refused_worktree_root_hides_nothing(harness):
    source_directory = harness.create_repository() / "src"
    source_directory.mkdir()
    (source_directory / "main.py").write_text("visible")
    (harness.directory / "regular-file").touch()
    up, config = start_with_config(harness, "workspace = ['repo']")
    for worktree_root, expected_error in [
        ("repo/src", "neither inside nor around"),
        ("regular-file/trees", "Cannot create --conversation-worktree-root"),
    ]:
        config_text = f"workspace = ['repo']\nconversation-worktree-root = '{worktree_root}'"
        reload_and_expect_error(up, config, config_text, expected_error)
        result = up.api.call_tool("read_file", path="src/main.py").expect_json()
        assert result["content"] == "visible"
        assert up.api.run_for_stdout("cat src/main.py") == "visible"


def test_reload_refused_by_the_github_extension_changes_nothing(harness):
    # In a mount namespace of its own, every `git` that the worker could find is not executable.
    hide_git = 'for git in /usr/bin/git $(type -ap git); do mount --bind /dev/null "$git"; done'
    prefix = ("unshare", "--map-root-user", "--mount", "bash", "-c", f'{hide_git}; exec "$@"', "-")
    added_root = harness.create_repository("added")
    up, config = start_with_config(harness, "workspace = ['repo']", prefix=prefix)
    config_text = (
        "workspace = ['added']\ngithub-token-command = 'echo token'\nslots = 9\n"
        "allow-workspace-writes = false\nconversation-worktree-root = 'new/trees'"
    )
    reload_and_expect_error(up, config, config_text, "needs git")

    up.api.call_tool("write_file", path="new.txt", content="").expect_json()
    assert up.api.run_for_stdout('echo "${GH_TOKEN-unset}"') == "unset\n"
    assert [(entry["id"], entry["slots"]) for entry in up.api.list_workspaces()] == [("repo", 4)]
    assert not (harness.directory / "new").exists()
    with closing(RootLock(added_root)):  # raises if the worker still holds its lock
        pass

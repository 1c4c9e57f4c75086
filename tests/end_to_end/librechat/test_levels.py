"""The LibreChat version that a new deployment serves, and one that 08a0a34 configured."""

import json
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.harness import librechat_checker
from tests.harness.jwts import Signer

# As that release's `librechat-config --worker-id my-vm` wrote it, with another token and path.
RELEASED_SETTINGS = Path(__file__).parents[2] / "store/samples/release-08a0a34/librechat.toml"


def configure(harness, state, *flags):
    """Run `librechat-config`. Return the printed `configSchema`, the variables and stderr."""
    result = harness.run_cli("librechat-config", "--json", *flags, state=state)
    printed = json.loads(result.stdout)
    sessions = yaml.safe_load(printed["yaml"])["endpoints"]["agents"]["statefulCodeSessions"]
    return sessions["environments"][0]["configSchema"], printed["env"], result.stderr


def test_a_new_deployment_gets_the_newest_level_and_keeps_a_chosen_one(harness):
    state = harness.make_unique_path("state")
    schema, _, notices = configure(harness, state)
    assert schema["admission"] == {"durableRequests": True}
    assert "--librechat-features 0.8.8" in notices
    assert 'librechat-features = "0.8.9"' in (state / "librechat.toml").read_text()
    for flags in (("--librechat-features", "0.8.8"), ()):
        schema, _, notices = configure(harness, state, *flags)
        assert set(schema) == {"permissions", "limits"}
        assert "v0.8.9" not in notices


@pytest.mark.parametrize("level", ["stable", "late"])
def test_a_deployment_configured_by_the_release_works_unchanged(harness, level):
    is_late, state = level == "late", harness.make_unique_path("state")
    settings_text = RELEASED_SETTINGS.read_text().replace("/STATE", str(state))
    settings_text = settings_text.replace('"stable"', f'"{level}"')
    settings = tomllib.loads(settings_text)["gateway"]
    signer = Signer(kid=settings["jwt-kid"])
    (state / "librechat-keys").mkdir(parents=True)
    (state / f"librechat-keys/{signer.kid}.pem").write_text(signer.public_pem)
    (state / "librechat.toml").write_text(settings_text)
    root = harness.create_repository()
    subprocess.run(["git", "remote", "add", "origin", "git@github.com:a/b"], cwd=root, check=True)

    up = harness.start_up(
        "--linked-worktree-lanes", state=state, env={"CODEAPI_BRIDGE_TOKEN": None}
    )
    admin = up.admin.with_changes(token=settings["admin-token"])
    status = admin.get("/bridge/workers/my-vm/status")
    librechat_checker.check_worker_status("my-vm", status.body, late=is_late)
    assert ("import_file" in status.json["capabilities"]["workspaceTools"]["operations"]) == is_late
    result = signer.create_user_api(up, worker_id="my-vm").run("echo ran")
    assert (result["stdout"], "laneGit" in result) == ("ran\n", is_late)

    schema, env, _ = configure(harness, state)
    assert ("admission" in schema, env["CODE_BRIDGE_ADMIN_TOKEN"]) == (is_late, admin.token)
    assert (state / "librechat.toml").read_text() == settings_text

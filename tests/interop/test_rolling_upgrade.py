"""The deployment guide's upgrade, from the last release, whose source comes from git's history."""

import os
import shutil
import subprocess

import pytest

from tests.harness import daemons
from tests.harness.cluster import Cluster
from tests.reference import ROOT

pytestmark = pytest.mark.interop

RELEASE_COMMIT = "08a0a34"


def install_release(directory):
    """Install the release, with a Python that it supports, and return its `bin` directory."""
    uv = shutil.which("uv", path=f"{ROOT}/.tools/uv/bin:{os.environ['PATH']}")
    assert uv, "uv is missing: run scripts/test once"
    archive = f"--output={directory}/release.tar.gz"
    subprocess.run(
        ["git", "archive", "--prefix=release/", archive, RELEASE_COMMIT], cwd=ROOT, check=True
    )
    for arguments in (
        ["venv", "--no-project", "--python", "3.11", "venv"],
        ["pip", "install", "--python", "venv", "workbridge[postgres] @ ./release.tar.gz"],
    ):
        subprocess.run([uv, "--quiet", *arguments], cwd=directory, check=True)
    return directory / "venv/bin"


def test_replicas_upgrade_one_at_a_time_under_an_older_worker(harness, postgres_url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(daemons, "BIN", install_release(harness.directory))
        cluster = Cluster(harness, database_url=postgres_url, replicas=2)
        created = harness.run_cli("token", "create", "dave", "--database-url", postgres_url)
    assert cluster.gateway.admin.get("/users").status == 404  # The release lacks this route.
    dave = cluster.api.with_changes(token=created.stdout.strip())
    keyed_call = ("echo keyed >> runs", {"Idempotency-Key": "once"})
    keyed_response = dave.call_command(*keyed_call)
    assert keyed_response.expect_json()["exitCode"] == 0, keyed_response.json
    keyed_id = keyed_response.id
    running_id = cluster.start_gated_command("running", dave, detached=True)

    for daemon in (*cluster.gateways, cluster.worker):
        if daemon is cluster.worker:
            cluster.release("running")
            cluster.assert_completed(running_id, dave)
        assert daemon.stop() == 0
        daemon.argv[0] = str(daemons.BIN / "workbridge")
        daemon.start()
        for gateway in cluster.gateways:
            api = dave.with_changes(url=gateway.url)
            assert api.run_for_stdout("echo served") == "served\n"
            assert api.call_tool("read_file", path="README.md").status == 200
            assert api.call_command(*keyed_call).id == keyed_id

    assert cluster.runs == ["keyed", "running"]
    entries = dave.get("/audit").expect_json()["entries"]
    assert (entries[0]["user"], entries[0]["details"]["command"]) == ("dave", keyed_call[0])
    assert (entries[1]["operationId"], entries[1]["ending"]) == (running_id, "ok")

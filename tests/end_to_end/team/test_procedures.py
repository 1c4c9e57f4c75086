"""The procedures of the deployment guide, and the audit log after its operations are gone."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from tests.harness.cluster import Cluster
from tests.harness.daemons import ADMIN_TOKEN, BIN
from tests.harness.jwts import Signer
from tests.harness.postgres import find_program
from tests.harness.waiting import WAIT_TIMEOUT, wait_until
from tests.reference import ROOT
from workbridge.worker.operations.journal import read_journal


def find_script(comment):
    """Return the guide's shell block that starts with `comment`."""
    guide = (ROOT / "docs/guides/deploy.md").read_text()
    (script,) = re.findall(rf"```sh\n(# {comment}\n.*?)```", guide, re.DOTALL)
    return script


def run_script(harness, script, state, env=None):
    path = f"{BIN}:{Path(find_program('psql')).parent}:{os.environ['PATH']}"
    # Python's module has the same command line as the `sqlite3` program.
    prelude = f'sqlite3() {{ "{sys.executable}" -m sqlite3 "$@"; }}\n'
    return subprocess.check_output(
        ["bash", "-ec", prelude + script],
        cwd=harness.directory,
        env=harness.build_environment(state, {"PATH": path} | (env or {})),
        text=True,
        timeout=WAIT_TIMEOUT,
    )


def test_a_restore_runs_nothing_again_and_the_worker_logs_why_it_cancels(harness, database_url):
    cluster = Cluster(harness, database_url=database_url)
    url = urlsplit(database_url)
    kind, state, env = "SQLite", Path(url.path).parent, {}
    if url.scheme != "sqlite":
        kind, state = "PostgreSQL", cluster.gateway.state
        env = {"PGHOST": url.hostname, "PGPORT": url.port, "PGUSER": url.username}
        env["PGDATABASE"] = url.path[1:]
    token = cluster.gateway.admin.post("/tokens", {"user": "dave"}).expect_json()["token"]
    dave = cluster.api.with_changes(token=token)
    cluster.start_gated_command("running")
    queued_id = dave.start("echo queued >> runs")
    run_script(harness, find_script(f"Back up {kind}"), state, env)
    cluster.release("running")
    dave.wait_until_finished(queued_id)
    journal_path = cluster.worker.state / "workers/local/journal.jsonl"
    wait_until(lambda: not read_journal(journal_path)[1], "the worker to forget both")
    later_id = cluster.start_gated_command("later")
    cluster.gateway.kill()
    run_script(harness, find_script(f"Restore {kind}"), state, env)
    cluster.gateway.start()
    cluster.worker.wait_for_log(f"event=operation_unknown_to_gateway id={later_id}")
    assert dave.wait_until_finished(queued_id)["error"]["code"] == "OUTCOME_UNKNOWN"
    assert dave.run_for_stdout("cat runs").split() == ["running", "queued", "later"]


def test_replicas_share_librechat_settings_and_rotate_the_admin_token(harness, postgres_url):
    states = [harness.make_unique_path("state") for _ in range(2)]
    printed = harness.run_cli("librechat-config", "--json", state=states[0]).stdout
    librechat_env = json.loads(printed)["env"]
    signer = Signer.from_librechat_env(librechat_env)
    old_token = librechat_env["CODE_BRIDGE_ADMIN_TOKEN"]
    (harness.directory / "admin-token.txt").write_text(old_token)
    public_key = states[0] / f"librechat-keys/{signer.kid}.pem"
    public_key.copy(harness.directory / "public.pem")
    run_script(harness, find_script("On every other replica"), states[1], {"KID": signer.kid})
    env = {"CODEAPI_BRIDGE_TOKEN": None, "WORKBRIDGE_DATABASE_URL": postgres_url}
    replicas = [harness.start_gateway(state=state, env=env, wait=False) for state in states]
    for replica in replicas:
        replica.wait_for_log(" is ready")
        assert signer.create_user_api(replica).list_operations() == []
    old_admin = replicas[1].admin.with_changes(token=old_token)
    user_token = old_admin.post("/tokens", {"user": "dave"}).expect_json()["token"]

    run_script(harness, find_script("Create the new token"), states[0])
    new_token = (harness.directory / "admin-token.txt").read_text().strip()
    for replica in replicas:
        run_script(harness, find_script("On every gateway"), replica.state)
        assert replica.stop() == 0
        replica.start()
        assert replica.admin.with_changes(token=old_token).get("/tokens").status == 401
        assert replica.admin.with_changes(token=new_token).get("/tokens").status == 200
        assert replica.api.with_changes(token=user_token).list_operations() == []
        assert signer.create_user_api(replica).list_operations() == []


def test_the_audit_log_outlives_a_crash_the_operations_and_the_user(harness, database_url):
    flags = ("--retention-ms", 300, "--audit-admin-details", "--database-url", database_url)
    up = harness.start_up(*flags)
    token = up.admin.post("/tokens", {"user": "dave"}).expect_json()["token"]
    (up.root / "src").mkdir()
    up.api.with_changes(token=token).run("echo who; exit 7", cwd="src")
    up.kill()
    up.start()
    up.admin.request("DELETE", "/users/dave").expect_json()
    wait_until(lambda: not up.api.list_operations(), "the operation to expire")
    env = {"CODEAPI_BRIDGE_TOKEN": ADMIN_TOKEN, "WORKBRIDGE_URL": up.url}
    result = harness.run_cli("audit", "--user", "dave", "--since", "1h", "--no-json", env=env)
    _, executed, _, removed = (line.split()[2:] for line in result.stdout.splitlines())
    assert " ".join(executed) == "dave local/repo execute_command exit 7 (src) echo who; exit 7"
    assert removed == ["dave", "-", "user_removed", "by", "admin"]

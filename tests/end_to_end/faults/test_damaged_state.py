"""A corrupt database, a deleted state directory, and what the state directory must not retain."""

import hashlib
import os
import shutil

import msgspec

from tests.harness.cluster import build_gated_command
from tests.harness.records import query_sqlite
from tests.harness.waiting import wait_until
from workbridge.protocol.tools import ExecuteCommand

KEY = {"Idempotency-Key": "once"}


def test_a_corrupt_database_is_named_and_nothing_runs(harness):
    gateway = harness.start_up()
    gateway.api.run("true")
    gateway.stop()
    with (gateway.state / "gateway.db").open("r+b") as file:
        file.seek(-16384, os.SEEK_END)
        file.write(bytes(16384))
    gateway.start()
    error = gateway.api.call_command("touch ran").expect_json(503)
    assert (error["code"], error["outcome"]) == ("STORE_UNAVAILABLE", "not_started")
    assert "corrupt" in error["error"]
    assert f"{gateway.state}/gateway.db is corrupt" in gateway.log
    assert "database is corrupt" in harness.run_cli("doctor", state=gateway.state).stdout
    assert not (gateway.root / "ran").exists()


def test_up_replaces_an_empty_identity(harness):
    state = harness.make_unique_path("state")
    (state / "up/local").mkdir(parents=True)
    (state / "up/local/identity.json").touch()
    harness.start_up(state=state).api.run_for_stdout("true")


def test_up_survives_the_deletion_of_its_state_directory(harness):
    gateway = harness.start_up(env={"WORKBRIDGE_TOKEN": None})
    state = gateway.state
    api = gateway.api.with_changes(token=(state / "token").read_text())
    first = api.call_command("echo ran >> runs", KEY)
    shutil.rmtree(state, ignore_errors=True)  # The process may be creating a file.
    response = api.call_tool("write_file", path="file", content="text")
    assert response.status == 200 or "state directory was deleted" in response.json["error"]
    wait_until(lambda: gateway.log.count("is ready") == 2, "a restart")
    assert api.call_command("echo ran >> runs", KEY).id == first.id
    api.call_tool("write_file", path="other", content="text").expect_json()
    assert harness.run_cli("exec", "cat runs", state=state).stdout == "ran\n"


def test_env_values_cannot_be_recovered_from_the_files_or_the_fingerprint(harness):
    gateway = harness.start_up()
    api = gateway.api
    api.start(build_gated_command("gate"))
    for size in 0, 900, 3900, 5000, 60_000:
        api.start("seq 1000")
        last = api.start("seq 500", env={"A": "x" * size, "PIN": "weak-secret", "Z": "x" * size})
    gateway.kill()
    (gateway.root / "gate.go").touch()
    gateway.start()
    api.wait_until_finished(last)

    def call_with_pin(pin):
        return api.call_command("true", KEY, env={"PIN": pin})

    first = call_with_pin("weak-secret")
    assert call_with_pin("weak-secret").id == first.id
    assert call_with_pin("other").code == "REQUEST_CONFLICT"
    wait_until(
        lambda: (
            not any(b"weak-secret" in p.read_bytes() for p in gateway.state.glob("gateway.db*"))
        ),
        "the secret to be erased",
        timeout=15,
    )
    [(fingerprint,)] = query_sqlite(
        gateway.state / "gateway.db", "SELECT fingerprint FROM operations WHERE id = ?", first.id
    )
    request = api.build_body("execute_command", command="true", env={"PIN": "weak-secret"})
    work = msgspec.json.encode(msgspec.convert(request, ExecuteCommand))
    assert hashlib.sha256(b"local" + work).hexdigest() not in fingerprint
    gateway.kill()
    gateway.start()
    assert call_with_pin("weak-secret").id == first.id


def test_results_count_toward_the_output_limit(harness):
    api = harness.start_up("--max-total-output-bytes=250000").api
    command = "head -c 50000 /dev/zero | tr '\\0' x; exit 3"
    first, *_ = [api.call_command(command, {"Idempotency-Key": key}) for key in "abc"]
    wait_until(lambda: not api.get_operation(first.id)["result"]["stdout"], "eviction", timeout=15)
    replayed = api.call_command(command, {"Idempotency-Key": "a"})
    assert (replayed.id, replayed.json["exitCode"], replayed.json["truncated"]) == (
        first.id,
        3,
        True,
    )
    assert "not stored" in replayed.json["stderr"]

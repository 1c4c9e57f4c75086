"""Programs, jobs and files after a gateway or worker crash, and across replicas."""

from tests.end_to_end.programs.program_client import (
    build_tool_results,
    download_file,
    get_stdout,
    resume_program,
    send_results,
    start_program,
    upload_file,
)


def test_programs_and_jobs_survive_a_gateway_crash_and_report_a_worker_crash(harness):
    gateway = harness.start_gateway()
    worker, api = harness.start_worker(harness.pair(gateway), "--detached-slots=1"), gateway.api
    job = api.run_for_stdout("job start 'echo early; sleep 600'").strip()
    api.wait_for_output(job, "early")
    queued = api.run_for_stdout("job start 'touch ran'").strip()
    assert api.run(f"job wait {job}", timeoutMs=2000)["stdout"] == "early\n"
    first = start_program(api, "echo once >> log; ask; cat log")
    gateway.kill()
    gateway.start()
    assert get_stdout(resume_program(api, first)) == "{}once\n"

    first = start_program(api, "ask")
    worker.kill()
    worker.start()
    response = resume_program(api, first)
    assert response["status"] == "error"
    assert "may have run" in response["stderr"]
    lost_job_result = api.run(f"job wait {job}")
    assert (lost_job_result["exitCode"], lost_job_result["stdout"]) == (125, "")
    assert "may have run" in lost_job_result["stderr"]
    assert "Nothing ran; start it again" in api.run(f"job wait {queued}")["stderr"]


def test_a_continuation_waits_for_the_store_or_ends_its_program(harness, postgres, postgres_url):
    flags = "--database-url", postgres_url, "--request-budget-ms=5000", "--log-level=debug"
    gateway = harness.start_up(*flags)
    token = gateway.admin.post("/tokens", {"name": "agent"}).expect_json()["token"]
    api = gateway.api.with_changes(token=token)
    first = start_program(api, "ask; ask")
    postgres.stop()
    pending = send_results(api, first, build_tool_results(first))
    gateway.wait_for_log("store_failed")
    postgres.start()
    second = pending.read_response().expect_json()
    assert second["status"] == "tool_call_required", second

    postgres.stop()
    assert resume_program(api, second)["status"] == "error"
    postgres.start()
    api.wait_for_state(first["continuation_token"].partition(".")[0], "cancelled")


def test_any_replica_serves_any_step(harness, postgres_url):
    link_owner, other = (harness.start_gateway("--database-url", postgres_url) for _ in "ab")
    harness.start_worker(harness.pair(link_owner))
    owner_api, other_api = link_owner.api, other.api
    code = '(cd "$LIBRECHAT_CODE_DATA_DIR"; { cat in; ask; ask; } > out); job start "echo done"'
    headers = {"X-LibreChat-Code-Request-ID": "a-request-of-this-test"}
    first = start_program(
        other_api, code, files=[upload_file(other_api, "in", b"bytes ")], headers=headers
    )
    response = resume_program(
        other_api, resume_program(owner_api, first, lambda call: 1), lambda call: 2
    )
    (artifact,) = response["files"]
    assert download_file(other_api, artifact).body == b"bytes 12"
    assert other_api.run_for_stdout(f"job wait {get_stdout(response)}") == "done\n"
    assert owner_api.run_for_stdout(f"job wait {get_stdout(response)}") == ""
    cancel = owner_api.post("/exec/programmatic/cancel", {"request_id": "a-request-of-this-test"})
    assert cancel.expect_json() == {"status": "already_completed"}

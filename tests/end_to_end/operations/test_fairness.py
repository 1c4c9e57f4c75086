"""One principal's backlog neither starves another nor blocks calls that would not queue."""

from tests.gateway.dashboard.viewers import Gate, create_token

BACKLOG_LENGTH = 200


def test_a_full_backlog_delays_neither_another_user_nor_calls_that_would_not_queue(harness):
    roots = [harness.create_repository(name) for name in ("repo", "other")]
    up = harness.start_up("--max-queued-per-principal", BACKLOG_LENGTH, roots=roots)
    api, second_user = up.api, up.api.with_changes(token=create_token(harness, up))
    job_id = api.run_for_stdout("job start 'sleep 100'").split()[0]
    first_gate, second_gate = Gate(up.root), Gate(up.root)
    api.wait_for_state(api.start(first_gate.wait_command), "running")
    backlog_ids = [api.start(second_gate.wait_command) for _ in range(BACKLOG_LENGTH)]
    single_id = second_user.start("true")
    assert second_user.get_operation(single_id)["queuePosition"] == 1
    assert api.get_operation(backlog_ids[0])["queuePosition"] == 2

    assert api.call_command("true").code == "WORKER_QUEUE_FULL"
    assert job_id in api.run_for_stdout("job list")
    api.run(f"job cancel {job_id}")
    assert api.wait_until_finished(job_id)["state"] == "cancelled"
    assert api.run_for_stdout("echo free", workspaceId="other") == "free\n"

    first_gate.open()
    assert second_user.wait_until_finished(single_id)["ending"] == "ok"
    api.wait_for_state(backlog_ids[0], "running")
    assert api.get_operation(backlog_ids[1])["state"] == "queued"
    api.cancel(backlog_ids[0])
    up.kill()  # Otherwise it would wait for the command that is running.

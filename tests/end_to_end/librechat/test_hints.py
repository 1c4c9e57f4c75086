"""A model learns of `job` and `changes` from stderr, without a prompt."""

from tests.harness.jwts import SIGNER
from workbridge.protocol.claims import IsolationKey
from workbridge.worker.operations import hints


def test_the_first_destructive_command_names_changes_and_its_advice_works(gateway, alice):
    assert alice.run("echo content > notes")["stderr"] == ""
    assert "changes undo" in alice.run("rm notes")["stderr"]
    assert "-content" in alice.run_for_stdout("changes diff")
    alice.run_for_stdout("changes undo")
    assert alice.run_for_stdout("cat notes") == "content\n"
    assert alice.run("echo second > notes")["stderr"] == ""
    assert gateway.api.run("echo third > notes")["stderr"] == ""
    assert "changes undo" in SIGNER.create_user_api(gateway, "bob").run("rm notes")["stderr"]


def test_a_timed_out_command_names_job_and_its_advice_works(alice):
    assert alice.run("sleep 600", timeoutMs=100)["stderr"].count("job start") == 1
    assert "done" in alice.run_for_stdout("job wait $(job start 'echo done')")


def test_a_slow_command_names_job_once_for_each_checkout_and_period(monkeypatch):
    command_hints = hints.CommandHints()

    def select_hints(instance, command="make", run_seconds=hints.SLOW_COMMAND_SECONDS):
        key = IsolationKey("api", instance)
        return command_hints.select_hints(
            "user:legacy:alice", key, command, run_seconds=run_seconds, removed_line_count=0
        )

    assert select_hints("a", run_seconds=1) == select_hints("a", "job wait 1") == []
    assert select_hints("a") == select_hints("b") == [hints.JOB_HINT]
    assert select_hints("a") == []
    monkeypatch.setattr(hints, "REPEAT_SECONDS", 0)
    assert select_hints("a") == [hints.JOB_HINT]

"""The `job` command."""

import re
import shlex

import pytest

from tests.end_to_end.programs.program_client import (
    build_wait_command,
    get_stdout,
    start_program,
    wait_until_listed,
)
from tests.harness.jwts import SIGNER
from tests.harness.waiting import wait_until
from workbridge.protocol.claims import Pool
from workbridge.protocol.operation_types import build_claim
from workbridge.protocol.tools import ExecuteCommand

STILL_RUNNING = 75


def start_job(api, command, options="", **fields):
    return api.run_for_stdout(f"job start {options} '{command}'", **fields).strip()


def test_repeated_short_waits_return_a_long_jobs_output_exactly_once(api, gateway):
    step_count = 4
    loop_body = f"echo é$n; echo e$n >&2; {build_wait_command('go$n')}"
    job = start_job(api, f"for n in $(seq {step_count}); do {loop_body}; done; exit 3")
    stdout = stderr = ""
    for step in range(1, step_count + 1):
        while f"é{step}" not in stdout:
            result = api.run(f"job wait {job}", timeoutMs=1400)
            assert (result["exitCode"], result["timedOut"]) == (STILL_RUNNING, False)
            assert "still running" in result["stderr"]
            stdout, stderr = stdout + result["stdout"], stderr + result["stderr"]
        (gateway.root / f"go{step}").touch()
    last = api.run(f"job wait {job}")
    assert last["exitCode"] == 3
    assert stdout + last["stdout"] == "é1\né2\né3\né4\n"
    assert re.findall("^e.$", stderr + last["stderr"], re.M) == ["e1", "e2", "e3", "e4"]
    repeated = api.run(f"job wait {job}")
    assert (repeated["exitCode"], repeated["stdout"]) == (3, "")
    assert api.run_for_stdout(f"job logs {job}") == "é1\né2\né3\né4\n"


def test_seven_agents_waiting_on_jobs_block_no_other_command(gateway):
    agents = [
        SIGNER.create_user_api(gateway, f"agent{n}").with_changes(workspace=f"other{n}")
        for n in range(7)
    ]
    jobs = [
        start_job(agent, "until [ -e /tmp/go ]; do sleep 0.1; done; rm /tmp/go; pwd")
        for agent in agents
    ]
    waits = [
        agent.send_command(f"job wait {job}", timeoutMs=120_000)
        for agent, job in zip(agents, jobs, strict=True)
    ]
    wait_until(lambda: len(gateway.api.list_operations(state="running")) == 14)
    assert {
        (workspace["slots"], workspace["slotsInUse"]) for workspace in gateway.api.list_workspaces()
    } == {(4, 0)}
    for agent, wait in zip(agents, waits, strict=True):
        # This needs the lock of the same workspace in which that agent waits.
        gateway.api.run_for_stdout("touch /tmp/go", workspaceId=agent.workspace)
        result = wait.read_response().expect_json()
        assert result["exitCode"] == 0
        assert result["stdout"].endswith(f"/{agent.workspace}\n")


def test_a_wait_inside_a_longer_command_returns_once_it_blocks_other_work(api):
    job = start_job(api, "echo hello; sleep 600")
    waiting = api.start(f"job wait {job}; echo status $?")
    api.wait_for_output(waiting, "hello")
    assert api.run_for_stdout("echo my turn") == "my turn\n"
    result = api.wait_until_finished(waiting)["result"]
    assert result["stdout"] == "hello\nstatus 75\n"
    assert "other work is waiting" in result["stderr"]


@pytest.mark.parametrize(
    ("command", "is_watch_only"),
    [
        ("job wait op_1", True),
        ("\n job\tlogs 'op_1' 2>&1\n", True),
        ('job cancel "op_1"', True),
        ("job list", True),
        ("job start true", False),
        ("job list; rm x", False),
        ("job list\nrm x", False),
        ("job list > x", False),
        ("job list 2>&1x", False),
        ("job wait $(rm x)", False),
        ('job wait "`rm x`"', False),
        ("job wait 'a\" ", False),
        ("PATH=. job list", False),
        ("job listing", False),
    ],
)
def test_only_a_watch_only_command_runs_without_a_lock(command, is_watch_only):
    claim = build_claim(ExecuteCommand(protocol_version=1, workspace_id="w", command=command))
    assert (claim.pool, claim.takes_lock) == (
        (Pool.WATCH, False) if is_watch_only else (Pool.COMMAND, True)
    )


def test_a_job_is_a_detached_operation_with_its_callers_directory_and_variables(api, gateway):
    job = api.run_for_stdout(
        r"""mkdir 'a b' && cd 'a b'; export KEPT=$'secret-\'\n'$((6*7)); hidden=1; unset PAGER
        job start 'printf "%s|" "$PWD" "$KEPT" "${hidden-no}" "${PAGER-no}"; yes | head -1'"""
    ).strip()
    result = api.run(f"job wait {job}")
    assert result["stdout"] == f"{gateway.root}/a b|secret-'\n42|no|no|y\n"
    assert (result["exitCode"], result["stderr"]) == (0, "")
    document = api.get_operation(job)
    assert (document["via"], document["detached"], document["ending"]) == ("job", True, "ok")
    assert document["principal"] == api.list_operations()[0]["principal"]


def test_a_jobs_directory_and_variables_need_not_be_utf8(api):
    script = r"""name=$'\xff\x01\x7f\n'; mkdir "$name"; cd "$name"; export name
        show='printf %s "$name|$PWD"'; job wait $(job start "$show") | cmp - <(eval "$show")"""
    assert api.run_for_stdout(f"{script} && echo same") == "same\n"


def test_a_jobs_variables_never_reach_the_gateway(api, gateway):
    job = api.run_for_stdout("export KEY=secret$((6*7))secret; job start 'sleep 600'").strip()
    api.wait_for_state(job, "running")
    stored = b"".join(file.read_bytes() for file in gateway.state.glob("gateway.db*"))
    assert job.encode() in stored
    assert b"secret42secret" not in stored


def test_several_arguments_are_treated_as_argv(api):
    assert api.run_for_stdout("job wait $(job start printf '[%s]' 'a b' '$HOME')") == "[a b][$HOME]"


def test_programs_and_jobs_can_start_jobs_in_a_conversations_worktree(api):
    code = "echo here > mark; job start 'job start \"cat mark\"'"
    outer = get_stdout(start_program(api, code, workspace_instance_id="b" * 64)).strip()
    inner = api.run_for_stdout(f"job wait {outer}", workspaceInstanceId="b" * 64).strip()
    assert api.run_for_stdout(f"job wait {inner}", workspaceInstanceId="b" * 64) == "here\n"


def test_a_job_reports_its_timeout_or_cancellation(api):
    timed_out, cancelled = (
        start_job(api, "sleep 600", "--timeout 100ms"),
        start_job(api, "echo on; sleep 600"),
    )
    result = api.run(f"job wait {timed_out}")
    assert result["exitCode"] == 124
    assert "job start --timeout" in result["stderr"]
    api.wait_for_output(cancelled, "on")
    assert "cancelled" in api.run_for_stdout(f"job cancel {cancelled}")
    result = api.run(f"job wait {cancelled}")
    assert (result["exitCode"], result["stderr"]) == (143, "job: it was cancelled\n")
    rows = [re.split("  +", row) for row in api.run_for_stdout("job list").splitlines()]
    assert [(row[0], row[1], row[3]) for row in rows] == [
        (cancelled, "cancelled", "echo on; sleep 600"),
        (timed_out, "timed out", "sleep 600"),
    ]


def test_output_that_a_wait_could_not_print_stays_unread(api):
    job = start_job(api, "seq 400000")
    api.wait_until_finished(job)
    api.run(f"job wait {job} | true")
    assert api.run_for_stdout(f"job wait {job} | cmp - <(seq 400000) && echo same") == "same\n"


def test_a_job_is_inaccessible_to_other_users_and_other_workspaces(api, gateway):
    job = start_job(api, "echo private; sleep 600")
    for other in SIGNER.create_user_api(gateway, "stranger"), api.with_changes(workspace="other0"):
        for subcommand in "wait", "logs", "cancel":
            result = other.run(f"job {subcommand} {job}")
            assert (result["exitCode"], result["stdout"]) == (125, "")
            assert "no job" in result["stderr"]
        assert other.run_for_stdout("job list") == ""
    assert wait_until_listed(api, "running", "job")["operationId"] == job


def test_the_channel_serves_only_a_running_command_and_gives_it_no_tools(api):
    expired_secret = api.run_for_stdout("echo $WORKBRIDGE_CHANNEL_SECRET").strip()
    client = "bash /run/workbridge/workbridge-channel.bash"
    for command in (
        f"WORKBRIDGE_CHANNEL_SECRET={expired_secret} job list",
        f"{client} tool ask {{}}",
    ):
        result = api.run(command)
        assert result["exitCode"] == 125
        assert "is not that of a running command" in result["stderr"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("", 2, "usage:"),
        ("wait 12", 2, "not a job's id"),
        ("start", 2, "COMMAND is missing"),
        ("start --timeout soon true", 2, "not a duration"),
        ("start --timeout=9d true", 125, "86400s at most"),
        ("start ' '", 125, "blank"),
        (r"start $'\xff'", 2, "can't decode byte 0xff"),
        ("start $(printf '%0100000d ' 1 2 3)", 125, "exceed 262144 bytes"),
    ],
)
def test_a_usage_error_names_its_cause(api, arguments, status, cause):
    result = api.run(f"job {arguments}")
    assert result["exitCode"] == status
    assert cause in result["stderr"]


def test_a_timeout_or_a_background_process_prints_a_job_start_hint(api):
    for result in api.run("sleep 600", timeoutMs=50), api.run("sleep 600 &"):
        assert result["stderr"].count("\n") == 1
        assert "job start 'COMMAND'" in result["stderr"]


def test_a_job_has_its_callers_exported_functions(api):
    job = api.run_for_stdout("greet() { echo hello; }; export -f greet; job start greet").strip()
    assert api.run_for_stdout(f"job wait {job}") == "hello\n"


@pytest.mark.parametrize("source", [r'printf "\0a\1\177\\\\n \303"', r'printf " %s\\\\ \303"'])
def test_a_wait_prints_any_bytes_unchanged(api, source):
    command = f"job wait $(job start '{source}') | cmp - <({source}) && echo same"
    assert api.run_for_stdout(command) == "same\n"


@pytest.mark.parametrize(
    "caller",
    [
        'dash -c \'job start printf %s "$0"\' "$text"',
        'printf "%s\\0" "$text" | xargs -0 job start printf %s',
        "python3 -c 'import subprocess as s, sys; s.run(sys.argv[1:])'"
        ' job start printf %s "$text"',
        'set -aeux; export SHELLOPTS IFS=o LC_ALL=C.UTF-8; job start printf %s "$text"',
    ],
)
def test_any_program_can_start_a_job_with_any_text(api, caller):
    text = " 'a' \"é\" $(touch evaluated) `id` \\ %s \x01\x7f\n\n"
    started = api.run(f"text={shlex.quote(text)}; {caller}")
    assert not re.search("[0-9a-f]{32}", started["stderr"])  # the secret, in a trace
    assert api.run_for_stdout(f"job wait {started['stdout'].strip()}") == text


@pytest.mark.parametrize("flags", [("--network", "host"), ("--sandbox", "none")])
def test_jobs_work_without_a_private_network(harness, flags):
    api = harness.start_up(*flags).api
    assert api.run_for_stdout("job wait $(job start 'echo shared')") == "shared\n"
    assert api.run("WORKBRIDGE_CHANNEL_SECRET=wrong job list")["exitCode"] == 125

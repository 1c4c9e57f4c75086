"""The commands that call a gateway, as real processes."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import click
import pytest

from tests.client.support import WAIT_FOR_RELEASE
from tests.harness.daemons import ADMIN_TOKEN
from tests.harness.waiting import wait_until
from workbridge.cli import COMMANDS, main
from workbridge.cli.client_options import DurationType

EXEC = ("exec", "-w", "api")


def test_exec_relays_both_streams_and_the_exit_code_unchanged(deployment):
    data = bytes(range(256)) * 10_000
    (deployment.directory / "data").write_bytes(data)
    completed = deployment.run_cli(*EXEC, r"cat data; printf 'e\xff\0\r\n' >&2; exit 3")
    assert (completed.returncode, completed.stderr) == (3, b"e\xff\0\r\n")
    assert completed.stdout == data


def test_exec_quotes_several_arguments_and_does_not_parse_their_flags(deployment):
    completed = deployment.run_cli(*EXEC, "printf", "%s|", "a b", "$HOME", "", "--json")
    assert completed.stdout == b"a b|$HOME||--json|"


def test_exec_imports_no_slow_module(deployment):
    completed = deployment.run_cli(*EXEC, "--json", "true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported_modules = set(re.findall(r"\| +(\S+)\n", completed.stderr.decode()))
    assert "http.client" in imported_modules
    assert not imported_modules & {"asyncio", "aiohttp", "rich", "mcp", "workbridge.gateway"}
    assert json.loads(completed.stdout)["result"]["exitCode"] == 0


def test_the_package_loads_the_sdk_only_on_demand():
    program = """if True:
        import sys, workbridge.cli
        assert "workbridge.client" not in sys.modules
        from workbridge import Client
        assert "aiohttp" not in sys.modules
        import workbridge.cli.daemon.up_settings
        assert not {"workbridge.gateway.server", "workbridge.worker.service"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("arguments", "status", "expected_message"),
    [
        ([*EXEC, b"echo \xff"], 125, "must be UTF-8"),
        ([*EXEC, "kill -USR1 $$"], 128 + signal.SIGUSR1, "SIGUSR1"),
        ([*EXEC, "kill -40 $$"], 128 + 40, "SIG40"),  # a real-time signal, which has no name
        ([*EXEC, "-C", "nowhere", "true"], 125, "not started: "),
        (["exec", "true"], 125, "workspaces: api, web (with -w)"),
        ([*EXEC, "--timeout", "soon", "true"], 2, "not a duration"),
        (["wait", "op_nothing"], 255, "outcome unknown"),
        (["wait", ""], 2, "`operation_id`"),
        (["mcp", "--up-flags=--no-allow-workspace-writes"], 2, "no effect without a DIR"),
        (["logs", "op_nothing"], 1, "no such operation"),
        (["undo", "-w", "api", "--"], 2, "at least one path"),
        (["undo", "-w", "api", "--", ""], 2, "no empty one"),
        (["stats"], 2, "Did you mean 'status'?"),
    ],
)
def test_a_failure_prints_one_line_and_has_a_distinct_status(
    deployment, arguments, status, expected_message
):
    completed = deployment.run_cli(*arguments)
    [line] = completed.stderr.decode().splitlines()
    assert (completed.returncode, completed.stdout) == (status, b"")
    assert line.startswith("workbridge: ")
    assert expected_message in line


def test_a_variable_of_an_option_loses_its_quotes_and_also_applies_to_cp(deployment, tmp_path):
    env = {"WORKBRIDGE_WORKSPACE": '"api"\r', "WORKBRIDGE_URL": f'"{deployment.url}"'}
    env["CODEAPI_BRIDGE_TOKEN"] = ADMIN_TOKEN
    for arguments in ["exec", "touch f"], ["cp", ":f", tmp_path], ["worker", "list", "--no-json"]:
        completed = deployment.run_cli(*arguments, env=env)
        assert (completed.returncode, completed.stderr) == (0, b"")
    assert (tmp_path / "f").exists()
    assert re.search(rb"\nlocal +connected +now .* api, web\n", completed.stdout)


def test_a_timeout_has_a_distinct_status(deployment):
    completed = deployment.run_cli(*EXEC, "--timeout", "50ms", "sleep 60")
    assert completed.returncode == 124
    assert completed.stderr.endswith(b"workbridge: the command timed out\n")


def test_exec_works_with_its_streams_closed(deployment):
    script = '"$0" -m workbridge exec -w api "echo out; echo err >&2; exit 3" >&- 2>&-'
    assert subprocess.run(["sh", "-c", script, sys.executable], env=deployment.env).returncode == 3


def test_with_no_gateway_the_error_names_the_up_command(deployment, tmp_path):
    empty_env = {
        "WORKBRIDGE_STATE_DIR": str(tmp_path),
        "WORKBRIDGE_URL": "",
        "WORKBRIDGE_TOKEN": "",
    }
    completed = deployment.run_cli("status", env=empty_env)
    assert completed.returncode == 1
    assert b"run `workbridge up`" in completed.stderr


def test_a_gap_in_the_output_is_reported_with_its_size(deployment, api):
    printed_bytes = 17 * 2**20
    operation = api.start(f"head -c {printed_bytes} /dev/zero")
    operation.wait()
    completed = deployment.run_cli("logs", operation.id)
    missing_bytes = int(
        re.fullmatch(rb"workbridge: (\d+) bytes .* missing here\n", completed.stderr)[1]
    )
    assert missing_bytes + len(completed.stdout) == printed_bytes


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_and_the_last_output_still_arrives(deployment, client, signal_number):
    with deployment.spawn_cli(
        *EXEC, "trap 'echo bye; exit' TERM; echo hi; sleep 600 & wait"
    ) as process:
        assert process.stdout.readline() == b"hi\n"
        process.send_signal(signal_number)
        assert process.stdout.read() == b"bye\n"
    assert process.returncode == 128 + signal_number
    assert next(client.operations()).state == "cancelled"


def test_a_closed_pipe_cancels_without_a_message(deployment, client):
    with deployment.spawn_cli(*EXEC, "while :; do echo y; sleep 0.01; done") as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 128 + signal.SIGPIPE
    assert client.operation(next(client.operations()).operation_id).join(60).state == "cancelled"


def test_exec_reattaches_after_a_gateway_restart_and_reports_a_lost_worker(split_deployment):
    with split_deployment.spawn_cli(
        "exec", f"echo 1; {WAIT_FOR_RELEASE}; echo 2; sleep 600"
    ) as process:
        assert process.stdout.readline() == b"1\n"
        split_deployment.gateway.kill()
        split_deployment.release_commands()
        split_deployment.gateway.start()
        assert process.stdout.readline() == b"2\n"
        split_deployment.worker.kill()
        split_deployment.worker.start()
        assert process.stdout.read() == b""
        assert process.stderr.read().startswith(b"workbridge: outcome unknown: ")
    assert process.returncode == 255


def test_a_script_can_start_list_cancel_and_collect(deployment):
    def start_command(command):
        return deployment.run_cli(*EXEC, "--no-wait", command).stdout.decode().strip()

    first, second = (
        start_command(f"echo one; {WAIT_FOR_RELEASE}; echo two; exit 4"),
        start_command("touch never"),
    )
    wait_until(lambda: deployment.run_cli("logs", first).stdout == b"one\n")
    [queued] = json.loads(deployment.run_cli("ops", "--state", "queued").stdout)["operations"]
    assert (queued["operationId"], queued["blockedBy"]) == (second, first)
    workspaces = json.loads(deployment.run_cli("status").stdout)["workspaces"]
    assert [(workspace["id"], workspace["queued"]) for workspace in workspaces] == [
        ("api", 1),
        ("web", 0),
    ]
    assert deployment.run_cli("wait", "--timeout", "10ms", first).returncode == 75

    cancelled = deployment.run_cli("cancel", "op_nothing", second)
    assert cancelled.returncode == 1
    assert json.loads(cancelled.stdout)["operations"][0]["state"] == "cancelled"

    deployment.release_commands()
    waited = deployment.run_cli("wait", first)
    assert (waited.returncode, json.loads(waited.stdout)["result"]["stdout"]) == (4, "one\ntwo\n")
    followed = deployment.run_cli("logs", "-f", "--json", first)
    assert followed.returncode == 4
    assert (
        "".join(json.loads(line)["text"] for line in followed.stdout.splitlines()) == "one\ntwo\n"
    )
    assert not (deployment.directory / "never").exists()


def test_a_terminal_shows_the_queue_position_until_the_command_starts(deployment, api):
    lock_holder = api.start(WAIT_FOR_RELEASE)
    with deployment.spawn_in_terminal(*EXEC, "echo started") as terminal:
        terminal.read_until(f"position 1, behind {lock_holder.id}")
        deployment.release_commands()
        screen_text = terminal.read_to_end()
    assert screen_text.endswith("\x1b[2Kstarted\r\n")  # the spinner's line is erased first


@pytest.mark.parametrize("width", [80, 140])
def test_a_table_escapes_the_command_and_shows_the_full_id(deployment, api, width):
    result = api.run(": '\x1b]0;x\x07\x9b[red]' " + "long " * 40)
    with deployment.spawn_in_terminal("ops", "-n", "1", width=width) as terminal:
        screen_text = re.sub(r"\x1b\[[0-9;]*m", "", terminal.read_to_end())
    header, row = screen_text.splitlines()
    cells = dict(zip(header.split(), row.split(), strict=False))
    assert (cells["ID"], cells["STATE"]) == (result.operation_id, "ok")
    assert r"\x1b]0;x\x07\x9b[red]" in row
    assert row.isprintable()
    assert len(row) <= width


def test_status_on_a_terminal_is_a_table(deployment):
    with deployment.spawn_in_terminal("status") as terminal:
        screen_text = re.sub(r"\x1b\[[0-9;]*m", "", terminal.read_to_end())
    assert "local, online, bubblewrap" in screen_text
    assert re.search(r"web +0 +0 +- +read, write, commands", screen_text)


def test_durations_accept_units_and_reject_malformed_text():
    texts = {"90": 90, "1.5s": 1.5, "250ms": 0.25, "10m": 600, "1h30m": 5400, "1d": 86400}
    assert {text: DurationType()(text) for text in texts} == texts
    for text in ("", "0", "-5", "1h30", "m", "inf", "1 h"):
        with pytest.raises(click.BadParameter):
            DurationType()(text)


def test_the_manual_names_every_command_and_every_flag_of_the_client_commands():
    page = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text()
    assert [name for name in COMMANDS if f"`workbridge {name}" not in page] == []
    for name in ("exec", "ops", "logs", "wait", "cancel", "status", "mcp"):
        command = main.get_command(click.Context(main), name)
        flags = [p.opts[-1] for p in command.params if isinstance(p, click.Option)]
        assert [flag for flag in flags if flag not in page] == []

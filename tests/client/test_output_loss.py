"""The CLI and the SDK report output that is lost."""

import json
import os
import re
import resource
import select
from contextlib import closing

import pytest

from tests.client.support import Deployment
from tests.harness.daemons import ProcessHarness
from tests.harness.waiting import WAIT_TIMEOUT, wait_until

MIB = 2**20
RETAINED_BYTES = 3 * MIB
OUTPUT_INCOMPLETE = 74


@pytest.fixture(scope="module")
def shared_deployment(tmp_path_factory):
    """A gateway with a small retention limit, which is still more than a result's 1 MiB."""
    flags = ["--output-head-bytes", str(MIB), "--output-tail-bytes", str(2 * MIB)]
    with closing(ProcessHarness(tmp_path_factory.mktemp("output_loss"))) as harness:
        yield Deployment.start_up(harness, ["api"], *flags)


def build_print_command(byte_count):
    return f"head -c {byte_count} /dev/zero | tr '\\0' x"


def count_missing_bytes(stderr):
    return sum(map(int, re.findall(rb"^workbridge: .*?(\d+) bytes", stderr, re.MULTILINE)))


def test_exec_with_a_paused_reader_delivers_every_byte(deployment):
    with deployment.spawn_cli("exec", f"{build_print_command(8 * MIB)}; touch done") as process:
        wait_until((deployment.directory / "done").exists)
        stdout, stderr = process.communicate(timeout=WAIT_TIMEOUT)
    assert (process.returncode, len(stdout), stderr) == (0, 8 * MIB, b"")


@pytest.mark.parametrize("flags", [[], ["-f", "--json"]])
def test_logs_reports_the_gap_and_fails(deployment, api, flags):
    operation_id = api.run(build_print_command(4 * MIB)).operation_id
    completed = deployment.run_cli("logs", *flags, operation_id)
    assert completed.returncode == OUTPUT_INCOMPLETE
    assert count_missing_bytes(completed.stderr) == 4 * MIB - RETAINED_BYTES


def test_a_nonzero_exit_code_takes_precedence_over_a_gap(deployment, api):
    operation_id = api.run(f"{build_print_command(4 * MIB)}; exit 3").operation_id
    completed = deployment.run_cli("logs", "-f", operation_id)
    assert (completed.returncode, count_missing_bytes(completed.stderr)) == (3, MIB)


@pytest.mark.parametrize("subcommand", ["exec", "wait"])
def test_json_has_all_the_output_that_is_retained_without_a_gap(deployment, api, subcommand):
    command = f"{build_print_command(2 * MIB)}; echo é >&2"
    argument = command if subcommand == "exec" else api.start(command).id
    completed = deployment.run_cli(subcommand, "--json", argument)
    result = json.loads(completed.stdout)["result"]
    assert (completed.returncode, completed.stderr, result["truncated"]) == (0, b"", False)
    assert (len(result["stdout"]), result["stderr"]) == (2 * MIB, "é\n")


@pytest.mark.parametrize("subcommand", ["exec", "wait"])
def test_json_with_a_truncated_result_reports_the_gap_and_fails(deployment, api, subcommand):
    false_marker = b"\n[... 7 bytes omitted ...]\n"
    data = b"xx\xffx" * MIB
    (deployment.directory / "data").write_bytes(false_marker + data)
    argument = "cat data" if subcommand == "exec" else api.run("cat data").operation_id
    completed = deployment.run_cli(subcommand, "--json", argument)
    stdout = json.loads(completed.stdout)["result"]["stdout"]
    printed_bytes = stdout.count("x") + stdout.count("\ufffd")
    assert completed.returncode == OUTPUT_INCOMPLETE
    assert count_missing_bytes(completed.stderr) == len(data) - printed_bytes


def test_wait_without_json_relays_no_output_and_keeps_the_exit_code(deployment, api):
    operation_id = api.run(build_print_command(4 * MIB)).operation_id
    completed = deployment.run_cli("wait", "--no-json", operation_id)
    assert (completed.returncode, completed.stderr) == (0, b"")


@pytest.mark.parametrize(
    "arguments",
    [
        ["exec"],
        ["exec", "--json"],
        ["exec", "--no-wait"],
        ["logs"],
        ["logs", "-f", "--json"],
        ["wait"],
        ["wait", "--no-json"],
    ],
    ids=" ".join,
)
def test_a_full_disk_is_reported_with_its_own_status(deployment, api, arguments):
    argument = "echo hello" if arguments[0] == "exec" else api.run("echo hello").operation_id
    with open("/dev/full", "wb") as full_device:
        completed = deployment.run_cli(*arguments, argument, stdout=full_device)
    assert completed.returncode == OUTPUT_INCOMPLETE
    assert b"stdout: No space left on device" in completed.stderr
    assert count_missing_bytes(completed.stderr) >= len("hello\n")


def test_a_partial_write_counts_every_unwritten_byte(deployment, api, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB // 2, MIB // 2))

    operation_id = api.run(build_print_command(2 * MIB)).operation_id
    output_path = tmp_path / "output"
    with output_path.open("wb") as output:
        completed = deployment.run_cli(
            "logs", operation_id, stdout=output, preexec_fn=limit_file_size
        )
    assert completed.returncode == OUTPUT_INCOMPLETE
    assert output_path.stat().st_size + count_missing_bytes(completed.stderr) == 2 * MIB


def test_after_a_failed_write_exec_cancels_the_command_and_logs_does_not(deployment, client, api):
    command = "echo hello; sleep 600"
    operation = api.start(command, detached=True)
    with open("/dev/full", "wb") as full_device:
        for arguments in (["logs", "-f", operation.id], ["exec", command]):
            completed = deployment.run_cli(*arguments, stdout=full_device, stderr=full_device)
            assert completed.returncode == OUTPUT_INCOMPLETE
    assert [document.state for document in client.operations(limit=2)] == ["cancelled", "running"]


def test_output_for_a_closed_stdout_is_reported(deployment):
    completed = deployment.run_cli("exec", "echo hello", preexec_fn=lambda: os.close(1))
    assert (completed.returncode, count_missing_bytes(completed.stderr)) == (OUTPUT_INCOMPLETE, 6)


def test_json_is_complete_on_a_nonblocking_pipe_with_a_paused_reader(deployment):
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    arguments = ["exec", "--json", build_print_command(500_000)]
    with deployment.spawn_cli(*arguments, stdout=write_descriptor) as process:
        wait_until(lambda: not select.select([], [write_descriptor], [], 0)[1])
        os.close(write_descriptor)
        with open(read_descriptor, "rb") as reader:
            assert len(json.load(reader)["result"]["stdout"]) == 500_000
        assert process.wait(WAIT_TIMEOUT) == 0


def test_the_sdk_accounts_for_every_byte(api):
    operation = api.start(build_print_command(4 * MIB))
    assert operation.wait().truncated
    chunks = list(operation.stream())
    assert sum(len(chunk.data) for chunk in chunks) == RETAINED_BYTES
    assert sum(chunk.omitted_bytes for chunk in chunks) == MIB
    output = operation.output()
    assert (len(output.data), output.omitted_bytes) == (RETAINED_BYTES, MIB)

"""The contents of a command's result and stored output."""

import base64
import re

import pytest

from tests.end_to_end.operations.test_operations import list_sleep_processes
from tests.harness.directories import get_total_size

MIB = 1024 * 1024


def read_output_pages(api, operation_id, **query):
    cursor = "0"
    while True:
        document = api.get_operation(operation_id, cursor=cursor, waitMs=5000, **query)
        yield document["output"]
        cursor = document["output"]["cursor"]
        if document["state"] == "completed" and not document["output"]["more"]:
            return


def test_background_processes_end_with_the_command_and_stderr_says_how_to_keep_one(up):
    result = up.api.run("setsid sleep 300 & echo started")
    assert (result["exitCode"], result["stdout"]) == (0, "started\n")
    assert re.fullmatch(r"[^\n]*background processes[^\n]*job start[^\n]*\n", result["stderr"])
    assert list_sleep_processes(up) == []


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [
        ("git -c core.pager='sleep 600' log", 0),
        ("git -c user.name=A -c user.email=a@example.com commit --allow-empty", 1),
        ("wc -l", 0),
        ("read -r line </dev/tty", 1),
    ],
)
def test_no_command_blocks_on_terminal_input(up, command, exit_code):
    assert up.api.run(command)["exitCode"] == exit_code


def test_bytes_that_are_not_text_are_replaced_in_the_result_and_kept_in_the_output(up):
    response = up.api.call_command(r"printf 'a\xff\x00b\xe2\x82'; exit 3")
    assert (response.expect_json()["exitCode"], response.json["stdout"]) == (3, "a\ufffd\0b\ufffd")
    assert up.api.get_output(response.id) == b"a\xff\0b\xe2\x82"
    (page,) = read_output_pages(up.api, response.id, encoding="base64")
    assert base64.b64decode(page["stdout"]) == b"a\xff\0b\xe2\x82"


@pytest.mark.parametrize("size", [1, 32_767, 32_768, 32_769, 65_537, 200_000])
def test_a_short_commands_result_and_output_are_readable_once_its_response_arrives(up, size):
    for _ in range(10):
        response = up.api.call_command(f"printf %{size}s x; printf e >&2")
        assert up.api.get_operation(response.id)["result"] == response.expect_json()
        assert up.api.get_output(response.id).decode() == response.json["stdout"] == "x".rjust(size)


def test_a_one_millisecond_timeout_is_enforced(up):
    assert up.api.run("sleep 600", timeoutMs=1)["timedOut"]


def test_pages_never_split_a_character(up):
    split_character_command = (
        r"printf '\xe2\x82'; sleep 0.1; echo between >&2; sleep 0.1; printf '\xac'"
    )
    operation_id = up.api.start(f"{split_character_command}; yes €😀 | head -n 400000")
    pages = list(read_output_pages(up.api, operation_id))
    assert "".join(page["stdout"] for page in pages) == "€" + "€😀\n" * 400_000
    assert "".join(page["stderr"] for page in pages) == "between\n"


def test_oversized_output_retains_its_head_and_tail_and_counts_omitted_bytes(up):
    response = up.api.call_command("echo FIRST; yes | head -c 200M; echo LAST", timeoutMs=120_000)
    total_bytes, stdout = 200 * MIB + 11, response.expect_json()["stdout"]
    head, omitted, tail = re.split(r"\n\[\.\.\. (\d+) bytes omitted \.\.\.\]\n", stdout)
    assert response.json["truncated"]
    assert (head[:6], tail[-5:], len(head) + int(omitted) + len(tail)) == (
        "FIRST\n",
        "LAST\n",
        total_bytes,
    )

    pages = list(read_output_pages(up.api, response.id))
    retained = "".join(page["stdout"] for page in pages)
    assert (retained[:6], retained[-5:], len(retained)) == ("FIRST\n", "LAST\n", 16 * MIB)
    assert sum(page.get("omittedBytes", 0) for page in pages) == total_bytes - 16 * MIB
    assert up.api.get_output(response.id) == retained.encode()
    assert get_total_size(up.state) < 150 * MIB


def test_a_timeout_kills_the_whole_tree_and_keeps_what_was_printed(up):
    ignores_sigterm = """setsid sh -c 'trap "" TERM; sleep 6; touch late' &"""
    result = up.api.run(f"echo step-1; {ignores_sigterm} sleep 60 | cat", timeoutMs=1000)
    assert (result["timedOut"], result["exitCode"], result["stdout"]) == (True, None, "step-1\n")
    assert list_sleep_processes(up) == []
    assert not (up.root / "late").exists()


def test_a_signal_is_distinguished_from_an_exit_code(up):
    assert up.api.run("kill -SEGV $$")["signal"] == "SIGSEGV"
    assert up.api.run("exit 139")["exitCode"] == 139


def test_a_result_of_control_characters_still_fits_librechats_limit(up):
    result = up.api.run("head -c 2M /dev/zero", maxOutputBytes=MIB)
    assert result["truncated"]
    assert result["stdout"].count("\0") > 600_000


def test_cwd_must_be_a_directory_inside_the_workspace(up):
    up.api.run_for_stdout("mkdir -p 'a b/$c' && ln -sfn /usr outside")
    assert up.api.run_for_stdout("pwd", cwd="a b/$c") == f"{up.root}/a b/$c\n"
    for cwd in ("missing", "outside", "README.md"):
        rejected = up.api.call_command("true", cwd=cwd)
        assert (rejected.status, rejected.code) == (422, "INVALID_PATH")


def test_output_throttled_by_concurrent_calls_retains_its_full_head_and_tail(up):
    operation_id = up.api.start("seq 5000000")
    while up.api.get_operation(operation_id)["state"] != "completed":
        assert up.api.call_tool("read_file", path="README.md").expect_json()["content"] == "# repo"
    expected = "".join(f"{number}\n" for number in range(1, 5_000_001)).encode()
    assert up.api.get_output(operation_id) == expected[: 4 * MIB] + expected[-12 * MIB :]

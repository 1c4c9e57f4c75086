"""Tool calls from a program, and the responses that its caller receives."""

import hashlib
import json

import pytest

from tests.end_to_end.programs.program_client import (
    PROGRAM_ROUTE,
    build_tool_results,
    get_stdout,
    resume_program,
    run_program,
    send_program,
    send_results,
    start_program,
)
from tests.harness.jwts import SIGNER
from tests.harness.waiting import wait_until


def test_a_program_runs_once_so_tool_calls_and_side_effects_are_not_repeated(api, gateway):
    response, rounds = run_program(
        api,
        r"""
        for step in 1 2 3; do
            reply=$(ask "{\"step\":$step,\"nonce\":\"$RANDOM-$RANDOM\"}")
            echo "$reply" >> journal
        done""",
    )
    assert get_stdout(response) == ""
    inputs = [call["input"] for (call,) in rounds]
    assert [call["step"] for call in inputs] == [1, 2, 3]
    assert list(map(json.loads, (gateway.root / "journal").read_text().splitlines())) == inputs


def test_concurrent_calls_get_their_own_results(api):
    response, rounds = run_program(
        api,
        r"""
        for n in {1..20}; do
            { argument=$(env printf '{"n":%d}' "$n"); x=$(ask "$argument"); echo "$n $x"; } &
        done
        wait
        ask | cat""",
    )
    assert sum(map(len, rounds)) == 21  # tests/worker/channel checks how they are batched.
    assert set(get_stdout(response).splitlines()) == {
        *(f'{n} {{"n":{n}}}' for n in range(1, 21)),
        "{}",
    }


def test_a_call_is_sent_while_another_process_of_the_program_is_busy(api):
    response, rounds = run_program(api, "while :; do :; done & ask; kill $!")
    assert (get_stdout(response), len(rounds)) == ("{}", 1)


def test_names_arguments_and_results_are_data(api, gateway):
    special_characters = 'it\'s "é" $(touch evaluated) `touch evaluated` $HOME \\ \n\t %s 😀'
    name = "x$(touch evaluated)'\n"
    argument = json.dumps({"text": special_characters})
    code = f"read -r argument <<'END'\n{argument}\nEND\nxtouch_evaluated_ \"$argument\""
    response, ((call,),) = run_program(api, code, [name], tool=lambda call: special_characters)
    assert (call["name"], call["input"]) == (name, {"text": special_characters})
    assert get_stdout(response) == json.dumps(special_characters)
    assert not (gateway.root / "evaluated").exists()


def test_numbers_and_key_order_pass_through_as_written(api):
    exact_json = '{"z":1.10,"a":123456789012345678901234567890,"text":"\\u00e9"}'
    first = send_program(api, f"ask '{exact_json}'").read_response()
    assert exact_json.encode() in first.body
    spaced_json = exact_json.replace(",", " ,\n ")
    body = f"""{{"continuation_token": "{first.json["continuation_token"]}",
        "tool_results": [{{"call_id": "call_001", "result": {spaced_json}}}]}}"""
    assert get_stdout(api.post(PROGRAM_ROUTE, body.encode()).expect_json()) == exact_json


def test_a_lone_surrogate_in_a_result_is_replaced_and_the_rest_is_preserved(api):
    response, _ = run_program(api, "ask", tool=lambda call: ["😀\ud83d", "\ude00 \\ud83d \\\ud83d"])
    assert json.loads(get_stdout(response)) == ["😀\ufffd", "\ufffd \\ud83d \\\ufffd"]


def test_a_5_mb_result_and_a_1_mb_argument_arrive_whole(api):
    large_result = 'é"\\\n0123456' * 280_000
    encoded = json.dumps(large_result).encode()
    assert len(encoded) > 5_000_000
    code = """ask "{\\"x\\":\\"$(printf '%01000000d' 7)\\"}" | sha256sum"""
    response, ((call,),) = run_program(api, code, tool=lambda call: large_result)
    assert call["input"] == {"x": "7".zfill(1_000_000)}
    assert get_stdout(response).split()[0] == hashlib.sha256(encoded).hexdigest()


def test_tools_are_named_as_librechat_tells_the_model(api):
    functions = {
        "get-ticket": "get_ticket",
        "vault.open now": "vault_open_now",
        "2fa": "_2fa",
        "if": "if_tool",
        "printf": "printf_tool",
        "_PTC_x": "_PTC_x_tool",
        "天気": "tool",
        "command": "command",
    }
    response, rounds = run_program(api, " & ".join(functions.values()) + " & wait", list(functions))
    assert {call["name"] for calls in rounds for call in calls} == set(functions)
    assert get_stdout(response) == "{}" * len(functions)


def test_a_missing_result_is_null(api):
    http_response = send_results(
        api, start_program(api, "ask"), [{"call_id": "call_001"}]
    ).read_response()
    assert get_stdout(http_response.expect_json()) == "null"


@pytest.mark.parametrize("call", ["ask || true", "x=$(ask) || true", "ask & wait"])
def test_a_failed_tool_ends_the_whole_program_with_code_1(api, gateway, call):
    first = start_program(api, f"trap 'touch cleaned' EXIT; echo before >&2; {call}; touch after")
    failure = {"call_id": "call_001", "is_error": True, "error_message": "boom $(id) \ud83d"}
    response = send_results(api, first, [failure]).read_response().expect_json()
    assert (response["status"], response["error"]) == ("error", "Sandbox exited with code 1")
    assert response["stderr"].startswith("before\n")
    assert "ask failed: boom $(id)" in response["stderr"]
    assert (gateway.root / "cleaned").exists()
    assert not (gateway.root / "after").exists()


@pytest.mark.parametrize("argument", ["'[1]'", "'{} {}'", "word", r"""$'{"a":"\xff"}'"""])
def test_an_argument_that_is_not_one_json_object_ends_the_program(api, argument):
    response = start_program(api, f"ask {argument} || true; echo after")
    assert (response["error"], response["stdout"]) == ("Sandbox exited with code 1", "")
    assert "ask: its argument must be one JSON object" in response["stderr"]


def test_an_argument_past_the_limit_ends_the_program(api):
    response = start_program(
        api, "ask \"$(head -c 17M /dev/zero | tr '\\0' ' ')\" || true; echo after"
    )
    assert (response["error"], response["stdout"]) == ("Sandbox exited with code 1", "")
    assert "the limit is 16777216" in response["stderr"]


@pytest.mark.parametrize(
    ("code", "error", "stderr"),
    [
        ("echo why >&2; exit 7", "Sandbox exited with code 7", "why\n"),
        ("\nno-such-program", "Sandbox exited with code 127", "line 4: no-such-program"),
        ("kill -KILL $$", "Execution failed or timed out", "SIGKILL"),
    ],
)
def test_a_failure_uses_an_error_message_that_librechat_displays(api, code, error, stderr):
    response = start_program(api, code, tools=())
    assert (response["status"], response["error"]) == ("error", error)
    assert stderr in response["stderr"]


def test_the_timeout_counts_only_running_time_and_resets_every_round(api):
    response = start_program(api, "ask; echo resumed; sleep 600", timeout=2000)
    api.run_for_stdout("sleep 2.1", workspaceId="other0")  # longer than the timeout
    response = resume_program(api, response)
    assert (response["error"], response["stdout"]) == ("Time limit exceeded", "{}resumed\n")
    assert "job start" in response["stderr"]


def test_a_program_far_longer_than_a_command_runs_in_the_workspace_root(api, gateway):
    response = start_program(
        api, f"# {'x' * 2_000_000}\npwd; cat; bash -c ask 2>/dev/null || echo none"
    )
    assert get_stdout(response) == f"{gateway.root}\nnone\n"


def test_a_program_and_a_command_of_one_conversation_share_its_worktree(api, gateway):
    response = start_program(api, "echo kept > note", workspace_instance_id="a" * 64)
    assert get_stdout(response) == ""
    assert api.run_for_stdout("cat note", workspaceInstanceId="a" * 64) == "kept\n"
    assert not (gateway.root / "note").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tools": ["a-b", "a.b"]}, "would both be the function a_b"),
        ({"lang": "py"}, "bash"),
        ({"language": "python"}, "bash"),
        ({"timeout": 0}, "timeout"),
        ({"headers": {"X-LibreChat-Code-Request-ID": "short"}}, "Request-ID"),
        ({"headers": {"X-LibreChat-Code-Workspace-ID": "../x"}}, "Workspace-ID"),
        ({"files": [{"id": "a", "storage_session_id": "b", "name": "../up"}]}, "name"),
    ],
)
def test_a_malformed_program_is_rejected_and_nothing_runs(api, changes, cause):
    assert cause in send_program(api, "true", **changes).read_response().expect_json(400)["error"]
    assert api.list_operations() == []


def test_an_unknown_workspace_is_rejected_with_the_error_that_stops_retries(api):
    error_body = (
        send_program(api.with_changes(workspace="absent"), "true").read_response().expect_json(409)
    )
    assert error_body["error"] == "bridge_worker_mismatch"
    assert "absent" in error_body["message"]


def start_program_with_two_calls(api):
    """Return the first response if it has both calls. Otherwise finish the program and return None.

    The worker sends the calls in two rounds if the second is delayed past its batch timeout.
    """
    first = start_program(api, "ask & ask & wait")
    if len(first["tool_calls"]) == 2:
        return first
    assert get_stdout(resume_program(api, resume_program(api, first))) == "{}{}"
    return None


def test_a_rejected_continuation_does_not_change_the_program(api, gateway):
    first = wait_until(lambda: start_program_with_two_calls(api), "a round with two calls")
    valid_results = build_tool_results(first)
    unknown_result = {"call_id": "call_999", "result": 1}
    for results, cause in [
        ([*valid_results, unknown_result], "no call 'call_999'"),
        ([*valid_results, valid_results[0]], "twice"),
        (valid_results[:1], "lacks call_002"),
        ([], "lacks"),
    ]:
        assert cause in send_results(api, first, results).read_response().expect_json(400)["error"]
    for token in "nonsense", first["continuation_token"] + "0":
        assert (
            send_results(api, first | {"continuation_token": token}, valid_results)
            .read_response()
            .status
            == 400
        )
    for other_user in SIGNER.create_user_api(gateway, "stranger"), gateway.api:
        assert send_results(other_user, first, valid_results).read_response().status == 403
    assert get_stdout(resume_program(api, first)) == "{}{}"


def test_a_repeated_continuation_returns_the_same_response_and_is_applied_once(api, gateway):
    first = start_program(api, "ask >> log; ask >> log; cat log")
    second = resume_program(api, first, lambda call: 1)
    assert resume_program(api, first, lambda call: 1) == second
    changed = send_results(api, first, build_tool_results(first, lambda call: 9)).read_response()
    assert "already answered" in changed.expect_json(400)["error"]
    last = resume_program(api, second, lambda call: 2)
    assert get_stdout(last) == "12"
    assert resume_program(api, first, lambda call: 1) == second
    assert resume_program(api, second, lambda call: 2) == last


def test_a_tool_call_depends_on_no_option_function_or_variable_of_the_program(api):
    response, rounds = run_program(
        api,
        r"""
        set -euET -o pipefail -o noclobber; readonly IFS=0; PATH=/absent; TMOUT=0.001
        exec 9>/dev/null
        trap 'echo unexpected' ERR; read() { echo unexpected; }; printf() { echo unexpected; }
        builtin '{"a": 1}'; head '{"b": 2}'; command; echo "$-" >&9""",
        ["builtin", "head", "command"],
        tool=lambda call: "é" * 3000 if call["name"] == "head" else call["input"],
    )
    assert get_stdout(response) == '{"a":1}' + json.dumps("é" * 3000) + "{}"
    assert len(rounds) == 3

"""LibreChat's own client, `@librechat/agents`, against a real gateway and worker."""

import fcntl
import json
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.end_to_end.programs.program_client import download_file, upload_file, wait_until_listed
from tests.harness.jwts import SIGNER

pytestmark = [pytest.mark.interop, pytest.mark.timeout(600)]

PACKAGE_DIRECTORY = Path(__file__).parent


@pytest.fixture(scope="module")
def gateway(module_harness):
    return module_harness.start_up("--request-budget-ms=500", env=SIGNER.env)


@pytest.fixture
def api(gateway):
    return SIGNER.create_user_api(gateway, secrets.token_hex(4))


@pytest.fixture(scope="module")
def driver():
    with (PACKAGE_DIRECTORY / "package.json").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test processes share the directory
        npm_flags = ("--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error")
        subprocess.run(
            ["npm", "install", "--ignore-scripts", *npm_flags], cwd=PACKAGE_DIRECTORY, check=True
        )
    node = shutil.which("node")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # With no variables the client has no proxy, and no tracing service to report to.
    with subprocess.Popen([node, "driver.mjs"], cwd=PACKAGE_DIRECTORY, env={}, **pipes) as process:
        yield process
        process.kill()


@pytest.fixture
def run_with_client(driver, api):
    def run_with_client(code, **options):
        request = {"url": api.url, "token": api.token, "workspace": api.workspace, "code": code}
        print(json.dumps(request | options), file=driver.stdin, flush=True)
        return json.loads(driver.stdout.readline())

    return run_with_client


def test_results_feed_later_calls_and_parallel_calls_share_a_round(run_with_client):
    text = f'it\'s "é" $HOME \\ {secrets.token_hex(4)}'
    outcome = run_with_client(
        f"""set -euo pipefail
        read -r argument <<'END'\n{json.dumps({"text": text})}\nEND
        echoed=$(say_back "$(look_up "$argument" | jq -c .value)" | jq -r .)
        for n in $(seq 25); do look_up "{{\\"n\\":$n}}" > /tmp/$n.json & done
        wait
        echo "$echoed"; jq -s 'map(.value.n) == [range(1; 26)]' /tmp/{{1..25}}.json"""
    )
    assert outcome["content"].startswith(f"stdout:\n{text}\ntrue")
    # More calls than the client allows rounds.
    assert [call["request"] for call in outcome["calls"]] == [1, 2] + [3] * 25


def test_the_model_is_shown_why_a_tool_ended_the_program(run_with_client):
    outcome = run_with_client(
        """echo before >&2; refuse '{"what":"this"}' || true; echo after >&2"""
    )
    for expected in "exited with code 1", "before", "refused this":
        assert expected in outcome["error"]
    assert "after" not in outcome["error"]


def test_input_files_are_delivered_and_artifacts_are_returned(run_with_client, api):
    file = upload_file(api, "in.csv", b"a,b\n") | {"kind": "user", "resource_id": "anyone"}
    outcome = run_with_client(
        'cd "$LIBRECHAT_CODE_DATA_DIR"; tr , ";" < in.csv > out.csv', files=[file]
    )
    (artifact,) = outcome["artifact"]["files"]
    assert (artifact["name"], download_file(api, artifact).body) == ("out.csv", b"a;b\n")


def test_the_client_waits_behind_a_command_that_exceeds_the_request_budget(run_with_client, api):
    api.wait_for_state(api.start("sleep 3; echo first > order"), "running")
    assert run_with_client("look_up > /dev/null; cat order")["content"].startswith("stdout:\nfirst")


def test_stop_ends_the_program(run_with_client, api, gateway):
    outcome = run_with_client(
        "look_up; touch began; sleep 600", stopOnceExists=str(gateway.root / "began")
    )
    assert "error" in outcome
    assert wait_until_listed(api, "cancelled", "programmatic")["ending"] == "SIGTERM"

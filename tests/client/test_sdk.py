"""The SDK against a real gateway and worker."""

import asyncio
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.client.support import WAIT_FOR_RELEASE, Deployment
from tests.harness.waiting import wait_until
from workbridge import AsyncClient, CommandFailed, NotStarted, OutcomeUnknown


def test_the_examples_on_the_sdk_page_print_the_documented_output(harness):
    deployment = Deployment.start_up(harness, ["api"])
    page = (Path(__file__).parents[2] / "docs/guides/sdk.md").read_text()
    program = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    script = deployment.directory / "test.sh"
    script.write_text("echo 3 passed\n")
    script.chmod(0o755)
    completed = subprocess.run(
        [sys.executable, "-c", program], env=deployment.env, capture_output=True
    )
    assert completed.stderr == b""
    assert completed.stdout.decode().splitlines() == re.findall("# → (.*)", program)


def test_run_returns_its_result_having_run_once_across_a_gateway_restart(split_deployment):
    command = f"echo ran >> runs; echo before; {WAIT_FOR_RELEASE}; echo after; exit 7"

    async def run_async():
        async with AsyncClient(split_deployment.url, split_deployment.token) as client:
            return await client.workspace().run("echo ran >> runs; echo queued")

    with ThreadPoolExecutor() as executor, split_deployment.create_client() as client:
        running = executor.submit(client.workspace().run, command)
        wait_until((split_deployment.directory / "runs").exists)
        queued = executor.submit(asyncio.run, run_async())
        wait_until(lambda: list(client.operations(state="queued")))
        split_deployment.gateway.kill()
        split_deployment.release_commands()
        split_deployment.gateway.start()
        result = running.result()
        assert (result.exit_code, result.stdout) == (7, "before\nafter\n")
        assert queued.result().stdout == "queued\n"
    assert (split_deployment.directory / "runs").read_text() == "ran\nran\n"


def test_threads_that_share_a_client_get_their_own_results(api):
    with ThreadPoolExecutor(8) as executor:
        results = executor.map(lambda n: api.run(f"echo {n}", detached=n % 2 == 0), range(24))
        assert [result.stdout for result in results] == [f"{n}\n" for n in range(24)]


async def test_the_blocking_client_works_inside_an_event_loop(api):
    assert "".join(map(str, api.start("echo hi").stream())) == "hi\n"


def test_a_stream_gives_the_exact_bytes_and_whole_characters(deployment, api):
    operation = api.start(rf"printf 'a\xe2\x82'; {WAIT_FOR_RELEASE}; printf '\xac\xff\xe2'")
    chunks = []
    for chunk in operation.stream():
        chunks.append(chunk)
        deployment.release_commands()
    assert b"".join(chunk.data for chunk in chunks) == b"a\xe2\x82\xac\xff\xe2"
    assert "".join(chunk.text for chunk in chunks) == "a€\ufffd\ufffd"


def test_check_raises_with_the_result_and_the_end_of_stderr(api):
    with pytest.raises(CommandFailed, match="exited 3\nbroken") as raised:
        api.run("echo broken >&2; exit 3").check()
    assert raised.value.result.exit_code == 3


def test_an_explicit_idempotency_key_joins_the_first_call(deployment, api):
    first, second = (api.run("echo x >> runs", idempotency_key="deploy 1") for _ in range(2))
    assert first == second
    assert api.start("echo x >> runs", idempotency_key="deploy 1").wait() == first
    assert (deployment.directory / "runs").read_text() == "x\n"


def test_work_that_never_left_the_queue_is_not_started(deployment, api):
    lock_holder = api.start(WAIT_FOR_RELEASE)
    with pytest.raises(NotStarted) as raised:
        api.write_file("late", "", queue_timeout=0.05)
    assert (raised.value.code, raised.value.retryable) == ("WORKSPACE_QUEUE_TIMEOUT", True)
    queued = api.start("touch late")
    assert queued.poll().blocked_by == lock_holder.id
    queued.cancel()
    with pytest.raises(NotStarted, match=r"(?i)cancelled"):
        list(queued.stream())
    deployment.release_commands()
    assert api.run("ls").stdout == "release\n"


def test_an_unknown_operation_id_raises_outcome_unknown(client):
    with pytest.raises(OutcomeUnknown) as raised:
        client.operation("op_no/such?one").wait()
    assert raised.value.code == "UNKNOWN_RESOURCE"


async def test_cancelling_the_task_of_run_cancels_its_command(deployment, client):
    async with AsyncClient(deployment.url, deployment.token) as async_client:
        task = asyncio.create_task(async_client.workspace("api").run("touch started; sleep 600"))
        await asyncio.to_thread(wait_until, (deployment.directory / "started").exists)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert client.operation(next(client.operations()).operation_id).join(60).state == "cancelled"


def test_ctrl_c_in_run_cancels_its_command(deployment, client):
    program = """if True:
        import signal, workbridge
        signal.signal(signal.SIGINT, signal.default_int_handler)
        workbridge.Client().workspace("api").run("touch started; sleep 600")"""
    with subprocess.Popen([sys.executable, "-c", program], env=deployment.env) as process:
        wait_until((deployment.directory / "started").exists)
        process.send_signal(signal.SIGINT)
    assert client.operation(next(client.operations()).operation_id).join(60).state == "cancelled"


async def test_import_writes_any_bytes_from_either_client(deployment, api):
    data = (bytes(range(256)) + b"\r\n--") * 10_000
    async with AsyncClient(deployment.url, deployment.token) as client:
        assert (await client.workspace("api").import_file("bin/data", data)).created
    assert api.import_file("bin/data", data).unchanged
    with pytest.raises(NotStarted) as raised:
        api.import_file("bin/data", b"")
    assert raised.value.code == "EDIT_CONFLICT"
    assert (deployment.directory / "bin/data").read_bytes() == data


def test_walk_crosses_pages_and_paths_are_normalized(deployment, api):
    names = [f"src/{n:04}" for n in range(5001)]
    (deployment.directory / "src").mkdir()
    for name in names:
        (deployment.directory / name).touch()
    assert list(api.walk("./src/")) == names
    assert api.run("ls", cwd=".").stdout == "src\n"
    assert api.read_file(Path("src/0000")).content == ""


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda api: api.read_file("../secret"), "relative to the workspace"),
        (lambda api: api.read_file("a", max_lines=501), "max_lines"),
        (lambda api: api.run(" "), "blank"),
        (lambda api: api.run("true", timeout=-1), "timeout"),
        (lambda api: api.run("true", timeout=float("inf")), "timeout"),
        (lambda api: api.run("true", idempotency_key="a\nb"), "idempotency key"),
        (lambda api: api.write_file("a", "x" * 2**21), "the limit is 1048576"),
    ],
)
def test_invalid_arguments_raise_not_started_and_name_the_cause(api, call, cause):
    with pytest.raises(NotStarted, match=cause):
        call(api)


def test_the_default_timeout_is_reduced_to_the_gateway_limit(harness):
    with Deployment.start_up(
        harness, ["api"], "--max-operation-timeout-ms", "600000"
    ).create_client() as client:
        assert client.workspace().run("true").ok
        with pytest.raises(NotStarted, match="600000"):
            client.workspace().run("true", timeout=3600)


def test_a_deleted_workspace_is_named_as_the_cause_and_works_after_it_is_recreated(deployment, api):
    api.run("true")
    deployment.directory.rmdir()
    try:
        for call in (lambda: api.run("true"), api.list_files):
            with pytest.raises(NotStarted, match="is gone") as raised:
                call()
            assert raised.value.code == "REGISTRATION_INVALID"
    finally:
        deployment.directory.mkdir()
    assert api.run("touch back").ok
    assert (deployment.directory / "back").exists()

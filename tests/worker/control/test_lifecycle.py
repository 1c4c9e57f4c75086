"""Starting in the background, stopping, and what the owner's terminal shows."""

import os
import pty
import signal
import subprocess
import threading
from contextlib import suppress

import psutil
import pytest

from tests.harness.api import Api
from tests.harness.daemons import BIN, OWNER_TOKEN, reserve_port
from tests.harness.waiting import WAIT_TIMEOUT, wait_until

WAIT_FOR_RELEASE = "echo started; until [ -e release ]; do sleep 0.05; done"


def start_server_and_command(api):
    operation_ids = api.start("echo started; sleep 600", detached=True), api.start(WAIT_FOR_RELEASE)
    for operation_id in operation_ids:
        api.wait_for_output(operation_id, "started")
    return operation_ids


@pytest.fixture
def environment(harness):
    state = harness.directory / "state"
    variables = {"WORKBRIDGE_TOKEN": OWNER_TOKEN, "WORKBRIDGE_PORT": reserve_port()}
    return harness.build_environment(state, variables)


@pytest.fixture
def api(environment):
    return Api(f"http://127.0.0.1:{environment['WORKBRIDGE_PORT']}/v1", OWNER_TOKEN, "repo")


def test_down_ends_a_server_and_names_the_command_that_it_waits_for(harness, environment, api):
    root, saved = harness.create_repository(), harness.create_repository("saved")
    settings_file = harness.directory / "state-config/workbridge/settings.toml"
    settings_file.parent.mkdir(parents=True)
    settings_file.write_text(
        f'[workspace.saved]\ndirectory = "{saved}"\nserved-by = ["local"]\n'
        '[workspace.deleted]\ndirectory = "/no/such/directory"\nserved-by = ["local"]\n'
    )
    options = {"env": environment, "cwd": root, "text": True}
    banner = subprocess.check_output([BIN / "workbridge", "up", "--background"], **options)
    up = psutil.Process(int(banner.partition("(pid ")[2].partition(",")[0]))
    try:
        assert {workspace["id"] for workspace in api.list_workspaces()} == {"repo", "saved"}
        server_id, command_id = start_server_and_command(api)
        with subprocess.Popen([BIN / "workbridge", "down"], stdout=-1, **options) as down:
            assert (
                down.stdout.readline() == f"Ending {server_id} in repo: echo started; sleep 600\n"
            )
            expected = f"Waiting for {command_id} in repo: {WAIT_FOR_RELEASE}\n"
            assert down.stdout.readline() == expected
            assert api.wait_until_finished(server_id)["state"] == "cancelled"
            assert api.get_operation(command_id)["state"] == "running"
            (root / "release").touch()
            assert down.stdout.read() == "Stopped.\n"
        assert not (harness.directory / "state/up/local/control.sock").exists()
    finally:
        with suppress(psutil.NoSuchProcess):
            up.kill()


def test_a_terminal_shows_requests_and_ctrl_c_ends_a_server(harness, environment, api):
    root = harness.create_repository()
    terminal, child_terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), child_terminal)
    up = subprocess.Popen([BIN / "workbridge", "up", root], env=environment, **streams)
    os.close(child_terminal)
    screen = bytearray()

    def copy_output():
        with suppress(OSError), open(terminal, "rb", 0) as reader:
            while chunk := reader.read(4096):
                screen.extend(chunk)

    def wait_for_text(text):
        wait_until(lambda: text.encode() in screen, f"{text!r} on the terminal")

    threading.Thread(target=copy_output, daemon=True).start()
    try:
        wait_for_text("Try, in another terminal")
        curl_id = api.start("curl -s http://watched.invalid/")
        wait_for_text("repo needs approval for host watched.invalid. Run: workbridge allow req-")
        assert api.get_operation(curl_id)["state"] == "running"
        subprocess.run([BIN / "workbridge", "deny", "watched.invalid"], env=environment, check=True)
        assert "allow-list" in api.wait_until_finished(curl_id)["result"]["stderr"]

        server_id, command_id = start_server_and_command(api)
        up.send_signal(signal.SIGINT)
        wait_for_text(f"Ending {server_id} in repo")
        wait_for_text(f"Waiting for {command_id} in repo")
        (root / "release").touch()
        assert up.wait(WAIT_TIMEOUT) == 0
    finally:
        up.kill()
        up.wait()

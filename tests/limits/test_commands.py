"""One command's connections, directories or timeout cannot outlast it, or stop other commands."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import closing, suppress

import psutil
import pytest

from tests.harness.api import EXECUTE
from tests.harness.daemons import BIN, ProcessHarness
from tests.harness.waiting import is_alive, wait_until
from tests.worker.sandbox.machine import IS_ROOT, Machine, build_user_switch_prefix
from tests.worker.sandbox_fixture import UNSET_PROXY_VARIABLES, run_git
from workbridge.worker.network.settings import CHANNEL_PORT, PROXY_PORT

OPEN_CONNECTIONS = """
ulimit -n 1024
for index in {{1..{count}}}; do
    exec {{connection}}<>/dev/tcp/127.0.0.1/{port}; printf {data} >&$connection
done
"""


class SilentServer:
    """Accepts connections and never closes one. It responds only to `GET /ok`."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self.listener.getsockname()[1]
        self.connections = []
        threading.Thread(target=self._accept_forever, daemon=True).start()

    def _accept_forever(self):
        with suppress(OSError):
            while True:
                self.connections.append(connection := self.listener.accept()[0])
                if connection.recv(4096).startswith(b"GET /ok"):
                    connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        for owned_socket in self.listener, *self.connections:
            owned_socket.close()


@pytest.fixture(scope="module")
def server(module_harness):
    return module_harness.register_cleanup(SilentServer())


@pytest.fixture(scope="module")
def up(module_harness, server):
    return module_harness.start_up(
        *("--allow-domain", f"127.0.0.1:{server.port}", "--allow-address", "127.0.0.1"),
        "--linked-worktree-lanes",
        roots=[module_harness.create_repository(name) for name in ("repo", "other")],
        env=UNSET_PROXY_VARIABLES,
        prefix=("prlimit", "--nofile=1024"),
    )


def build_tunnel_script(server, count):
    data = f"'CONNECT 127.0.0.1:{server.port} HTTP/1.1\\r\\nHost: host\\r\\n\\r\\nhello'"
    # `read` consumes the response. Unread data would make the exit reset the connection.
    script = OPEN_CONNECTIONS.format(count=count, port=PROXY_PORT, data=data)
    return script.replace("\ndone", "\nread -t 0.01 -N 100 -u $connection\ndone; true")


def build_request_command(server):
    return f"curl -sS -m 20 --noproxy '' http://127.0.0.1:{server.port}/ok"


def count_tunnels(up, server):
    connections = psutil.Process(up.pid).net_connections()
    return sum(connection.raddr == ("127.0.0.1", server.port) for connection in connections)


def test_tunnels_are_closed_with_their_command(up, server):
    connection_count = len(server.connections)
    up.api.run_for_stdout(build_tunnel_script(server, 10))
    wait_until(lambda: len(server.connections) == connection_count + 10)
    wait_until(lambda: not count_tunnels(up, server), "the tunnels to close", timeout=20)


def test_600_tunnels_block_neither_the_channel_nor_another_workspace(up, server):
    # It keeps the sandbox busy, so the tunnels are not closed with their own command.
    neighbor_id = up.api.start("sleep 100", detached=True)
    data = f"'CONNECT 127.0.0.1:{server.port} HTTP/1.1\\r\\nHost: host\\r\\n\\r\\nhello'"
    script = build_tunnel_script(server, 100)
    script += OPEN_CONNECTIONS.format(count=500, port=PROXY_PORT, data=data)
    holder_id = up.api.start(f"{script}\necho opened; sleep 100", detached=True)
    up.api.wait_for_output(holder_id, "opened")
    up.wait_for_log("resource=sandbox-connections")
    assert up.api.run("job list")["exitCode"] == 0
    assert up.api.run_for_stdout(build_request_command(server), workspaceId="other") == "ok"
    up.api.cancel(holder_id)
    assert up.api.run_for_stdout(build_request_command(server)) == "ok"
    up.api.cancel(neighbor_id)


@pytest.mark.parametrize("port", [PROXY_PORT, CHANNEL_PORT])
def test_connections_with_half_a_request_yield_to_complete_ones(up, server, port):
    script = OPEN_CONNECTIONS.format(count=110, port=port, data="GET")
    output = up.api.run_for_stdout(f"{script}\njob list; {build_request_command(server)}")
    assert output.endswith("ok")


def test_a_full_queue_of_jobs_leaves_listing_cancelling_and_other_workspaces(module_harness):
    roots = [module_harness.create_repository(name) for name in ("jobs", "no-jobs")]
    flags = ("--max-queued-per-principal", 3, "--detached-slots", 2)
    up = module_harness.start_up(*flags, roots=roots)
    result = up.api.run("while job start 'sleep 100'; do :; done")
    assert "--max-queued-per-principal" in result["stderr"]
    job_ids = [word for word in result["stdout"].split() if word.startswith("op_")]
    assert job_ids[-1] in up.api.run_for_stdout("job list")
    assert up.api.run_for_stdout("echo free", workspaceId="no-jobs") == "free\n"
    up.api.run(f"job cancel {job_ids[-1]}")
    assert up.api.wait_until_finished(job_ids[-1])["state"] == "cancelled"
    up.api.run_for_stdout("job start true")
    up.kill()


def test_special_files_under_known_names_stall_no_call(up):
    root = up.root.with_name("other")
    api = up.api.with_changes(workspace=root.name)
    names = ".gitignore .gitattributes .gitmodules .env .envrc AGENTS.md .mcp.json"
    assert ".mcp.json" in api.run(f"mkfifo {names}; ln -s /dev/zero .ignore")["stderr"]
    (root / "id_rsa").write_text("private")
    listings = [api.send("POST", EXECUTE, api.build_body("list_files")) for _ in range(20)]
    assert up.api.call_tool("read_file", path="README.md").status == 200
    for listing in listings:
        assert listing.read_response().expect_json()["paths"] == ["README.md"]
    operation_id = api.start("echo 1 > new; cat id_rsa")
    assert api.wait_until_finished(operation_id)["changes"]
    assert b"has masked this file" in api.get_output(operation_id)
    api.run_for_stdout(f"rm -f .ignore {names} .*.rejected")


def test_a_command_times_out_while_the_worker_is_suspended(up):
    operation_id = up.api.start("echo started; exec sleep 97", timeoutMs=1500)
    up.api.wait_for_output(operation_id, "started")
    processes = psutil.Process(up.pid).children(recursive=True)
    up.signal(signal.SIGSTOP)
    try:
        wait_until(
            lambda: (
                not any(
                    is_alive(process) and "97" in " ".join(process.cmdline()[1:2]).split()
                    for process in processes
                )
            ),
            "the command to be killed",
            timeout=20,
        )
    finally:
        up.signal(signal.SIGCONT)
    assert up.api.wait_until_finished(operation_id)["result"]["timedOut"]


def test_a_command_is_told_that_its_directory_was_replaced(module_harness, up):
    api, root = up.api.with_changes(workspace="other"), up.root.with_name("other")
    operation_id = api.start("echo started; sleep 100", detached=True)
    api.wait_for_output(operation_id, "started")
    root.rename(root.with_name("old"))
    module_harness.create_repository(root.name)
    api.run_for_stdout("true")
    api.wait_until_finished(operation_id)
    assert f"{root} was replaced".encode() in api.get_output(operation_id, "stderr")


def test_the_tmp_directory_of_a_removed_lane_is_deleted(up):
    for lane in "removed", "added-again", "kept":
        run_git(up.root, "worktree", "add", "-q", "--detach", f".worktrees/{lane}")
        up.api.run_for_stdout("touch /tmp/lane-file", worktree=lane)
    up.stop()
    for lane in "removed", "added-again":
        run_git(up.root, "worktree", "remove", f".worktrees/{lane}")
    run_git(up.root, "worktree", "add", "-q", "--detach", ".worktrees/added-again")
    up.start()
    assert up.api.run_for_stdout("ls /tmp/lane-file", worktree="kept")
    assert up.api.run("ls /tmp/lane-file", worktree="added-again")["exitCode"]
    assert len(list(up.state.rglob("lane-file"))) == 1


def test_a_directory_that_cannot_be_entered_is_named_with_the_fix():
    with (
        closing(Machine("ordinary" if IS_ROOT else "self")) as machine,
        closing(ProcessHarness(machine.directory)) as harness,
    ):
        machine.create_repository()
        prefix = build_user_switch_prefix(machine.worker_user)
        options = {"state": machine.state, "env": machine.environment, "cwd": "/"}
        up = harness.start_up(roots=[machine.root], prefix=["setsid", *prefix], **options)
        try:
            up.api.run("chmod -R 644 .")
            fix = f"chmod -R u+rwX {machine.root}"
            doctor_argv = [*prefix, BIN / "workbridge", "doctor", machine.root]
            doctor = subprocess.run(
                doctor_argv, env=up.env, cwd="/", capture_output=True, text=True
            )
            assert fix in doctor.stdout
            assert fix in up.api.call_command("true").json["error"]
            assert fix in up.api.call_tool("read_file", path="n").json["error"]
            assert fix in up.api.call_tool("list_files").json["error"]
            assert fix in up.api.call_tool("write_file", path="n", content="").json["error"]
            machine.run_script(fix, "/")
            assert up.api.run_for_stdout("cat n") == "0\n"
        finally:
            os.killpg(up.pid, signal.SIGKILL)  # `up.pid` may be that of the prefix's program.

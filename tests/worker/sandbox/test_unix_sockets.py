"""Commands reach each other's Unix sockets, and only those of the host that the owner allows."""

import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.harness.waiting import wait_until
from tests.worker.sandbox.machine import IS_ROOT
from workbridge.worker.sandbox.inside.socket_rules import has_socket_rules

CONNECT = "python3 -c 'import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])'"


@pytest.fixture
def create_listener():
    """A function that listens at a path, and returns a command that connects to it."""
    with ExitStack() as stack:

        def create_listener(path):
            path.unlink(missing_ok=True)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            listener.listen()
            path.chmod(0o777)
            return f"{CONNECT} {path}"

        yield create_listener


def test_a_socket_in_a_read_only_directory_needs_to_be_named(machine, create_listener):
    machine.run_script("mkdir -p ~/tool/bin ~/shown ~/writable")
    toolchain, shown, named, writable = (
        create_listener(machine.home / name)
        for name in ("tool/bin/a", "shown/a", "shown/named", "writable/a")
    )
    worker = machine.start_worker(
        {"PATH": f"{machine.home}/tool/bin:{machine.environment['PATH']}"},
        allow_read=[machine.home / "shown", machine.home / "shown/named"],
        allow_write=[machine.home / "writable"],
    )
    assert worker.filter_successful(toolchain, shown, named, writable) == [named, writable]


def test_landlock_denies_a_socket_that_appears_later(machine, create_listener):
    # Not under /tmp, where commands may connect to any socket.
    with tempfile.TemporaryDirectory(dir="/run" if IS_ROOT else Path.home()) as name:
        (directory := Path(name)).chmod(0o755)
        named = create_listener(directory / "named")
        worker = machine.start_worker(allow_read=[directory, directory / "named"])
        worker.get_output(named)
        is_denied = not worker.filter_successful(create_listener(directory / "late"))
        assert is_denied == has_socket_rules()


def test_commands_connect_to_each_other_and_move_files(machine):
    worker = machine.start_worker()
    paths = "a ~/a /tmp/a /var/tmp/b /dev/shm/a"
    server = worker.start(
        "python3 -c 'import socket, sys, time\n"
        "servers = [socket.create_server(path, family=socket.AF_UNIX) for path in sys.argv[1:]]\n"
        f'open("ready", "w"); time.sleep(300)\' {paths}'
    )
    wait_until((machine.root / "ready").exists)
    worker.get_output(
        f"for path in {paths}; do {CONNECT} $path; done\n"
        'mkdir -p x/y; ln ready x/y; python3 -c \'import os; os.rename("x/y", "y")\''
    )
    worker.send_signal(server, "kill")
    worker.wait_for_result(server)


def test_a_read_only_temporary_directory_of_the_host_allows_no_socket(own_machine, create_listener):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        worker = own_machine.start_worker(allow_read=["/dev/shm"])
        worker.get_output(f"test -d {directory}")
        is_denied = not worker.filter_successful(create_listener(Path(directory, "late")))
        assert is_denied == has_socket_rules()

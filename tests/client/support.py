"""Gives the client tests access to a gateway through the SDK, the command line and a terminal."""

import os
import pty
import select
import signal
import subprocess
import termios
from contextlib import contextmanager, suppress

from tests.harness.daemons import ADMIN_TOKEN, BIN, OWNER_TOKEN
from tests.harness.waiting import WAIT_TIMEOUT
from workbridge import Client

# Shell text that waits until the test calls `release_commands`.
WAIT_FOR_RELEASE = "until [ -e release ]; do sleep 0.02; done"


class Deployment:
    """A gateway and its worker. `directory` is the root of the first workspace."""

    def __init__(self, harness, gateway, directory, worker=None):
        self.gateway, self.directory, self.worker = gateway, directory, worker
        self.url, self.token = gateway.url, OWNER_TOKEN
        self.env = harness.build_environment(
            gateway.state, {"WORKBRIDGE_URL": self.url, "WORKBRIDGE_TOKEN": self.token}
        )

    @classmethod
    def start_up(cls, harness, names, *flags):
        roots = [harness.directory / name for name in names]
        for root in roots:
            root.mkdir()
        return cls(harness, harness.start_up(*flags, roots=roots), roots[0])

    def create_client(self):
        return Client(self.url, self.token)

    def release_commands(self):
        (self.directory / "release").touch()

    def create_token(self, name):
        completed = self.run_cli("token", "create", name, env={"CODEAPI_BRIDGE_TOKEN": ADMIN_TOKEN})
        assert completed.returncode == 0, completed.stderr
        return completed.stdout.decode().strip()

    def run_cli(self, *arguments, **options):
        with self.spawn_cli(*arguments, **options) as process:
            stdout, stderr = process.communicate(timeout=WAIT_TIMEOUT)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    @contextmanager
    def spawn_cli(self, *arguments, env=None, **options):
        """Leaving the block waits for the process to exit."""
        argv, env = [BIN / "workbridge", *arguments], self.env | (env or {})
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        with subprocess.Popen(argv, env=env, **streams | options) as process:
            try:
                yield process
                process.wait(WAIT_TIMEOUT)
            finally:
                process.kill()

    @contextmanager
    def spawn_in_terminal(self, *arguments, width=100):
        screen, device = pty.openpty()
        termios.tcsetwinsize(device, (24, width))
        env = {"TERM": "xterm-256color", "COLUMNS": str(width)}
        with (
            open(screen, "rb", 0) as reader,
            self.spawn_cli(*arguments, stdout=device, stderr=device, env=env),
        ):
            os.close(device)
            yield Terminal(reader)

    @contextmanager
    def suspend_gateway(self):
        self.gateway.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.gateway.signal(signal.SIGCONT)


class Terminal:
    def __init__(self, reader):
        self._reader, self._output = reader, b""

    def _read_chunk(self):
        assert select.select([self._reader], [], [], WAIT_TIMEOUT)[0], self._output
        with suppress(OSError):  # EIO: the other end of the pty is closed
            self._output += (data := self._reader.read(65536))
            return bool(data)
        return False

    def read_until(self, text):
        while text.encode() not in self._output:
            assert self._read_chunk(), self._output

    def read_to_end(self):
        while self._read_chunk():
            pass
        return self._output.decode()

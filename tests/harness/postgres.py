"""A private PostgreSQL server on loopback, and the fixtures that provide it."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

START_TIMEOUT_SECONDS = 60


def find_program(name: str) -> str:
    """Return the path of a PostgreSQL program. Debian installs them off PATH, by major version."""
    bin_directories = sorted(
        Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: float(p.parent.name)
    )
    executable = str(bin_directories[-1] / name) if bin_directories else shutil.which(name)
    assert executable, f"{name} is missing: install PostgreSQL (apt-get install postgresql)"
    return executable


class Postgres:
    """A server that runs for the duration of the context. `durable` enables fsync."""

    def __init__(self, durable: bool = False):
        # Not under pytest's tmp_path, which the server's user may be unable to access.
        self.directory = Path(tempfile.mkdtemp(prefix="workbridge-postgres-"))
        self._durable = durable
        self._process = None
        self._user_options = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
            self._user_options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        # Bound but never listening, so that no other process gets the port during a restart.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]

    def __enter__(self):
        options = ["--username=workbridge", "--auth=trust", "--no-sync", "-E", "UTF8", "--locale=C"]
        assert self._spawn("initdb", *options).wait() == 0, self.log
        self.start()
        return self

    def __exit__(self, *exception_info):
        self.stop(crash=True)
        self._reservation.close()
        shutil.rmtree(self.directory)

    @property
    def log(self) -> str:
        return (self.directory / "log").read_text()

    def _spawn(self, name, *arguments):
        with (self.directory / "log").open("a") as log:
            return subprocess.Popen(
                [find_program(name), "-D", "data", *arguments],
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._user_options,
            )

    def start(self):
        if self._process:
            return
        self._process = self._spawn(
            "postgres",
            f"--port={self.port}",
            "--listen_addresses=127.0.0.1",
            "--unix_socket_directories=",
            "--shared_buffers=32MB",
            f"--fsync={'on' if self._durable else 'off'}",
        )
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self._is_ready():
            assert self._process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.02)

    def _is_ready(self) -> bool:
        try:
            lines = (self.directory / "data/postmaster.pid").read_text().split("\n")
        except FileNotFoundError:
            return False
        return lines[0] == str(self._process.pid) and "ready" in map(str.strip, lines)

    def stop(self, crash: bool = False):
        """Stop the server. `crash` skips the checkpoint, so the next start replays the WAL."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait()
            self._process = None

    def build_url(self, database: str) -> str:
        return f"postgresql://workbridge@127.0.0.1:{self.port}/{database}"

    def create_database(self) -> str:
        """Create an empty database and return its URL."""
        name = f"test_{secrets.token_hex(6)}"
        run_psql(self.build_url("postgres"), f"CREATE DATABASE {name}")
        return self.build_url(name)


def run_psql(url: str, script: str) -> str:
    result = subprocess.run(
        [find_program("psql"), "-XAtq", "--set=ON_ERROR_STOP=1", url],
        input=script,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """The running server. A test may stop it and need not restart it."""
    postgres_server.start()
    return postgres_server


@pytest.fixture
def postgres_url(postgres):
    return postgres.create_database()


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """Runs a test once on each database."""
    if request.param == "sqlite":
        return f"sqlite://{tmp_path}/gateway.db"
    return request.getfixturevalue("postgres_url")

"""Starts and stops real `workbridge` processes."""

import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec

from tests.harness.api import Api
from tests.harness.waiting import WAIT_TIMEOUT, wait_until
from workbridge.protocol.link.frames import ENROL_PATH, Enrolment
from workbridge.worker.link.identity import Identity

BIN = Path(sys.executable).parent
OWNER_TOKEN = "owner-" + secrets.token_hex(16)
ADMIN_TOKEN = "admin-" + secrets.token_hex(16)
ALLOW_ALL = ("--allow-workspace-writes", "--allow-workspace-commands")
GIT_IDENTITY = ("-c", "user.name=Tests", "-c", "user.email=tests@example.com")

_reserved_sockets = []


def reserve_port():
    """Return a port that is reserved for the whole test run, so that a server can restart on it.

    A bound socket that never listens keeps the kernel from assigning the port to another process,
    while a server that sets SO_REUSEADDR can still bind it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reserved_sockets.append(reservation)
    return reservation.getsockname()[1]


def get_clean_environment():
    """Return `os.environ` without the variables that configure Workbridge."""
    product_prefixes = re.compile("WORKBRIDGE_|CODEAPI_|LIBRECHAT_|JOB_TIMEOUT")
    return {name: value for name, value in os.environ.items() if not product_prefixes.match(name)}


class Daemon:
    """A long-running `workbridge` process. It can be killed and started again."""

    def __init__(self, argv, env, log_file, **popen_options):
        self.argv = [str(argument) for argument in argv]
        self.env = env
        self.log_file = log_file
        self.popen_options = popen_options
        self.process = None
        self._log_start = 0

    def start(self, wait=True):
        with self.log_file.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                self.argv,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self.popen_options,
            )
        if wait:
            self.wait_for_log(" is ready")
        return self

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        """The process's stdout and stderr, across all restarts."""
        return self.log_file.read_text(errors="replace")

    def wait_for_log(self, text):
        """Wait until `text` has been logged since the last start. Fail if the process exits."""

        def is_logged():
            is_running = self.process.poll() is None
            has_text = text.encode() in self.log_file.read_bytes()[self._log_start :]
            assert has_text or is_running, (
                f"the process exited with {self.process.returncode}:\n{self.log}"
            )
            return has_text

        wait_until(is_logged, f"{text!r} in {self.log_file}")

    def signal(self, signal_number):
        self.process.send_signal(signal_number)

    def wait(self):
        return self.process.wait(WAIT_TIMEOUT)

    def kill(self):
        self.process.kill()
        self.wait()

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait()


class Gateway(Daemon):
    """A `serve` or `up` process. `api` sends the owner token and `admin` the admin token."""

    def set_address(self, port, workspace):
        self.port, self.url = port, f"http://127.0.0.1:{port}/v1"
        self.api = Api(self.url, OWNER_TOKEN, workspace)
        self.admin = Api(self.url, ADMIN_TOKEN)
        return self


class ProcessHarness:
    """A temporary directory and the processes started in it."""

    def __init__(self, directory):
        self.directory = directory
        self.cleanup = ExitStack()
        self.daemons = []

    def make_unique_path(self, prefix):
        return self.directory / f"{prefix}-{secrets.token_hex(3)}"

    def create_repository(self, name="repo"):
        """Create a git repository with one commit. `name` is also its workspace id."""
        root = self.directory / name
        if not root.exists():
            root.mkdir(parents=True)
            (root / "README.md").write_text(f"# {name}\n")
            for git_arguments in ("init -q -b main", "add .", "commit -q -m start"):
                subprocess.run(["git", *GIT_IDENTITY, *git_arguments.split()], cwd=root, check=True)
        return root

    def build_environment(self, state, env=None):
        """Return an environment whose state directory is `state`. None in `env` unsets a name."""
        # Each state directory has its own settings file: under a test's HOME, or else beside it.
        config_home = None if "HOME" in (env or {}) else f"{state}-config"
        isolated = {"WORKBRIDGE_STATE_DIR": state, "XDG_CONFIG_HOME": config_home}
        merged = get_clean_environment() | isolated | (env or {})
        return {name: str(value) for name, value in merged.items() if value is not None}

    def run_cli(self, *arguments, state=None, env=None, program="workbridge", **options):
        """Run `program` to completion and return the `CompletedProcess`."""
        return subprocess.run(
            [BIN / program, *map(str, arguments)],
            env=self.build_environment(state or self.directory / "client-state", env),
            **{"capture_output": True, "text": True, "timeout": WAIT_TIMEOUT} | options,
        )

    def create_daemon(self, daemon_class, arguments, state, env=None, prefix=(), **popen_options):
        """Create a daemon without starting it. `prefix` is the argv of a wrapper program."""
        argv = [*prefix, BIN / "workbridge", *arguments]
        daemon = daemon_class(
            argv, self.build_environment(state, env), self.make_unique_path("log"), **popen_options
        )
        daemon.state = state
        self.daemons.append(daemon)
        return daemon

    def _start_gateway_process(
        self, arguments, workspace, env=None, state=None, port=None, wait=True, **options
    ):
        port = port or reserve_port()
        env = {"WORKBRIDGE_TOKEN": OWNER_TOKEN, "CODEAPI_BRIDGE_TOKEN": ADMIN_TOKEN} | (env or {})
        arguments = [*arguments, "--port", port]
        gateway = self.create_daemon(
            Gateway, arguments, state or self.make_unique_path("state"), env, **options
        )
        return gateway.set_address(port, workspace).start(wait)

    def start_up(self, *flags, roots=None, **options):
        """Start `workbridge up` on `roots`, by default the repository `repo`.

        The returned gateway's `root` is the first of `roots`.
        """
        roots = [self.create_repository()] if roots is None else roots
        gateway = self._start_gateway_process(
            ["up", *roots, *flags], roots[0].name if roots else None, **options
        )
        gateway.root = roots[0] if roots else None
        return gateway

    def start_gateway(self, *flags, **options):
        """Start `workbridge serve`."""
        return self._start_gateway_process(["serve", *flags], "repo", **options)

    def pair(self, gateway, worker_id="local", url=None, tenant=None):
        """Pair a worker and return its new state directory. `url` overrides the gateway's URL.

        This has the effect of `workbridge pair`, without the cost of starting a process.
        """
        body = {"workerId": worker_id}
        if tenant:
            body["binding"] = {"tenantId": tenant, "principal": {"type": "tenant", "id": tenant}}
        code = gateway.admin.post("/bridge/pairings", body).expect_json()["code"]
        identity = Identity.generate(worker_id, url or gateway.url)
        enrolment = msgspec.json.encode(Enrolment(worker_id, code, identity.public_key))
        Api(identity.url).post(ENROL_PATH, enrolment).expect_json()
        state = self.make_unique_path("state")
        state.mkdir(mode=0o700)
        (worker_directory := state / "workers" / worker_id).mkdir(mode=0o700, parents=True)
        (identity_file := worker_directory / "identity.json").touch(mode=0o600)
        identity_file.write_bytes(msgspec.json.encode(identity))
        return state

    def start_worker(self, state, *flags, roots=None, allow=ALLOW_ALL, wait=True, **options):
        """Start `workbridge run` with the paired state directory `state`.

        `roots` defaults to the repository `repo`.
        """
        roots = [self.create_repository()] if roots is None else roots
        arguments = ["run", *(f"--workspace={root}" for root in roots), *allow, *flags]
        worker = self.create_daemon(Daemon, arguments, state, **options)
        worker.root = roots[0] if roots else None
        return worker.start(wait)

    def register_cleanup(self, resource):
        """Return `resource`, and close it when the harness closes."""
        return self.cleanup.enter_context(closing(resource))

    def close(self):
        """Kill all daemons, then assert that their logs contain no traceback or token."""
        for daemon in reversed(self.daemons):
            if daemon.process:
                daemon.kill()
        self.cleanup.close()
        logs = {shlex.join(daemon.argv): daemon.log for daemon in self.daemons if daemon.process}
        for argv, log in logs.items():
            print(f"--- {argv}\n{log[-6000:]}")
        for log in logs.values():
            assert "Traceback" not in log, log[log.index("Traceback") - 300 :][:4000]
            assert OWNER_TOKEN not in log
            assert ADMIN_TOKEN not in log

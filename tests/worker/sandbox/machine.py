"""Simulates an owner's machine in a temporary directory: a home, a workspace and workers."""

import itertools
import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil

import workbridge
from workbridge.worker.sandbox.interface import SandboxBrokenError, SandboxBusyError
from workbridge.worker.sandbox.storage import remove_tree

# The values of `error` in a driver's response.
BROKEN, BUSY = SandboxBrokenError.__name__, SandboxBusyError.__name__

NOBODY = 65534
IS_ROOT = os.geteuid() == 0
# The user ids of the worker and of the files' owner. None is the user who runs the tests.
ACCOUNTS = {"self": (None, None)}
if IS_ROOT:
    ACCOUNTS |= {"ordinary": (NOBODY, NOBODY), "root-in-a-users-repository": (None, NOBODY)}

DRIVER_SCRIPT = Path(__file__).with_name("driver.py")


def build_user_switch_prefix(user_id):
    """Return arguments that run a program as `user_id`, even if Python is in root's home."""
    if user_id is None:
        return []
    required_paths = {
        Path(sys.base_prefix),
        Path(sys.base_prefix).resolve(),
        Path(sys.prefix),
        DRIVER_SCRIPT.parent,
        Path(workbridge.__path__[0]),
    }
    private_directories = {
        parent
        for path in required_paths
        for parent in path.parents
        if not parent.stat().st_mode & stat.S_IXOTH
    }
    # A mount namespace replaces those directories with public ones that hold only required paths.
    arguments = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"] if private_directories else []
    for directory in sorted(private_directories):
        arguments += ["--tmpfs", directory]
    for path in sorted(required_paths):
        if not private_directories.isdisjoint(path.parents):
            for parent in reversed(path.parents):
                arguments += ["--dir", parent]
            arguments += ["--ro-bind", path, path]
    setpriv_options = [f"--reuid={user_id}", f"--regid={user_id}", "--clear-groups"]
    return [*arguments, shutil.which("setpriv"), *setpriv_options]


class Machine:
    def __init__(self, account):
        self.worker_user, self.owner = ACCOUNTS[account]
        # Not pytest's directory, which other users cannot enter.
        self.directory = Path(tempfile.mkdtemp(prefix="sandbox-test-", dir="/tmp")).resolve()
        self.directory.chmod(0o755)
        if self.owner:
            os.chown(self.directory, self.owner, self.owner)
        self.home = self.directory / "home"
        self.root = self.home / "project"
        self.state = self.home / "state"
        self.environment = {"HOME": str(self.home), "PATH": "/usr/local/bin:/usr/bin:/bin"}
        self._drivers = []
        self.run_script(
            "mkdir -p home/project home/state; git config --global user.name 'The Owner'\n"
            "git config --global user.email owner@example.com\n"
            "git config --global init.defaultBranch main\n"
            "git config --global protocol.file.allow always",
            self.directory,
        )

    def run_script(self, script, cwd=None):
        """Run `script` as the owner, outside any sandbox."""
        process = subprocess.run(
            ["/bin/bash", "-ec", script],
            cwd=cwd or self.root,
            env=self.environment,
            user=self.owner,
            group=self.owner,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    def create_repository(self):
        self.run_script("git init -q; echo 0 > n; git add n; git commit -qm first")

    def start_worker(self, environment=None, idle_timeout=300, python=sys.executable, **settings):
        """Start a `Driver`. `settings` are fields of `SandboxSettings`."""
        self._drivers.append(Driver(self, environment or {}, idle_timeout, python, settings))
        return self._drivers[-1]

    def close(self):
        for driver in self._drivers:
            driver.close()
        remove_tree(self.directory)


class Driver:
    """A process that runs driver.py. Keyword arguments of a request override its workdir."""

    def __init__(self, machine, environment, idle_timeout, python, settings):
        self.workdir = {
            "root": machine.root,
            "parent_checkout": None,
            "hidden": [machine.state],
            "read_only": [],
        }
        arguments = json.dumps([machine.state / "sandbox", idle_timeout, settings], default=str)
        self._process = subprocess.Popen(
            [*build_user_switch_prefix(machine.worker_user), python, DRIVER_SCRIPT, arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=machine.environment | {"TMPDIR": str(machine.directory)} | environment,
            cwd="/",
            text=True,
            umask=0o027,
        )
        self._request_ids = itertools.count()
        self._responses = {}

    @property
    def process(self):
        """The driver's process, not its `bwrap` parent. Valid after the first response."""
        process = psutil.Process(self._process.pid)
        return process.children()[0] if process.name() == "bwrap" else process

    def send_request(self, action, **request):
        request_id = next(self._request_ids)
        self._write_message(self.workdir | request | {"request_id": request_id, "action": action})
        return request_id

    def start(self, command, **request):
        return self.send_request("run", command=command, **request)

    def send_signal(self, request_id, name):
        self._write_message({"request_id": request_id, "signal": name})

    def wait_for_result(self, request_id):
        while request_id not in self._responses:
            response_id, response = json.loads(self._process.stdout.readline())
            self._responses[response_id] = SimpleNamespace(**{"error": None, **response})
        return self._responses.pop(request_id)

    def run(self, command, **request):
        return self.wait_for_result(self.start(command, **request))

    def get_output(self, command, **request):
        """Return the stdout of `command`, in which every step must succeed."""
        result = self.run(f"set -e; {command}", **request)
        assert not result.error and result.status == 0, result
        return result.stdout

    def filter_successful(self, *commands, **request):
        """Run `commands`, and return those that exit with status 0."""
        return [command for command in commands if self.run(command, **request).status == 0]

    def close(self):
        if not self._process.stdin.closed:
            self._process.communicate(timeout=60)

    def _write_message(self, message):
        print(json.dumps(message, default=str), file=self._process.stdin, flush=True)

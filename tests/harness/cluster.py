"""Gateways, and a worker whose link runs through a relay that a test can cut."""

import signal
from contextlib import contextmanager

import psutil

from tests.harness.deployed_nginx import DeployedNginx
from tests.harness.relay import Relay
from tests.harness.waiting import is_alive, wait_until

SHORT_PING_INTERVAL = ("--ping-interval-ms", 400)
SHORT_REPLICA_TIMEOUT = ("--replica-timeout-ms", 1500)


def build_gated_command(name):
    """Return a shell command that blocks until `Cluster.release(name)` is called.

    It appends `name` to the file `runs`, prints "before", blocks, prints "after" and creates the
    file `{name}.done`.
    """
    wait_loop = f"until [ -e {name}.go ]; do sleep 0.05; done"
    return f"echo {name} >> runs; echo before; {wait_loop}; echo after; touch {name}.done"


class Cluster:
    """`replicas` gateways started with `flags`, and one worker connected through `relay`.

    With several replicas, `api` goes through nginx. The worker's first connection goes to
    `gateway`, the first replica, and its later connections go through nginx.
    """

    def __init__(self, harness, *flags, database_url=None, replicas=1, worker_flags=(), roots=None):
        flags += ("--database-url", database_url) if database_url else ()
        self.gateways = [harness.start_gateway(*flags, wait=False) for _ in range(replicas)]
        for gateway in self.gateways:
            gateway.wait_for_log(" is ready")
        self.gateway, self.api = self.gateways[0], self.gateways[0].api
        if replicas > 1:
            self.proxy = harness.register_cleanup(
                DeployedNginx(harness.make_unique_path("nginx"), self.gateways)
            )
            self.api = self.api.with_changes(url=self.proxy.url)
        self.relay = harness.register_cleanup(Relay(self.gateway.port))
        state_directory = harness.pair(self.gateway, url=self.relay.url)
        self.worker = harness.start_worker(state_directory, *worker_flags, roots=roots)
        self.root = self.worker.root
        if replicas > 1:
            self.relay.target_port = self.proxy.port

    def start_gated_command(self, name, api=None, **fields):
        """Start a gated command. Return its operation id once the gateway has its first output."""
        api = api or self.api
        operation_id = api.start(build_gated_command(name), **fields)
        api.wait_for_output(operation_id, "before")
        return operation_id

    def release(self, name):
        """Unblock the gated command `name`."""
        (self.root / f"{name}.go").touch()

    def finish_without_gateway(self, name):
        """Unblock the gated command `name` and wait for it to end, without calling a gateway."""
        self.release(name)
        wait_until((self.root / f"{name}.done").exists, f"{name} to end")

    @property
    def runs(self):
        """The names of the commands that have run, in order."""
        path = self.root / "runs"
        return path.read_text().split() if path.exists() else []

    def wait_until_run(self, name):
        wait_until(lambda: name in self.runs, f"{name} to run")

    def wait_until_connected(self, connected=True, api=None):
        wait_until(
            lambda: (api or self.api).list_workspaces()[0]["connected"] == connected,
            f"connected={connected}",
        )

    def assert_completed(self, operation_id, api=None):
        """Assert that a gated command completes with all of its output."""
        api = api or self.api
        document = api.wait_until_finished(operation_id)
        assert document["state"] == "completed", document
        assert document["result"]["stdout"] == "before\nafter\n"
        assert api.get_output(operation_id) == b"before\nafter\n"


@contextmanager
def suspend_process(daemon):
    """Stop `daemon` with SIGSTOP for the duration of the context."""
    daemon.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.signal(signal.SIGCONT)


def list_descendants(daemon):
    return psutil.Process(daemon.pid).children(recursive=True)


def wait_until_exited(processes):
    wait_until(lambda: not any(map(is_alive, processes)), "the sandboxes' processes to end")

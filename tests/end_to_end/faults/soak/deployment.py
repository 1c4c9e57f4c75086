"""The processes under test, and their workspaces."""

import os
from contextlib import suppress

from tests.harness.cluster import Cluster
from tests.harness.daemons import OWNER_TOKEN
from tests.harness.waiting import wait_until
from workbridge import AsyncClient, Client, WorkbridgeError

COMMAND_WORKSPACES = ("repo", "second", "third", "fourth")
STREAM_WORKSPACE = "streams"
UNDO_WORKSPACE = "undo"
PROBE_WORKSPACE = "probe"
WORKSPACES = (*COMMAND_WORKSPACES, STREAM_WORKSPACE, UNDO_WORKSPACE, PROBE_WORKSPACE)
# History does not record this directory, whose files would displace everything else in it.
IGNORED_DIRECTORY = "ignored"

# The limits are low so that the state directories reach a steady size in the first half.
RETENTION_SECONDS = 30
GATEWAY_FLAGS = ("--retention-ms", RETENTION_SECONDS * 1000, "--max-audit-bytes", 500_000)
WORKER_FLAGS = ("--history-max-mb", 1)
# An idempotency key expires with its operation, so a client must stop resending before that.
RESEND_TIMEOUT_SECONDS = RETENTION_SECONDS - 5


class Deployment(Cluster):
    """One gateway on SQLite, or two on the `PostgresPair` `postgres`, and one worker."""

    def __init__(self, harness, postgres=None):
        self.harness, self.postgres = harness, postgres
        self.time_scale = max(1, os.getloadavg()[0] / os.process_cpu_count() / 1.5)
        """Multiplies the timeouts, which on an overloaded machine would expire without a fault."""
        self.roots = {name: harness.create_repository(name) for name in WORKSPACES}
        for name in STREAM_WORKSPACE, PROBE_WORKSPACE:
            (self.roots[name] / ".gitignore").write_text(f"{IGNORED_DIRECTORY}/\n")
            (self.roots[name] / IGNORED_DIRECTORY).mkdir()
        super().__init__(
            harness,
            *("--ping-interval-ms", int(400 * self.time_scale)),
            *("--replica-timeout-ms", int(1500 * self.time_scale)),
            *GATEWAY_FLAGS,
            database_url=postgres and postgres.database_url,
            replicas=2 if postgres else 1,
            worker_flags=WORKER_FLAGS,
            roots=list(self.roots.values()),
        )
        self.daemons = {f"gateway {n}": gateway for n, gateway in enumerate(self.gateways, 1)}
        self.daemons["worker"] = self.worker

    def create_async_client(self):
        return AsyncClient(self.api.url, OWNER_TOKEN, reconnect_timeout=RESEND_TIMEOUT_SECONDS)

    def check_running(self):
        """Assert that no daemon has exited. Only a fault that kills one starts it again."""
        for name, daemon in self.daemons.items():
            assert daemon.process.poll() is None, f"the {name} exited:\n{daemon.log[-2000:]}"

    def run_probe(self, command="true", workspace_id=PROBE_WORKSPACE, gateway=None, **wait_options):
        """Return the stdout of `command`, which is repeated until `gateway` runs it."""
        errors = []

        def run_command():
            self.check_running()
            try:
                with Client((gateway or self.api).url, OWNER_TOKEN, reconnect_timeout=1) as client:
                    return [client.workspace(workspace_id).run(command, queue_timeout=60).check()]
            except WorkbridgeError as error:
                errors[:] = [error]

        with suppress(AssertionError):
            return wait_until(run_command, **wait_options)[0].stdout
        self.check_running()
        raise AssertionError(f"workspace {workspace_id} is not being served: {errors}")

    def check_serving(self, **wait_options):
        """Assert that every gateway runs a command."""
        for gateway in self.gateways:
            self.run_probe(gateway=gateway, **wait_options)

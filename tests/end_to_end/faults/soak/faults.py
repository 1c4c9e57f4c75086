"""The faults. Each method of `Faults` causes one, and returns once its cause is gone."""

import asyncio
import http.client
import random
import time
from contextlib import suppress
from pathlib import Path

from tests.end_to_end.faults.soak.deployment import IGNORED_DIRECTORY, PROBE_WORKSPACE
from tests.harness.cluster import list_descendants, suspend_process
from tests.harness.waiting import wait_until
from workbridge import WorkbridgeError
from workbridge.client.control import ControlClient
from workbridge.client.streaming.streams import open_stream
from workbridge.client.transfer.contents import find_content
from workbridge.protocol import control

# Durations fall on both sides of the link's idle timeout (1.2 s) and the replica's (1.5 s).
MAX_FAULT_SECONDS = 2.0
CLOCK_STEP_SECONDS = (-2 * 3600, 25 * 3600)
# The file exceeds a stream's window and the sockets' buffers together.
LARGE_FILE_PATH = f"{IGNORED_DIRECTORY}/large"
LARGE_FILE_BYTES = 12 * 2**20


def check_download(data, expected, is_complete):
    """Assert that `data` is `expected`, or a prefix of it if the download reported a failure."""
    is_correct = data == expected if is_complete else expected.startswith(data)
    assert is_correct, f"a stalled download returned {len(data)} wrong or incomplete bytes"


class Faults:
    def __init__(self, deployment, rng):
        self.killed_sandbox_processes = []
        self._deployment = deployment
        self._rng = rng
        self._large_content = random.Random(0).randbytes(LARGE_FILE_BYTES)
        (deployment.roots[PROBE_WORKSPACE] / LARGE_FILE_PATH).write_bytes(self._large_content)

    def list_database_faults(self):
        if not self._deployment.postgres:
            return [self.fill_gateway_disk]
        return [self.crash_postgres, self.fail_over_postgres, self.make_postgres_read_only]

    def list_non_killing_faults(self):
        """Return the faults that end no gateway or worker process."""
        return [
            *(self.suspend_gateway, self.suspend_worker, self.cut_link, self.stall_link),
            *self.list_database_faults(),
            *(self.fill_worker_disk, self.step_clock, self.change_settings),
            *(self.stall_log_readers, self.stall_response_reader, self.stall_stream_reader),
        ]

    def _choose_gateway(self):
        return self._rng.choice(self._deployment.gateways)

    def _sleep_for_fault_duration(self, scale=1):
        time.sleep(self._rng.uniform(0, MAX_FAULT_SECONDS * scale))

    # Processes and the link

    def kill_gateway(self):
        gateway = self._choose_gateway()
        gateway.kill()
        gateway.start()

    def suspend_gateway(self):
        with suspend_process(self._choose_gateway()):
            self._sleep_for_fault_duration(self._deployment.time_scale)

    def kill_worker(self):
        worker = self._deployment.worker
        self.killed_sandbox_processes += list_descendants(worker)
        worker.kill()
        worker.start()

    def suspend_worker(self):
        with suspend_process(self._deployment.worker):
            self._sleep_for_fault_duration(self._deployment.time_scale)

    def cut_link(self):
        self._deployment.relay.cut()

    def stall_link(self):
        relay = self._deployment.relay
        relay.stall()
        self._sleep_for_fault_duration(self._deployment.time_scale)
        if self._rng.random() < 0.5:
            relay.cut()  # discards the stalled data
        relay.restore()

    # Storage and clocks

    def crash_postgres(self):
        self._deployment.postgres.primary.stop(crash=True)
        self._deployment.postgres.primary.start()

    def fail_over_postgres(self):
        self._deployment.postgres.fail_over()

    def make_postgres_read_only(self):
        with self._deployment.postgres.make_read_only():
            self._sleep_for_fault_duration()

    def fill_gateway_disk(self):
        with self._choose_gateway().disk.fill():
            self._sleep_for_fault_duration()

    def fill_worker_disk(self):
        with self._deployment.worker.disk.fill():
            self._sleep_for_fault_duration()

    def step_clock(self):
        """Set a daemon's wall clock back or forward, and later to the right time."""
        clock = self._rng.choice(list(self._deployment.daemons.values())).clock
        clock.set_offset(self._rng.choice(CLOCK_STEP_SECONDS))
        self._sleep_for_fault_duration()
        self._deployment.check_serving()
        clock.set_offset(0)

    # Stalled readers. Commands must complete while each lasts.

    def stall_log_readers(self):
        deployment = self._deployment
        with self._choose_gateway().log_reader.stall(), deployment.worker.log_reader.stall():
            self._send_control_request(control.Reload())  # This makes the worker log a line.
            deployment.check_serving()

    def _create_download_route(self):
        async def find_large_file():
            async with self._deployment.create_async_client() as client:
                with suppress(WorkbridgeError):
                    sender = client.workspace(PROBE_WORKSPACE)._sender
                    return await find_content(sender, LARGE_FILE_PATH)

        source = wait_until(lambda: asyncio.run(find_large_file()), "read_bytes to succeed")
        return f"transfers/{source.transfer_id}"

    def stall_response_reader(self):
        """Stop reading an HTTP response, and then either read the rest or disconnect."""
        should_resume = self._rng.random() < 0.5
        path = f"/workspace-tools/{self._create_download_route()}"
        connection = self._choose_gateway().api.send("GET", path).connection
        with connection.getresponse() as response:
            self._deployment.check_serving()
            if response.status == 200 and should_resume:
                try:
                    check_download(response.read(), self._large_content, is_complete=True)
                except http.client.IncompleteRead as error:
                    check_download(error.partial, self._large_content, is_complete=False)
                except ConnectionError:
                    pass  # This response fails with the link.
        connection.close()

    def stall_stream_reader(self):
        """Stop reading a stream, and then either read the rest or close it."""
        should_resume = self._rng.random() < 0.5
        route = f"{self._create_download_route()}/stream"
        data, is_complete = bytearray(), False

        async def download():
            nonlocal is_complete
            async with (
                self._deployment.create_async_client() as client,
                open_stream(client._session, route, {"action": "download"}) as stream,
            ):
                stream.write_eof()
                data.extend(await stream.read())
                await asyncio.to_thread(self._deployment.check_serving)
                while should_resume and (chunk := await stream.read()):
                    data.extend(chunk)
                is_complete = should_resume

        with suppress(WorkbridgeError):
            asyncio.run(download())
        check_download(data, self._large_content, is_complete)

    # Live changes

    def _send_control_request(self, request):
        client = ControlClient(self._deployment.worker.disk.path / "workers/local")
        client.send_request(request, control.ChangeReport)

    def change_settings(self):
        """Reload another variable and slot count, and add and remove a workspace."""
        deployment, value = self._deployment, str(self._rng.getrandbits(64))
        path = Path(deployment.worker.env["XDG_CONFIG_HOME"], "workbridge/settings.toml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'[worker]\nslots = {self._rng.randint(3, 6)}\nenv = ["SOAK={value}"]\n')
        self._send_control_request(control.Reload())
        assert deployment.run_probe('printf %s "$SOAK"') == value, "a command has the old settings"
        root = deployment.harness.create_repository("added")
        self._send_control_request(control.AddWorkspace(str(root), should_save=False))
        assert deployment.run_probe("cat README.md", "added") == "# added\n"
        self._send_control_request(control.RemoveWorkspace("added", should_save=False))

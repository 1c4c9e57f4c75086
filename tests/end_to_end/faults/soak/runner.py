"""Makes calls under random faults in rounds, and audits each round once its calls have ended.

The seed determines the calls and the order of the faults. Their timing is not deterministic.
"""

import asyncio
import random
import signal
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count, cycle

import psutil

from tests.end_to_end.faults.callers import (
    BACKGROUND_PROCESS_NAME,
    CALL_TIMEOUT_SECONDS,
    Call,
    Caller,
)
from tests.end_to_end.faults.soak.command_audit import CommandAudit, list_operations
from tests.end_to_end.faults.soak.deployment import (
    COMMAND_WORKSPACES,
    RESEND_TIMEOUT_SECONDS,
    RETENTION_SECONDS,
    STREAM_WORKSPACE,
    UNDO_WORKSPACE,
    WORKSPACES,
)
from tests.end_to_end.faults.soak.faults import Faults
from tests.end_to_end.faults.soak.resources import MIN_SAMPLE_COUNT, ResourceLevels
from tests.end_to_end.faults.soak.streams import STREAM_SCENARIOS
from tests.end_to_end.faults.soak.undo import undo_command
from tests.harness.cluster import list_descendants, wait_until_exited
from tests.harness.waiting import wait_until
from workbridge import WorkbridgeError

CALLER_COUNT = 8
# A round must end, and be audited, within the retention.
MAX_ROUND_SECONDS = RETENTION_SECONDS / 5
SCENARIO_TIMEOUT_SECONDS = 180
SCENARIO_INTERVAL_SECONDS = 0.2


def check_no_background_process(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            is_leaked = process.cmdline()[:1] == [BACKGROUND_PROCESS_NAME]
            assert not is_leaked, "a command leaked a background process"


class SoakRunner:
    """`counts` holds statistics, and `levels` the resource samples of the second half."""

    def __init__(self, deployment, seed):
        self.counts = Counter()
        self.levels = ResourceLevels()
        self._deployment = deployment
        self._rng = random.Random(seed)
        self.faults = Faults(deployment, random.Random(self._rng.random()))
        self._command_audit = CommandAudit([deployment.roots[name] for name in COMMAND_WORKSPACES])
        self._tags = count()
        self._first_audit_times = {}
        self._overdue_count = 0
        undo_scenario = partial(undo_command, disk=deployment.worker.disk)
        self._scenarios = {
            STREAM_WORKSPACE: {scenario.__name__: scenario for scenario in STREAM_SCENARIOS},
            UNDO_WORKSPACE: {undo_command.__name__: undo_scenario},
        }
        self._scenario_names = {key: cycle(value) for key, value in self._scenarios.items()}

    def run_all_phases(self, operation_count, fault_count):
        """Kill the gateways in the first half, and the worker too in its second quarter.

        The processes then last for the whole second half, so that a leak accumulates.
        """
        faults, others = self.faults, self.faults.list_non_killing_faults()
        quarter = operation_count // 4, fault_count // 4
        self.run_phase([*others, *[faults.kill_gateway] * 4], *quarter)
        self.run_phase([*others, *[faults.kill_gateway, faults.kill_worker] * 6], *quarter)
        faults.change_settings()  # Its workspace's sandbox then exists at every sample.
        remainder = operation_count - 2 * quarter[0], fault_count - 2 * quarter[1]
        self.run_phase(others, *remainder, should_sample=True)
        self.check_final_state()

    def run_phase(self, fault_types, operation_count, fault_count, should_sample=False):
        """Run at least `operation_count` commands, with `fault_count` faults evenly among them."""
        shuffles = (self._rng.sample(fault_types, len(fault_types)) for _ in range(fault_count))
        faults = [fault for shuffled in shuffles for fault in shuffled][:fault_count]
        schedule = deque(
            (self.counts["commands"] + operation_count * number // fault_count, fault)
            for number, fault in enumerate(faults, 1)
        )
        max_round_faults = max(1, fault_count // MIN_SAMPLE_COUNT) if should_sample else fault_count
        while schedule:
            calls, injected_faults = self._run_round(schedule, max_round_faults)
            self._audit_round(calls, is_unknown_allowed=self.faults.kill_worker in injected_faults)
            if should_sample:
                self._sample_resources()

    def _run_round(self, schedule, max_fault_count):
        """Take faults from `schedule`, each once its number of commands has been accepted."""
        calls, injected_faults, stop_event = [], [], threading.Event()
        deadline = time.monotonic() + MAX_ROUND_SECONDS

        def call_until_stopped(rng):
            apis = [gateway.api for gateway in self._deployment.gateways]
            caller = Caller(apis, rng)
            while not stop_event.is_set():
                tag = f"call-{next(self._tags)}"
                call = Call.create_random(tag, COMMAND_WORKSPACES, rng, RESEND_TIMEOUT_SECONDS)
                caller.perform_call(call)
                calls.append(call)

        def run_scenarios_until_stopped(workspace_id, rng):
            while not stop_event.wait(SCENARIO_INTERVAL_SECONDS):
                self._run_scenario(workspace_id, next(self._scenario_names[workspace_id]), rng)

        def is_fault_due():
            self._deployment.check_running()
            for future in futures:
                assert not future.done(), future.result()
            return self.counts["commands"] + sum(bool(call.id) for call in calls) >= schedule[0][0]

        jobs = [call_until_stopped] * CALLER_COUNT
        jobs += [partial(run_scenarios_until_stopped, name) for name in self._scenarios]
        with ThreadPoolExecutor(len(jobs)) as pool:
            futures = [pool.submit(job, random.Random(self._rng.random())) for job in jobs]
            try:
                while schedule and len(injected_faults) < max_fault_count:
                    wait_until(lambda: time.monotonic() > deadline or is_fault_due())
                    if time.monotonic() > deadline:
                        break
                    time.sleep(self._rng.uniform(0, 0.1))
                    injected_faults.append(fault := schedule.popleft()[1])
                    fault()
                    self.counts[f"fault: {fault.__name__.replace('_', ' ')}"] += 1
            finally:
                stop_event.set()
        for future in futures:
            future.result()
        return calls, injected_faults

    def _run_scenario(self, workspace_id, name, rng):
        """Return whether the scenario succeeded, rather than reported a failure."""

        async def run_with_client():
            async with (
                asyncio.timeout(SCENARIO_TIMEOUT_SECONDS),
                self._deployment.create_async_client() as client,
            ):
                workspace, root = (
                    client.workspace(workspace_id),
                    self._deployment.roots[workspace_id],
                )
                try:
                    await self._scenarios[workspace_id][name](workspace, root, rng)
                except WorkbridgeError as error:
                    await cancel_operations(client, workspace_id)
                    return f"reported {error.code or type(error).__name__}"
            return "exact"

        outcome = asyncio.run(run_with_client())
        self.counts[f"{name.replace('_', ' ')}: {outcome}"] += 1
        return outcome == "exact"

    def _audit_round(self, calls, is_unknown_allowed):
        api = self._deployment.gateway.api
        self._deployment.check_serving()
        wait_until(
            lambda: not api.list_operations(state="queued,running"),
            "every operation to end",
            CALL_TIMEOUT_SECONDS,
        )
        now, operations = time.monotonic(), list_operations(api)
        audit_times = [
            self._first_audit_times.setdefault(operation["operationId"], now)
            for operation in operations
        ]
        self._overdue_count = sum(now - start > 2 * RETENTION_SECONDS for start in audit_times)
        self.counts["operations"] = len(self._first_audit_times)
        for outcome in self._command_audit.check_calls(calls, api, operations, is_unknown_allowed):
            self.counts[f"command: {outcome}"] += 1
        self.counts["commands"] += sum(bool(call.id) for call in calls)
        self.counts["responses lost"] += sum(call.reported_outcome == "lost" for call in calls)

    def _sample_resources(self):
        for workspace_id in WORKSPACES:  # Each then has a sandbox, even after a reload.
            self._deployment.run_probe(workspace_id=workspace_id)
        for daemon in self._deployment.daemons.values():
            daemon.signal(signal.SIGUSR2)
        self._deployment.check_serving()  # Each has then handled the signal.
        for name, daemon in self._deployment.daemons.items():
            self.levels.sample_daemon(name, daemon)
        self.levels.add_sample("store", {"overdue operations": self._overdue_count})

    def check_final_state(self):
        """Assert that every scenario works, and that the worker stops and leaves no process."""
        for workspace_id, scenarios in self._scenarios.items():
            for name in scenarios:
                run_scenario = partial(self._run_scenario, workspace_id, name, self._rng)
                wait_until(run_scenario, f"{name} to succeed")
        self._command_audit.check_effects([])
        worker = self._deployment.worker
        processes = self.faults.killed_sandbox_processes + list_descendants(worker)
        check_no_background_process(processes)
        assert worker.stop() == 0
        wait_until_exited(processes)


async def cancel_operations(client, workspace_id):
    """End what a failed scenario left in `workspace_id`."""
    while True:
        try:
            active = client.operations(state=["queued", "running"], workspace_id=workspace_id)
            async for document in active:
                await (operation := client.operation(document.operation_id)).cancel()
                await operation.join()
            return
        except WorkbridgeError:
            await asyncio.sleep(0.1)

"""Commands, reads and edits beside SWE-ReX, sandbox-agent, nono and sandbox-runtime."""

from contextlib import AsyncExitStack
from functools import partial

from bench.clients import wait_for_steady_state, wrap_with_check
from bench.options import is_selected, scale
from bench.peers.libraries import SandboxLibrary, run_nono, run_sandbox_runtime
from bench.peers.servers import WorkbridgeContender, run_sandbox_agent, run_swe_rex
from bench.report import collect_table, record_rate_ratio, record_speedup
from bench.sample_data import VersionedFile, generate_source_text, get_shared_tree
from bench.timing import measure_interleaved, measure_throughput

CLIENT_COUNT = 8
FILE, TEXT = "source.py", generate_source_text(4096)
UP, SEPARATE = "`up`", "`serve` + `run`"
SWE_REX, SANDBOX_AGENT, NONO, SANDBOX_RUNTIME = (
    "SWE-ReX",
    "sandbox-agent",
    "nono",
    "sandbox-runtime",
)
NAMES = [UP, SEPARATE, SWE_REX, SANDBOX_AGENT, NONO, SANDBOX_RUNTIME]
TRUE, GIT_STATUS, READ, EDIT = "`true`", "`git status`", "Read 4 KB", "Edit 4 KB"
SPACED, BACK_TO_BACK, CONCURRENT = "20 ms apart", "back to back", f"{CLIENT_COUNT} clients"
# The least speed of `up` over the peer's: for one client, and for concurrent clients.
TARGETS = {
    TRUE: {SWE_REX: (2, 2), NONO: (3, 2), SANDBOX_AGENT: (2, 1), SANDBOX_RUNTIME: (15, 10)},
    GIT_STATUS: {SWE_REX: (1, None), SANDBOX_AGENT: (1, 1)},
    READ: {SWE_REX: (3, 5), SANDBOX_AGENT: (0.6, 0.5)},
    EDIT: {SANDBOX_AGENT: (0.4, 0.3)},
}
TURN_COUNTS = {TRUE: 100, GIT_STATUS: 40, READ: 100, EDIT: 60}


async def run_section(harness):
    with (
        collect_table(["Calls a second", *NAMES]) as rate_rows,
        collect_table(["p50 / p99, ms", *NAMES]) as latency_rows,
    ):
        await measure_in_small_trees(harness, latency_rows, rate_rows)
        file_count = scale(100_000)
        if is_selected(label := f"{TRUE} in {file_count:,} files"):
            latency_rows.append(build_row(label, await measure_in_large_tree(harness, file_count)))


async def measure_in_small_trees(harness, latency_rows, rate_rows):
    async with AsyncExitStack() as stack:
        roots = {
            name: create_repositories(harness, f"contender{index}-")
            for index, name in enumerate(NAMES)
        }
        clients = await start_contenders(harness, stack, roots)
        for work in TARGETS:
            calls = build_calls(stack, work, clients, roots)
            for mode in SPACED, BACK_TO_BACK, CONCURRENT:
                if not is_selected(label := f"{work}, {mode}"):
                    continue
                if mode == CONCURRENT:
                    rate_rows.append(build_row(label, await compare_rates(label, work, calls)))
                else:
                    latencies = await compare_latencies(label, work, mode, calls)
                    latency_rows.append(build_row(label, latencies))


def build_row(label, values_by_name):
    return [label, *(values_by_name.get(name, "") for name in NAMES)]


def create_repositories(harness, prefix):
    roots = [harness.create_repository(f"{prefix}{index}") for index in range(CLIENT_COUNT)]
    for root in roots:
        (root / FILE).write_text(TEXT)
    return roots


async def start_contenders(harness, stack, roots):
    """Return a client for each name in `roots`, which holds each contender's workspaces."""
    enter = stack.enter_async_context
    clients = {
        NONO: await enter(run_nono(roots[NONO])),
        SANDBOX_RUNTIME: await enter(run_sandbox_runtime(harness, roots[SANDBOX_RUNTIME])),
        SANDBOX_AGENT: await enter(run_sandbox_agent(harness)),
        SWE_REX: await enter(run_swe_rex(harness)),
    }

    async def connect(name, gateway, worker):
        stack.callback(worker.stop)
        clients[name] = await enter(WorkbridgeContender(gateway))
        await wait_for_steady_state(clients[name], worker, roots[name])

    up = harness.start_up(roots=roots[UP])
    await connect(UP, up, up)
    if SEPARATE in roots:
        gateway = harness.start_gateway()
        worker = harness.start_worker(harness.pair(gateway), roots=roots[SEPARATE])
        await connect(SEPARATE, gateway, worker)
    return clients


def build_command_call(client, root, command="true", expected_stdout=""):
    if isinstance(client, SandboxLibrary):
        return partial(client.time_command, root, command, expected_stdout)
    return wrap_with_check(partial(client.run_command, root, command), expected_stdout)


def build_calls(stack, work, clients, roots):
    """Return one checked call per workspace, for each contender that offers `work`."""

    def build_call(client, root):
        if work == TRUE:
            return build_command_call(client, root)
        if work == GIT_STATUS:
            return build_command_call(client, root, f"git status --short {FILE}", f"?? {FILE}\n")
        if work == READ:
            return wrap_with_check(partial(client.read_text, root, FILE), TEXT)
        file = VersionedFile(root / "edited.py", 4096)
        stack.callback(file.verify)
        return lambda: client.edit_text(root, file.path.name, *file.generate_edit())

    return {
        name: [build_call(client, root) for root in roots[name]]
        for name, client in clients.items()
        if work in (TRUE, GIT_STATUS) or not isinstance(client, SandboxLibrary)
    }


async def compare_latencies(label, work, mode, calls):
    first_calls = {name: calls[0] for name, calls in calls.items()}
    if mode == SPACED:
        latencies = await measure_interleaved(first_calls, count=TURN_COUNTS[work])
    else:
        first_calls.pop(SANDBOX_RUNTIME, None)  # It would take longer than all other rows.
        burst_size = 50 if work == READ else 10
        latencies = await measure_interleaved(
            first_calls, count=15, warm_up_count=1, burst_size=burst_size
        )
    for peer, (minimum, _) in TARGETS[work].items():
        if peer in latencies:
            ours, theirs = latencies[UP].p50, latencies[peer].p50
            record_speedup(f"{label}, against {peer}", ours, theirs, minimum)
    return latencies


async def compare_rates(label, work, calls):
    rates = await measure_throughput(calls)
    for peer, (_, minimum) in TARGETS[work].items():
        if minimum:
            record_rate_ratio(f"{label}, against {peer}", rates[UP], rates[peer], minimum)
    return rates


async def measure_in_large_tree(harness, file_count):
    root = get_shared_tree(file_count)
    roots = {name: [root] for name in NAMES if name != SEPARATE}
    async with AsyncExitStack() as stack:
        clients = await start_contenders(harness, stack, roots)
        calls = {name: build_command_call(client, root) for name, client in clients.items()}
        return await measure_interleaved(calls, count=20, warm_up_count=2)

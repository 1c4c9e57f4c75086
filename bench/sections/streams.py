"""stdin, cp, forwarded ports and terminals, compared with OpenSSH on loopback."""

import asyncio
import os
import random
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psutil

from bench.clients import WorkbridgeClient, build_client_environment
from bench.options import is_selected, scale
from bench.peers.openssh import run_sshd
from bench.report import (
    print_table,
    record_maximum,
    record_rate_ratio,
    record_speedup,
    record_time_ratio,
)
from bench.timing import measure_interleaved, measure_latency
from tests.harness.daemons import BIN, reserve_port
from tests.harness.waiting import wait_until

MB = 10**6
BLOCK_SIZE = 100 * MB
READ_LABEL = "Read p99 beside a saturated stream"
# It responds to `1` with one byte, and to `G` with BLOCK_SIZE bytes.
SERVER = f"""
import os, socketserver, sys
class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        while request := self.request.recv(1):
            for block in [os.urandom({MB})] * {BLOCK_SIZE // MB} if request == b"G" else [request]:
                self.request.sendall(block)
socketserver.ThreadingTCPServer.allow_reuse_address = True
socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
DOWNLOADER = f"""
import socket, sys
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
buffer, byte_count = bytearray({MB}), 0
connection.sendall(b"G" * int(sys.argv[2]))
while byte_count < {BLOCK_SIZE} * int(sys.argv[2]) and (size := connection.recv_into(buffer)):
    byte_count += size
    if byte_count == size:
        print("started", flush=True)
print(byte_count)
"""


async def run_section(harness):
    up = harness.start_up()
    env = build_client_environment(harness, up)
    server_port, our_port, ssh_port = (reserve_port() for _ in range(3))
    (up.root / "server.py").write_text(SERVER)
    with ExitStack() as stack:
        options = stack.enter_context(run_sshd(harness.directory / "sshd"))
        ssh, workbridge = ["ssh", *options], [BIN / "workbridge"]

        def start(*argv, **popen_options):
            return stack.enter_context(run_process(argv, env, **popen_options))

        up.api.start(f"python3 -S server.py {server_port}", detached=True, timeoutMs=600_000)
        start(sys.executable, up.root / "server.py", str(server_port))
        forwarder = start(*workbridge, "forward", f"{server_port}:{our_port}")
        start(*ssh, "-N", "-L", f"127.0.0.1:{ssh_port}:127.0.0.1:{server_port}", "bench")
        wait_until(lambda: up.api.list_workspaces()[0].get("ports"), "the server to listen")
        ports = {"Workbridge": our_port, "OpenSSH": ssh_port}
        for port in ports.values():
            wait_until(partial(is_responding, port), "the forward to start")
        measure_transfers(harness.directory, up, env, options, ports, forwarder)
        terminals = {
            "Workbridge": open_terminal(stack, start, [*workbridge, "exec", "-t", "--"]),
            "OpenSSH": open_terminal(stack, start, [*ssh, "-t", "bench"]),
        }
        connections = {name: stack.enter_context(connect(port)) for name, port in ports.items()}
        descriptors = {name: connection.fileno() for name, connection in connections.items()}
        rows = [
            await compare_latency(label, function, arguments)
            for label, function, arguments in [
                ("A keystroke's echo", echo_byte, terminals),
                ("A request on an open connection", echo_byte, descriptors),
                ("A request on a new connection", echo_on_new_connection, ports),
            ]
            if is_selected(label)
        ]
        print_table(["p50 / p99, ms", "Workbridge", "OpenSSH"], rows)
        if is_selected(READ_LABEL):
            await measure_reads_beside_stream(up, our_port, env)


@contextmanager
def run_process(argv, env, **options):
    with subprocess.Popen(argv, env=env, **{"stdout": subprocess.PIPE} | options) as process:
        try:
            yield process
        finally:
            process.kill()


def connect(port):
    return socket.create_connection(("127.0.0.1", port))


def echo_byte(descriptor):
    os.write(descriptor, b"1")
    assert os.read(descriptor, 1) == b"1"


def echo_on_new_connection(port):
    with connect(port) as connection:
        echo_byte(connection.fileno())


def is_responding(port):
    with suppress(OSError, AssertionError):
        echo_on_new_connection(port)
        return True
    return False


def open_terminal(stack, start, argv):
    """Return the master of a terminal on which `argv` runs `cat`, so that the far side echoes."""
    master, slave = os.openpty()
    stack.callback(os.close, master)
    start(*argv, "printf ready; cat", stdin=slave, stdout=slave, stderr=slave)
    os.close(slave)
    output = b""
    while not output.endswith(b"ready"):
        output += os.read(master, 4096)
    return master


async def compare_latency(name, function, arguments):
    async def call(argument):
        function(argument)

    calls = {label: partial(call, argument) for label, argument in arguments.items()}
    ours, theirs = (await measure_interleaved(calls, pause_seconds=0.005)).values()
    record_speedup(f"{name}, against OpenSSH", ours.p50, theirs.p50, 1)
    return [name, ours, theirs]


def time_process(argv, env, stdin_path, watched_pids=()):
    """Return the seconds, the stdout, and the largest growth of RSS among the processes involved.

    The growth of `argv` is counted from the RSS of the idle forwarder, the last `watched_pids`.
    """
    baselines = {pid: psutil.Process(pid).memory_info().rss for pid in watched_pids}
    growth, start_time = 0, time.perf_counter()
    with open(stdin_path, "rb") as stdin, run_process(argv, env, stdin=stdin) as process:
        if watched_pids:
            baselines[process.pid] = baselines[watched_pids[-1]]
        while process.poll() is None:
            for pid, baseline in baselines.items():
                with suppress(psutil.Error):
                    growth = max(growth, psutil.Process(pid).memory_info().rss - baseline)
            time.sleep(0.02)
        assert process.returncode == 0, argv
        return time.perf_counter() - start_time, process.stdout.read(), growth


def measure_transfers(directory, up, env, ssh_options, ports, forwarder):
    source, copy, block = directory / "source", directory / "copy", random.randbytes(MB)
    size = scale(10) * BLOCK_SIZE
    with source.open("wb") as file:
        file.writelines([block] * (size // MB))
    os.sync()
    workbridge, scp = BIN / "workbridge", ["scp", *ssh_options]
    commands = {
        "stdin": ([workbridge, "exec", "--", "wc -c"], ["ssh", *ssh_options, "bench", "wc -c"]),
        "cp to the workspace": (
            [workbridge, "cp", source, ":large"],
            [*scp, source, f"bench:{copy}"],
        ),
        "cp from the workspace": (
            [workbridge, "cp", ":download", copy],
            [*scp, f"bench:{source}", copy],
        ),
        "A forwarded port": [
            [sys.executable, "-c", DOWNLOADER, str(port), str(size // BLOCK_SIZE)]
            for port in ports.values()
        ],
    }
    os.link(source, up.root / "download")
    for name, (our_argv, ssh_argv) in commands.items():
        if not is_selected(label := f"{name}, {size // MB:,} MB"):
            continue
        rates, growths = [], []
        for argv, watched_pids in (our_argv, (up.pid, forwarder.pid)), (ssh_argv, ()):
            seconds, stdout, growth = time_process(argv, env, source, watched_pids)
            if name.startswith("cp"):
                assert (up.root / "large" if argv[-1] == ":large" else copy).stat().st_size == size
                copy.unlink(missing_ok=True)
            else:
                assert int(stdout.split()[-1]) == size
            rates.append(size / MB / seconds)
            growths.append(growth / MB)
        record_rate_ratio(f"{label}, against OpenSSH", *rates, 2, "MB/s")
        record_maximum(f"{label}: RSS added to a process", growths[0], 50, " MB")


async def measure_reads_beside_stream(up, port, env):
    (up.root / "small").write_text("x" * 4095 + "\n")
    async with WorkbridgeClient(up) as client:

        async def read_file():
            assert len(await client.read_file("small")) == 4096

        idle = await measure_latency(read_file, count=300, pause_seconds=0.005)
        with run_process([sys.executable, "-c", DOWNLOADER, str(port), "10000"], env) as downloader:
            await asyncio.to_thread(downloader.stdout.readline)
            saturated = await measure_latency(read_file, count=300, pause_seconds=0.005)
            assert downloader.poll() is None
    record_time_ratio(f"{READ_LABEL}, against idle", saturated.p99, idle.p99, 5)

"""`client.bash` against a channel server in the test's own process, without a sandbox."""

import asyncio
import math
import os
import socket
from contextlib import asynccontextmanager
from subprocess import PIPE

import msgspec
import pytest

from tests.harness.waiting import WAIT_TIMEOUT
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.link.rpc import CallTools, ToolCallResult
from workbridge.worker.channel import tool_calls
from workbridge.worker.channel.rpc_client import RpcClient
from workbridge.worker.channel.server import ChannelServer
from workbridge.worker.channel.shell_peer import build_client_script
from workbridge.worker.execution.timeout import CommandTimeout
from workbridge.worker.sandbox.sockets import listeners
from workbridge.worker.workdir import Workdir


@asynccontextmanager
async def serve_workdir(server, directory):
    """Serve the channel as a sandbox on the host network does. Yield its workdir and address."""
    workdir = Workdir(IsolationKey(directory.name), directory, directory.name)
    config = server.configure_sandbox(workdir, directory)
    (directory / "bin").mkdir(parents=True)
    for name, content in config.files.items():
        (directory / name).write_bytes(content)
    (listener,) = (key for key in config.listeners if isinstance(key, socket.socket))
    sandbox_listeners = listeners.SandboxListeners()
    sandbox_listeners.serve_socket(listener, config.listeners[listener])
    try:
        yield workdir, listener.getsockname()
    finally:
        await sandbox_listeners.close()


async def start_bash(*arguments, variables=frozendict()):
    environment = {"PATH": os.defpath, **variables}
    return await asyncio.create_subprocess_exec(
        "bash", *arguments, env=environment, stdout=PIPE, stderr=PIPE
    )


async def wait_for_result(process):
    stdout, stderr = await asyncio.wait_for(process.communicate(), WAIT_TIMEOUT)
    return process.returncode, stdout.decode(), stderr.decode()


async def echo_arguments(peer):
    await peer.print_stdout(b" ".join(await peer.receive_arguments()).decode())
    await peer.send_exit(0)


async def test_concurrent_calls_are_one_round_once_the_program_is_idle(tmp_path, monkeypatch):
    monkeypatch.setattr(tool_calls, "_BATCH_TIMEOUT_S", math.inf)
    round_sizes = []

    async def call_gateway(payload):
        calls = msgspec.msgpack.decode(payload, type=CallTools).calls
        round_sizes.append(len(calls))
        return msgspec.msgpack.encode([ToolCallResult(result=call.input) for call in calls])

    timeout = CommandTimeout(WAIT_TIMEOUT * 1000, lambda: None)
    batcher = tool_calls.ToolCallBatcher({"ask": "ask"}, RpcClient(call_gateway), timeout)
    server = ChannelServer(has_private_network=False)
    async with serve_workdir(server, tmp_path) as (workdir, _):
        program = server.build_tool_function(workdir, "ask")
        program += (
            """for n in {1..20}; do x=$(ask "$(env printf '{"n":%d}' $n)") & done; wait; ask"""
        )
        with server.register_handlers(workdir, {b"tool": batcher.serve_call}, {}) as variables:
            supervisor = await start_bash("-c", 'bash -c "$0"; exit', program, variables=variables)
            batcher.supervisor_pid = supervisor.pid
            rounds_task = asyncio.create_task(batcher.run_rounds())
            assert await wait_for_result(supervisor) == (0, "{}", "")
            rounds_task.cancel()
    timeout.stop()
    assert round_sizes == [20, 1]


async def test_a_sandbox_at_its_connection_limit_does_not_block_another(tmp_path, monkeypatch):
    monkeypatch.setattr(listeners, "_MAX_CONNECTIONS", 4)
    server = ChannelServer(has_private_network=False)
    blocked_calls = asyncio.Queue()

    async def block_call(peer):
        blocked_calls.put_nowait(peer)
        await asyncio.Event().wait()

    async with (
        serve_workdir(server, tmp_path / "busy") as (busy_workdir, _),
        serve_workdir(server, tmp_path / "other") as (other_workdir, _),
    ):
        with (
            server.register_handlers(busy_workdir, {b"job": block_call}, {}) as busy_variables,
            server.register_handlers(other_workdir, {b"job": echo_arguments}, {}) as variables,
        ):
            clients = [
                await start_bash(tmp_path / "busy/bin/job", variables=busy_variables)
                for _ in range(4)
            ]
            for _ in clients:
                await asyncio.wait_for(blocked_calls.get(), WAIT_TIMEOUT)
            client = await start_bash(tmp_path / "other/bin/job", "list", variables=variables)
            assert await wait_for_result(client) == (0, "list\n", "")
            client = await start_bash(tmp_path / "other/bin/job", variables=busy_variables)
            assert "is not that of a running command" in (await wait_for_result(client))[2]
        for client in clients:
            assert (await wait_for_result(client))[0] == 125


async def test_connections_without_a_secret_yield_to_a_command(tmp_path, monkeypatch):
    monkeypatch.setattr(listeners, "_MAX_CONNECTIONS", 4)
    monkeypatch.setattr(listeners, "_RECLAIM_AFTER_SECONDS", 0.05)
    monkeypatch.setattr("workbridge.worker.channel.server._REQUEST_TIMEOUT_SECONDS", None)
    server = ChannelServer(has_private_network=False)
    async with serve_workdir(server, tmp_path) as (workdir, address):
        idle_connections = [await asyncio.open_connection(*address) for _ in range(8)]
        with server.register_handlers(workdir, {b"job": echo_arguments}, {}) as variables:
            client = await start_bash(tmp_path / "bin/job", "list", variables=variables)
            assert await wait_for_result(client) == (0, "list\n", "")
        for _, writer in idle_connections:
            writer.close()


@pytest.mark.parametrize("options", ["+e", "-eu"])
async def test_a_bash_without_dev_tcp_reports_the_cause(tmp_path, options):
    # Such a bash opens the address as a path, which does not exist.
    script = build_client_script(1).replace(b"9<>/dev/tcp/", b"9<>%b/tcp/" % bytes(tmp_path))
    (tmp_path / "client.bash").write_bytes(script)
    client = await start_bash(options, tmp_path / "client.bash", "job", "list")
    status, stdout, stderr = await wait_for_result(client)
    assert (status, stdout) == (125, "")
    assert "needs a bash that was built with /dev/tcp" in stderr

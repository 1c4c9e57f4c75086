"""A minimal worker: a `SandboxPool` driven by JSON lines on stdin, with responses on stdout.

It is a separate program so that tests can run it as different users, with different limits.
"""

import asyncio
import json
import os
import sys
from contextlib import closing, suppress
from pathlib import Path

from workbridge.protocol.claims import IsolationKey
from workbridge.threads import ReservedThread
from workbridge.worker.sandbox.interface import ProcessSpec, SandboxExtensionConfig
from workbridge.worker.sandbox.pool import SandboxPool
from workbridge.worker.sandbox.settings import SandboxSettings
from workbridge.worker.workdir import Workdir

executors_by_request_id = {}


async def send_hello(connection):
    await asyncio.get_running_loop().sock_sendall(connection, b"hello\n")


def configure_extension(workdir, run_directory):
    return SandboxExtensionConfig(
        listeners={80: send_hello, "hello.sock": send_hello},
        files={"bin/extension": b"#!/bin/sh\necho extension\n"},
        environment={"HELLO_SOCKET": str(run_directory / "hello.sock")},
        git_config=[('url.a "b".insteadOf', "one"), ('url.a "b".insteadOf', "two\\")],
    )


def read_available_text(descriptor):
    data = b""
    with suppress(BlockingIOError):
        while chunk := os.read(descriptor, 65536):
            data += chunk
    return data.decode(errors="replace")


async def run_command(pool, request_id, workdir, command, cwd="", variables=None):
    spec = ProcessSpec(command, variables or {}, cwd)
    with closing(await pool.acquire(workdir, lambda: spec)) as executor:
        executors_by_request_id[request_id] = executor
        executor.start()
        exit_status = await executor.wait()
        return vars(exit_status) | {
            "stdout": read_available_text(executor.stdout),
            "stderr": read_available_text(executor.stderr),
            "supervisor_pid": executor.supervisor_pid,
        }


async def handle_request(
    pool, request_id, action, root, parent_checkout, hidden, read_only, **arguments
):
    workdir = Workdir(
        IsolationKey(root),
        Path(root),
        home=parent_checkout or root,
        parent_checkout=parent_checkout and Path(parent_checkout),
        hidden=tuple(map(Path, hidden)),
        read_only=tuple(map(Path, read_only)),
    )
    response = {}
    try:
        match action:
            case "run":
                response = await run_command(pool, request_id, workdir, **arguments)
            case "discard":
                await pool.discard(workdir)
            case "recover":
                await pool.guards.recover()
            case "probe":
                await pool.probe()
            case "close":
                await pool.close()
    except Exception as error:
        response = {"error": type(error).__name__, "text": str(error)}
    print(json.dumps([request_id, response]), flush=True)


async def main(directory, idle_timeout, settings):
    extensions = [configure_extension]
    pool = SandboxPool(SandboxSettings(**settings), Path(directory), extensions, idle_timeout)
    with ReservedThread() as stdin_thread:
        async with asyncio.TaskGroup() as tasks:
            while line := await stdin_thread.run(sys.stdin.readline):
                request = json.loads(line)
                if "signal" in request:
                    getattr(executors_by_request_id[request["request_id"]], request["signal"])()
                else:
                    tasks.create_task(handle_request(pool, **request))
            await pool.close()


if __name__ == "__main__":
    asyncio.run(main(*json.loads(sys.argv[1])))

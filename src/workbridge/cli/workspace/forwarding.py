"""`workbridge forward`."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import click

from workbridge import AsyncWorkspace, NotStarted, WorkbridgeError
from workbridge.cli.client_options import create_async_client, find_default_workdir, url_option
from workbridge.cli.messages import print_notice
from workbridge.cli.workspace.options import (
    conversation_option,
    workspace_option,
    worktree_option,
)
lazy from workbridge.event_loop import run_event_loop

PORT_POLL_SECONDS = 0.5
FIRST_UNPRIVILEGED_PORT = 1024
# Beyond this many, the oldest forward of a port that has closed is stopped.
MAX_FORWARDS = 128


class PortPairType(click.ParamType[tuple[int, int]]):
    name = "PORT[:LOCAL]"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, int]:
        match = re.fullmatch(r"([1-9][0-9]{0,4})(?::([0-9]{1,5}))?", value)
        if not match or any(int(number) > 65535 for number in match.groups("0")):
            self.fail(f"{value!r} is not PORT or PORT:LOCAL, with ports up to 65535", param, ctx)
        return int(match[1]), int(match[2] or match[1])


@click.command(
    epilog="""\b
Examples:
  workbridge forward 5173            http://127.0.0.1:5173 reaches port 5173 of the sandbox
  workbridge forward -w api 80:8080
  workbridge forward                 every port, as it opens"""
)
@workspace_option
@worktree_option
@conversation_option
@url_option
@click.argument("ports", nargs=-1, type=PortPairType(), metavar="[PORT[:LOCAL]]...")
def forward(
    workspace: str | None,
    worktree: str | None,
    conversation: str | None,
    url: str | None,
    ports: Sequence[tuple[int, int]],
) -> None:
    """Forward ports of this machine's loopback to a workspace's sandbox, until Ctrl-C.

    LOCAL defaults to PORT, and 0 selects a free port.
    """

    async def run_forwards() -> None:
        async with create_async_client(url) as client:
            target = client.workspace(
                find_default_workdir(client, workspace)[0],
                worktree=worktree,
                conversation=conversation,
            )
            await (_forward_given_ports(target, ports) if ports else _forward_open_ports(target))

    run_event_loop(run_forwards())


async def _forward_given_ports(workspace: AsyncWorkspace, ports: Sequence[tuple[int, int]]) -> None:
    async with AsyncExitStack() as forwards:
        for port, local_port in ports:
            await _start_forward(forwards, workspace, port, local_port)
        await asyncio.Event().wait()


async def _forward_open_ports(workspace: AsyncWorkspace) -> None:
    """A forward outlives its server, so that a restarted server keeps its local port."""
    forwards: dict[int, AsyncExitStack] = {}
    if not (open_ports := await workspace.list_ports()):
        print_notice("waiting for a command to listen on a port")
    try:
        while True:
            for port in open_ports:
                if port not in forwards:
                    forwards[port] = AsyncExitStack()
                    await _start_forward_on_any_port(forwards[port], workspace, port)
            while len(forwards) > MAX_FORWARDS:
                await forwards.pop(next(p for p in forwards if p not in open_ports)).aclose()
            await asyncio.sleep(PORT_POLL_SECONDS)
            try:
                open_ports = await workspace.list_ports()
            except NotStarted as error:
                if not error.retryable and error.code != "OUTCOME_UNKNOWN":
                    raise
    finally:
        for stack in forwards.values():
            await stack.aclose()


async def _start_forward_on_any_port(
    forwards: AsyncExitStack, workspace: AsyncWorkspace, port: int
) -> None:
    if port >= FIRST_UNPRIVILEGED_PORT:
        with suppress(OSError, NotStarted):  # That local port is in use.
            await _start_forward(forwards, workspace, port, port)
            return
    await _start_forward(forwards, workspace, port, 0)


async def _start_forward(
    forwards: AsyncExitStack, workspace: AsyncWorkspace, port: int, local_port: int
) -> None:
    def report_error(error: WorkbridgeError) -> None:
        print_notice(f"port {port}: {error}")

    started = await forwards.enter_async_context(
        workspace.forward(port, local_port, on_error=report_error)
    )
    click.echo(f"{started.url} -> {workspace.id}:{port}")

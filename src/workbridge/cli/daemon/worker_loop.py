"""Runs a worker from its first connection to its drain, with its control socket."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from workbridge.cli.daemon.process import Signals
from workbridge.cli.messages import describe_running_operations, escape_control_characters
from workbridge.protocol import control
from workbridge.protocol.errors import Failure
from workbridge.state import SetupError
from workbridge.tasks import wait_for_first
from workbridge.worker.approvals import REQUEST_ID, PendingRequest
from workbridge.worker.control.controller import Controller, escape_surrogates
from workbridge.worker.control.server import ControlServer


class DashboardApprovals:
    """Implements the gateway's `LocalApprovals`, for the worker in the same process."""

    def __init__(self, controller: Controller, secret: str) -> None:
        self.secret = secret
        self._controller = controller

    def list_requests(self) -> control.ApprovalRequestList:
        return self._controller.list_requests(control.ListRequests(is_watching=True))

    async def decide(
        self, request_id: str, *, is_allowed: bool, should_save: bool
    ) -> control.ChangeReport:
        # The page can decide a pending request, and cannot name a target of its own.
        approvals = self._controller.worker.approvals
        if not (REQUEST_ID.fullmatch(request_id) and approvals.find_requests(request_id)):
            raise Failure("UNKNOWN_RESOURCE", "That approval request is not pending.")
        request = control.Decide(target=request_id, is_allowed=is_allowed, should_save=should_save)
        try:
            report = await self._controller.decide(request)
        except (SetupError, OSError) as error:
            raise Failure("BAD_REQUEST", escape_surrogates(str(error))) from None
        return control.ChangeReport(list(map(escape_surrogates, report.messages)))


async def run_until_stopped(
    controller: Controller,
    worker_directory: Path,
    signals: Signals,
    on_ready: Callable[[], None],
    dashboard_link: str | None = None,
) -> None:
    """Keep the worker connected, serve its control socket and SIGHUP, and drain it on a stop."""
    worker = controller.worker

    def reload() -> None:
        with suppress(SetupError):  # The controller logs it.
            controller.reload()

    def request_stop(should_cancel_all: bool) -> None:
        signals.stop.set()
        signals.end_detached.set()
        worker.operations.cancel_detached()  # Now, so that the first report to `down` shows it.
        if should_cancel_all:
            signals.force_stop.set()

    async def drain_on_stop() -> None:
        with ExitStack() as stack:
            if sys.stderr.isatty():
                worker.approvals.on_announce = _print_request
                stack.enter_context(worker.approvals.watch())
            await wait_for_first(worker.connection.connected.wait(), signals.stop.wait())
            if not signals.stop.is_set():
                on_ready()
                controller.is_ready = True
            await signals.stop.wait()
        if signals.end_detached.is_set():
            worker.operations.cancel_detached()
        # Only on a terminal, because a command may contain a secret.
        if sys.stderr.isatty() and (running := worker.operations.list_running()):
            lines = [*describe_running_operations(running), "Ctrl-C again cancels everything."]
            click.echo("\n".join(lines), err=True)
        await worker.drain(signals.force_stop, signals.end_detached)

    signals.on_hangup = reload
    if worker.sandbox_error:
        click.echo(f"Commands cannot run until this is fixed: {worker.sandbox_error}", err=True)
    async with ControlServer(controller, request_stop, dashboard_link).listen(worker_directory):
        if await wait_for_first(worker.set_up_environments(), signals.stop.wait()):
            return
        await wait_for_first(worker.connection.run_forever(), drain_on_stop())


def _print_request(pending: PendingRequest) -> None:
    request = pending.request
    subject = f"{request.kind.replace('_', ' ')} {escape_control_characters(request.target)}"
    command = "requests" if request.diff else f"allow {pending.id}"
    line = f"{request.workspace} needs approval for {subject}. Run: workbridge {command}"
    with suppress(OSError):  # The terminal was closed.
        click.secho(line, err=True, fg="yellow")

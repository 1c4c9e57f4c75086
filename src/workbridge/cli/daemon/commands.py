"""`up`, `serve` and `run`."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
import msgspec

from workbridge import state
from workbridge.cli.daemon.access_notices import describe_hidden_paths
from workbridge.cli.daemon.process import Signals, configure_output, run_process
from workbridge.cli.daemon.up_settings import UP_DEFAULTS, add_up_parameters, describe_up
from workbridge.cli.daemon.worker_loop import DashboardApprovals, run_until_stopped
from workbridge.cli.options import (
    SettingsSources,
    log_level_option,
    report_setup_errors,
    settings_options,
)
from workbridge.gateway.http.routes.link import connect_in_process
from workbridge.gateway.server import Server, run_server
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store.credentials import generate_secret
from workbridge.gateway.store.database import StoreError
from workbridge.state import SetupError
from workbridge.tasks import wait_for_first
from workbridge.text_input import read_token_file
from workbridge.worker.control.configuration import UnsavedChanges, WorkerConfiguration
from workbridge.worker.control.controller import Controller
from workbridge.worker.link.identity import Identity, get_worker_directory, load_paired_identity
from workbridge.worker.service import Worker, run_worker
from workbridge.worker.settings import WorkerSettings
lazy from workbridge.client.background import get_log_file, start_up_in_background


@click.command(
    epilog="""\b
Examples:
  CODEAPI_BRIDGE_TOKEN=… workbridge serve --host 0.0.0.0
  workbridge serve --database-url postgresql://workbridge@db/workbridge"""
)
@settings_options(GatewaySettings)
@log_level_option
def serve(log_level: str, **flags: Any) -> None:
    """Run the gateway alone.

    Its secrets have no flags: set CODEAPI_BRIDGE_TOKEN (the admin token) and WORKBRIDGE_TOKEN, or
    put them in the settings file.
    """

    async def main(signals: Signals) -> None:
        async with run_server(settings) as server:
            state.get_up_file().unlink(missing_ok=True)  # It describes another gateway
            state.write_private_file(state.get_url_file(), server.url)
            click.echo(f"The gateway is ready at {server.url}")
            await signals.stop.wait()
            await wait_for_first(server.drain(), signals.force_stop.wait())

    with report_setup_errors():
        configure_output(log_level)
        settings = SettingsSources(flags).load("gateway", GatewaySettings)
        run_process(main)


@click.command(
    epilog="""\b
Examples:
  workbridge run --workspace ~/src/api --allow-workspace-writes --allow-workspace-commands
  workbridge run --config worker.toml"""
)
@settings_options(WorkerSettings)
@log_level_option
def run(log_level: str, **flags: Any) -> None:
    """Run the worker alone, after `pair`. It is read-only unless allowed more.

    `workbridge reload` or SIGHUP makes it read its settings file again.
    """
    sources = SettingsSources(flags)

    async def main(signals: Signals) -> None:
        worker_directory = get_worker_directory(identity.worker_id)
        secret_files = sources.prepare_secret_files()
        async with run_worker(settings, identity, worker_directory, secret_files) as worker:

            def announce_ready() -> None:
                headline = f"Worker {identity.worker_id} is ready, connected to {identity.url}"
                click.echo("\n".join([headline, *_describe_workspaces(worker)]))

            controller = Controller(worker, configuration, identity.url)
            await run_until_stopped(controller, worker_directory, signals, announce_ready)

    with report_setup_errors():
        configure_output(log_level)
        identity = load_paired_identity(sources.load("worker", WorkerSettings).worker_id)
        configuration = _build_configuration(sources, identity.worker_id, defaults={})
        settings = configuration.build_settings(configuration.read_file(), UnsavedChanges())
        run_process(main)


@click.command(
    epilog="""\b
Examples:
  workbridge up                             serve the current directory
  workbridge up ~/src/api web=~/src/site    serve two, naming the second
  workbridge up --allow-registries          let commands install packages"""
)
@add_up_parameters
def up(directories: tuple[str, ...], background: bool, log_level: str, **flags: Any) -> None:
    """Run a gateway and a worker together, with writes and sandboxed commands allowed."""
    sources = SettingsSources(flags)

    async def main(signals: Signals) -> None:
        async with run_server(gateway_settings) as server:
            worker_directory = (
                state.get_state_directory() / "up" / gateway_settings.default_worker_id
            )
            identity = await _enrol_locally(server, worker_directory)
            async with run_worker(
                worker_settings, identity, worker_directory, sources.prepare_secret_files()
            ) as worker:
                worker.connection.open_socket = lambda: connect_in_process(server.gateway)

                def write_up_file() -> None:
                    roots = {
                        name: str(workdir.root)
                        for name, workdir in worker.workspaces.workdirs.items()
                    }
                    # Without unsaved changes, which `mcp` must not take for other flags.
                    saved_settings = sources.load("worker", WorkerSettings, **UP_DEFAULTS)
                    description = {"pid": os.getpid(), "workspaces": roots} | describe_up(
                        saved_settings, gateway_settings, log_level, sources.config
                    )
                    state.write_private_file(state.get_up_file(), json.dumps(description))

                def announce_ready() -> None:
                    write_up_file()
                    state.write_private_file(state.get_url_file(), server.url)
                    _print_ready_banner(server, worker)

                controller = Controller(worker, configuration, server.url)
                controller.on_change.append(write_up_file)
                approvals = DashboardApprovals(controller, generate_secret())
                server.gateway.local_approvals = approvals
                link = f"{_build_sign_in_link(server)}&approval={quote(approvals.secret)}"
                await run_until_stopped(controller, worker_directory, signals, announce_ready, link)
            await wait_for_first(server.drain(), signals.force_stop.wait())

    with report_setup_errors():
        configure_output(log_level)
        configured_id = sources.load("worker", WorkerSettings).worker_id
        gateway_settings = sources.load("gateway", GatewaySettings)
        worker_id = configured_id or gateway_settings.default_worker_id
        get_worker_directory(worker_id)  # Validates the id.
        configuration = _build_configuration(
            sources,
            worker_id,
            defaults=UP_DEFAULTS,
            directories=directories,
            current_directory=None if directories else os.getcwd(),
        )
        # Before anything is created.
        worker_settings = configuration.build_settings(configuration.read_file(), UnsavedChanges())
        if background:
            return _start_in_background()
        gateway_settings = msgspec.structs.replace(
            gateway_settings,
            token=gateway_settings.token or _load_or_create_token(),
            default_worker_id=worker_id,
            drain_timeout_ms=0,  # The worker drains first, so no result can still arrive.
        )
        return run_process(main)


def _build_configuration(
    sources: SettingsSources, worker_id: str, **fields: Any
) -> WorkerConfiguration:
    return WorkerConfiguration(
        settings_path=sources.settings_path,
        is_file_required=sources.config is not None,
        flags=sources.flags,
        worker_id=worker_id,
        **fields,
    )


def _start_in_background() -> None:
    """Start `up` with this process's other arguments, and wait until it is ready."""
    arguments = [argument for argument in sys.argv[2:] if argument != "--background"]
    status = start_up_in_background(arguments, os.getcwd(), {})
    click.echo(f"Workbridge is ready at {status.url} (pid {status.pid}, log {get_log_file()})")
    for workspace in status.workspaces:
        click.echo(f"  {workspace.id}  {workspace.directory}")
    click.echo("Stop it with `workbridge down`.")


def _load_or_create_token() -> str:
    if not (state.get_token_file().exists() and state.get_token_file().stat().st_size):
        state.write_private_file(state.get_token_file(), generate_secret())
    return read_token_file(state.get_token_file())


async def _enrol_locally(server: Server, worker_directory: Path) -> Identity:
    """Return the embedded worker's identity, registering its key without a pairing code."""
    gateway = server.gateway
    worker_id = gateway.settings.default_worker_id
    identity = None
    with suppress(SetupError):  # A damaged identity is replaced: `up` is its own gateway.
        identity = Identity.load(worker_directory)
    if identity is None:
        identity = Identity.generate(worker_id, server.url)
        identity.save(worker_directory)
    identity.url = server.url
    try:
        record = await gateway.store.workers.get_worker(worker_id)
        if record is None or record.public_key != identity.public_key:
            await gateway.dispatchers.enrol_worker(worker_id, identity.public_key, tenant=None)
    except StoreError as error:
        raise SetupError(f"Cannot use the database: {error}") from None
    return identity


def _build_sign_in_link(server: Server) -> str:
    token = quote(server.gateway.settings.token or "", safe="")
    return f"{server.url.removesuffix('v1')}#token={token}"


def _describe_workspaces(worker: Worker) -> Iterator[str]:
    workdirs = worker.workspaces.workdirs
    for name, workdir in workdirs.items():
        yield f"  {name.ljust(max(map(len, workdirs)))}  {click.format_filename(workdir.root)}"
        settings = worker.settings.get_workspace_settings(name).sandbox_settings
        try:
            yield from (f"    {line}" for line in describe_hidden_paths(workdir, settings))
        except OSError as error:  # A notice must not stop a worker that is already serving.
            yield f"    cannot list its hidden paths: {error.strerror}"


def _print_ready_banner(server: Server, worker: Worker) -> None:
    workdirs = worker.workspaces.workdirs
    program = os.environ.get("WORKBRIDGE_PROGRAM", "workbridge")
    workspace_flag = f" -w {next(iter(workdirs))}" if len(workdirs) > 1 else ""
    # Only a terminal gets the token, which must not end up in a log.
    is_terminal = sys.stdout.isatty()
    dashboard_url = (
        _build_sign_in_link(server)
        if is_terminal
        else f"{server.url.removesuffix('v1')}    (to sign in: {program} dashboard)"
    )
    click.echo("\n".join([f"Workbridge is ready at {server.url}", *_describe_workspaces(worker)]))
    click.echo(f"\nDashboard:  {dashboard_url}\nTry, in another terminal:")
    click.echo(f"  {program} exec{workspace_flag} -- ls\n  {program} status")
    click.echo(f"  {program} requests    (what agents were refused)\n")

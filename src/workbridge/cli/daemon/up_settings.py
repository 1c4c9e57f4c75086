"""Records the settings of a running `up`, and compares them with those that `mcp` requests."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from msgspec import Struct

from workbridge import settings, state
from workbridge.cli.options import SettingsSources, log_level_option, settings_options
from workbridge.gateway.settings import GatewaySettings
from workbridge.worker.settings import WorkerSettings
lazy from workbridge.client.mcp.local import UpRecord

UP_DEFAULTS = {"allow_workspace_writes": True, "allow_workspace_commands": True}
# Workspaces are compared by their roots, and a client's WORKBRIDGE_TOKEN may be any valid token.
_IGNORED_SETTINGS = {"workspace", "worker_dir", "default_workspace", "token"}
_PATH_METAVARS = ("PATH", "DIR")


def add_up_parameters(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate `function` with the arguments and the options of `up`."""
    for decorate in (
        log_level_option,
        settings_options(WorkerSettings, GatewaySettings, **UP_DEFAULTS),
        click.option("--background", is_flag=True, help="Return once it is ready; `down` stops it"),
        click.argument("directories", nargs=-1, metavar="[DIR | ID=DIR]..."),
    ):
        function = decorate(function)
    return function


def describe_up(
    worker: WorkerSettings, gateway: GatewaySettings, log_level: str, config: Path | None
) -> dict[str, Any]:
    """Return the fields of up.json that describe this process's configuration."""
    return {
        "settings": hash_settings(worker, gateway, log_level),
        "config": str(config.resolve()) if config else None,
        "started_by_mcp": state.STARTED_BY_MCP_VARIABLE in os.environ,
        "up_flags_digest": os.environ.get(state.STARTED_BY_MCP_VARIABLE),
    }


def check_up_flags(up_flags: Sequence[str], record: UpRecord) -> None:
    """Raise unless the running `up` of `record` has the settings that `up_flags` specify.

    An `up` that the user started keeps its own value for every other setting. One that `mcp`
    started must match in all worker settings, so that removing a flag revokes its permission.
    """
    # Not `up` itself, whose module imports the gateway and the worker.
    command = click.command("up")(add_up_parameters(lambda **_: None))
    try:
        with command.make_context("up", list(up_flags)) as context:
            sources = SettingsSources(context.params)
    except click.UsageError as error:
        raise click.BadParameter(error.format_message(), param_hint="--up-flags") from None
    worker = sources.load("worker", WorkerSettings, **UP_DEFAULTS)
    gateway = sources.load("gateway", GatewaySettings)
    requested = hash_settings(worker, gateway, context.params["log_level"])

    compared_names = set(sources.flags)
    if sources.config:
        compared_names.update(settings.read_section(sources.config, "worker", WorkerSettings))
        compared_names.update(settings.read_section(sources.config, "gateway", GatewaySettings))
    if record.started_by_mcp:
        compared_names.update(settings.list_settings(WorkerSettings))
    differing_flags = [
        f"--{name.replace('_', '-')}"
        for name, digest in requested.items()
        if name in compared_names and record.settings.get(name) != digest
    ]
    if differing_flags:
        # A negated flag is named as it was given.
        names = [
            negated if (negated := flag.replace("--", "--no-", 1)) in up_flags else flag
            for flag in differing_flags
        ]
        config_note = f", settings file {record.config}" if record.config else ""
        raise click.ClickException(
            f"The running gateway (pid {record.pid}{config_note}) differs from --up-flags in "
            f"{', '.join(names)}. Stop it with `workbridge down`, or set WORKBRIDGE_STATE_DIR "
            "and --port to start a second one"
        )


def hash_settings(
    worker: WorkerSettings, gateway: GatewaySettings, log_level: str
) -> dict[str, str]:
    """Return a digest of every effective setting. Values such as `--env` may be secret."""
    worker_id = worker.worker_id or gateway.default_worker_id
    # Both structs have `drain_timeout_ms`, and `up` uses the worker's.
    values = _normalize_settings(gateway) | _normalize_settings(worker)
    values |= {"worker_id": worker_id, "default_worker_id": worker_id, "log_level": log_level}
    return {
        name: hashlib.sha256(json.dumps(value).encode()).hexdigest()
        for name, value in values.items()
        if name not in _IGNORED_SETTINGS
    }


def _normalize_settings(group: Struct) -> dict[str, Any]:
    items: Mapping[str, settings.Setting] = settings.list_settings(type(group))
    values: dict[str, Any] = {}
    for name, value in settings.flatten_settings(group).items():
        entries = list(value) if items[name].is_repeatable else [value]
        if items[name].metavar in _PATH_METAVARS:
            entries = [path and os.path.realpath(os.path.expanduser(path)) for path in entries]
        if name == "env":  # the last value of a variable applies
            entries = list({entry.partition("=")[0]: entry for entry in entries}.values())
        # Setup commands run in order; every other list is a set.
        values[name] = entries if name == "setup" else sorted(set(entries))
    return values

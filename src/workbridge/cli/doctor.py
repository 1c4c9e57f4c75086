"""The `doctor` command: runs the checks of `worker.doctor` and prints their findings."""

import asyncio
import os
import sys
import textwrap
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import click
import msgspec

from workbridge.cli.options import SettingsSources, report_setup_errors, settings_options
from workbridge.limits.overloads import list_recent_overloads
from workbridge.state import SetupError
from workbridge.worker.doctor import commands
from workbridge.worker.doctor.disk import check_state_disk
from workbridge.worker.doctor.gateway import check_gateway
from workbridge.worker.doctor.legacy_environment import check_legacy_variables
from workbridge.worker.sandbox.backends import create_backend
from workbridge.worker.sandbox.backends.checks import Finding
from workbridge.worker.settings import WorkerSettings
from workbridge.worker.workspaces.roots import build_workspace_workdirs

_VERDICT_COLORS = {"ok": "green", "note": "blue", "warning": "yellow", "failed": "red"}
_INDENT = " " * 9


@click.command(
    epilog="""\b
Examples:
  workbridge doctor                         check this machine and the current directory
  workbridge doctor --config worker.toml    check what that worker would do"""
)
@click.argument("directories", nargs=-1, metavar="[DIR | ID=DIR]...")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@settings_options(WorkerSettings)
def doctor(directories: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Check that a worker can run here, and show how to fix what fails.

    Give it the flags that you give `up` or `run`. It exits with 1 if a check fails.
    """

    async def collect_findings() -> list[Finding]:
        findings = []
        async for finding in _run_checks(settings, sources.prepare_secret_files()):
            findings.append(finding)
            if not as_json:
                _print_finding(finding)
        return findings

    with report_setup_errors():
        sources = SettingsSources(flags)
        settings = sources.load("worker", WorkerSettings)
        settings = msgspec.structs.replace(settings, workspace=settings.workspace + directories)
        findings = asyncio.run(collect_findings())
    if as_json:
        click.echo(msgspec.json.encode({"findings": [finding._asdict() for finding in findings]}))
    sys.exit(any(finding.verdict == "failed" for finding in findings))


async def _run_checks(settings: WorkerSettings, secret_files: list[Path]) -> AsyncIterator[Finding]:
    backend = create_backend(settings.sandbox_settings)
    # First, because it needs this process to have no children.
    limits_finding = commands.describe_limits(backend, settings.sandbox_settings)
    has_workspaces = (
        settings.workspace
        or settings.worker_dir
        or settings.default_workspace
        or settings.environment
    )
    if not has_workspaces:
        settings = msgspec.structs.replace(settings, workspace=(os.getcwd(),))
    try:
        workdirs = list(
            build_workspace_workdirs(settings, settings.worker_id or "local", secret_files).values()
        )
    except SetupError as error:
        workdirs = []
        yield Finding("failed" if has_workspaces else "note", "workspace", str(error))
    for finding in check_state_disk():
        yield finding
    yield commands.check_git()
    backend_findings = list(backend.check_requirements())
    for finding in backend_findings:
        yield finding
    if all(finding.verdict != "failed" for finding in backend_findings):
        async for finding in commands.check_commands(settings.sandbox_settings, workdirs):
            yield finding
        for finding in commands.describe_file_access(backend, workdirs):
            yield finding
        yield commands.describe_network(backend, settings)
        yield limits_finding
    async for finding in check_gateway(settings.worker_id):
        yield finding
    for resource, cause, age_seconds in list_recent_overloads():
        yield Finding("warning", "overload", f"{resource}, {age_seconds:.0f} s ago: {cause}")
    for finding in check_legacy_variables():
        yield finding


def _print_finding(finding: Finding) -> None:
    verdict = click.style(finding.verdict.ljust(len(_INDENT)), fg=_VERDICT_COLORS[finding.verdict])
    topic = click.style(finding.topic, bold=True)
    # A fix may hold a here-document, which cannot be pasted if it is indented.
    indent = "" if finding.verdict == "failed" else _INDENT
    first_line, newline, other_lines = click.format_filename(finding.text).partition("\n")
    click.echo(f"{verdict}{topic}: {first_line}{newline}{textwrap.indent(other_lines, indent)}")

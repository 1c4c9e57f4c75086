"""`workbridge service`: keeps the worker running, as a systemd user unit."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import click
import platformdirs

from workbridge.cli.options import EX_CONFIG
from workbridge.state import get_state_directory
from workbridge.worker.network.host_environment import CA_VARIABLES

UNIT_MARKER = "# Written by `workbridge service install`."

# A service does not inherit the shell's environment, and the sandbox is built from these.
_INHERITED_VARIABLES = (
    "PATH",
    "LANG",
    "WORKBRIDGE_CONFIG",
    "XDG_CONFIG_HOME",
    "WORKBRIDGE_WORKER_ID",
    "LIBRECHAT_CODE_WORKER_ID",
)
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")

_UNIT_TEMPLATE = """\
{mark}
[Unit]
Description=Workbridge worker
StartLimitIntervalSec=0

[Service]
Type=exec
WorkingDirectory={directory}
{environment}
ExecStart={command}
ExecReload=kill -HUP $MAINPID
Restart=on-failure
RestartSec=5
# The worker was revoked, or its settings or arguments are wrong.
RestartPreventExitStatus={final_status} 2
# Only the worker gets SIGTERM. It lets commands finish, within its own drain deadline.
KillMode=mixed
TimeoutStopSec=1h
# Each command gets a cgroup with its own limits, and only one that exceeds them is killed.
Delegate=yes
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


def _quote_unit_argument(argument: str) -> str:
    """Quote `argument` for a unit file: C escapes inside quotes, and `%` doubled."""
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\x{byte:02x}"
        for byte in os.fsencode(argument)
    )
    return '"' + escaped.replace("%", "%%") + '"'


def _build_unit_environment() -> dict[str, str]:
    names = {
        *_INHERITED_VARIABLES,
        *CA_VARIABLES,
        *_PROXY_VARIABLES,
        *map(str.upper, _PROXY_VARIABLES),
    }
    inherited = {name: os.environ[name] for name in sorted(names) if os.environ.get(name)}
    return inherited | {"WORKBRIDGE_STATE_DIR": str(get_state_directory())}


def format_unit(arguments: Sequence[str]) -> str:
    directory = str(Path.cwd())
    if not directory.isprintable() or directory.endswith((" ", "\\")):
        raise click.ClickException(f"systemd cannot start in {directory!r}; run this elsewhere")
    # -P: the working directory may be a workspace, from which Python must not import anything.
    program = [sys.executable, "-P", "-m", "workbridge", "run"]
    return _UNIT_TEMPLATE.format(
        mark=UNIT_MARKER,
        directory=directory.replace("%", "%%"),
        environment="\n".join(
            f"Environment={_quote_unit_argument(f'{name}={value}')}"
            for name, value in _build_unit_environment().items()
        ),
        # The colon stops systemd from expanding `$NAME`.
        command=":" + " ".join(map(_quote_unit_argument, [*program, *arguments])),
        final_status=EX_CONFIG,
    )


def _get_unit_path(name: str) -> Path:
    if not (name.isascii() and name.replace("-", "").replace("_", "").isalnum()) or name[0] == "-":
        raise click.BadParameter("use letters, digits, - and _", param_hint="--unit")
    path = platformdirs.user_config_path("systemd") / "user" / f"{name}.service"
    if path.exists() and not path.read_text(errors="replace").startswith(UNIT_MARKER):
        raise click.ClickException(f"{path} is not Workbridge's; choose another --unit")
    return path


def _run_systemctl(*arguments: str) -> None:
    command = ["systemctl", "--user", *arguments]
    try:
        completed = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise click.ClickException("systemctl was not found; a service needs systemd") from None
    if completed.returncode:
        raise click.ClickException(f"`{' '.join(command)}` failed: {completed.stderr.strip()}")


_unit_option = click.option(
    "--unit", default="workbridge", show_default=True, metavar="NAME", help="The unit's name."
)


@click.group()
def service() -> None:
    """Keep the worker running, as a systemd user service."""


@service.command(context_settings={"ignore_unknown_options": True})
@_unit_option
@click.option("--print", "print_only", is_flag=True, help="Print the unit and change nothing.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def install(
    context: click.Context, unit: str, print_only: bool, arguments: tuple[str, ...]
) -> None:
    """Run `workbridge run ARGUMENTS` now and at every login, such as with --config FILE."""
    root = context.find_root()
    if isinstance(root.command, click.Group) and (run := root.command.get_command(root, "run")):
        run.make_context("run", list(arguments), parent=root)  # Validates the flags.
    text = format_unit(arguments)
    if print_only:
        click.echo(text, nl=False)
        return
    path = _get_unit_path(unit)
    _run_systemctl("daemon-reload")  # Fails before any write if there is no user manager.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)  # A proxy URL or an --env value may contain a password.
    path.write_text(text)
    _run_systemctl("enable", path.name)
    _run_systemctl("restart", path.name)
    click.echo(
        f"Installed {path} and started it.\n"
        f"  Its log:               journalctl --user -u {unit} -f\n"
        f"  Reload its settings:   systemctl --user reload {unit}\n"
        "  Keep it after logout:  loginctl enable-linger"
    )


@service.command()
@_unit_option
def uninstall(unit: str) -> None:
    """Stop the service, once its commands have finished, and remove it. The pairing stays."""
    path = _get_unit_path(unit)
    if not path.exists():
        click.echo(f"{path} is not installed.")
        return
    _run_systemctl("disable", "--now", path.name)
    path.unlink()
    _run_systemctl("daemon-reload")
    click.echo(f"Removed {path}.")

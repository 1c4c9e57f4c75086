"""`workbridge enrol`: pairs this machine through an approval in LibreChat."""

import re
import shlex
import shutil
import socket
from contextlib import suppress
from pathlib import Path

import click
from msgspec.structs import replace

from workbridge.cli.admin.browser_setup import (
    SetupAttempt,
    TransientSetupError,
    normalize_instance_url,
)
from workbridge.cli.messages import print_notice
from workbridge.cli.options import report_setup_errors
from workbridge.state import SetupError, make_private_directory
from workbridge.worker.link.identity import Identity, get_worker_directory

_MACHINE_NAME = re.compile("[A-Za-z0-9][A-Za-z0-9 ._()-]{0,79}(?<! )")


@click.command(
    epilog="Example: workbridge enrol https://chat.example.com --worker-dir ~/src/api "
    "--allow-workspace-writes --allow-workspace-commands"
)
@click.argument("librechat_url")
@click.option("--machine-name", metavar="NAME", help="Its name in LibreChat  [default: host name]")
@click.option(
    "--worker-dir",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="DIR",
    help="The directory to serve  [default: an empty one]",
)
@click.option("--allow-workspace-writes", is_flag=True, help="Let agents write and edit files.")
@click.option("--allow-workspace-commands", is_flag=True, help="Let agents run commands.")
def enrol(
    librechat_url: str,
    machine_name: str | None,
    worker_dir: Path | None,
    allow_workspace_writes: bool,
    allow_workspace_commands: bool,
) -> None:
    """Pair this machine by approving it in LibreChat, without a pairing code.

    LibreChat shows the options for approval, and the `run` command that this prints applies them.
    """
    machine_name = socket.gethostname() if machine_name is None else machine_name
    if not _MACHINE_NAME.fullmatch(machine_name):
        raise click.UsageError(
            f"{machine_name!r} is not a valid --machine-name: use at most 80 ASCII letters, "
            "digits, spaces and . _ ( ) -, starting with a letter or digit."
        )
    with report_setup_errors():
        identity = Identity.generate(worker_id="", url="")  # The approval assigns both.
        attempt = SetupAttempt(
            normalize_instance_url(librechat_url),
            identity,
            machine_name,
            has_directory=worker_dir is not None,
            allows_writes=allow_workspace_writes,
            allows_commands=allow_workspace_commands,
        )
        worker_id = _run_attempt(attempt, identity)
    arguments = ["workbridge", "run", "--worker-id", worker_id]
    arguments += ["--worker-dir", str(worker_dir)] if worker_dir else ["--default-workspace"]
    arguments += ["--allow-workspace-writes"] * allow_workspace_writes
    arguments += ["--allow-workspace-commands"] * allow_workspace_commands
    click.echo(f"Paired as {worker_id}. Start the worker:\n  {shlex.join(arguments)}")


def _run_attempt(attempt: SetupAttempt, identity: Identity) -> str:
    """Complete `attempt`, save `identity` under the approved worker id, and return that id."""
    code = attempt.start().verification_code
    try:
        click.echo(f"Within 10 minutes, open {attempt.verification_url}")
        click.echo(f"Approve this machine only if the page shows the code {code}")
        approval = attempt.wait_for_approval()
        directory = get_worker_directory(approval.worker_id)
        if directory.exists():
            raise SetupError(f"This machine already has a worker {approval.worker_id}.")
        # Saved first, because the gateway may register the key although the response is lost.
        approved_identity = replace(
            identity, worker_id=approval.worker_id, url=approval.code_api_url.rstrip("/")
        )
        approved_identity.save(make_private_directory(directory))
    except BaseException:
        with suppress(SetupError):  # The attempt then expires.
            attempt.send_action("cancel")
        raise
    try:
        attempt.complete(approval)
    except TransientSetupError, KeyboardInterrupt:
        print_notice(
            "The enrolment may have completed. If LibreChat lists this machine, use "
            f"`workbridge run --worker-id {approval.worker_id}`; otherwise delete {directory}."
        )
        raise
    except SetupError:
        shutil.rmtree(directory)
        raise
    return approval.worker_id

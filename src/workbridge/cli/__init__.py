"""The `workbridge` command. A subcommand is imported only when it is used, for a fast start."""

import gc
import os
import sys
from importlib import import_module
from typing import Any, NamedTuple, NoReturn
lazy from difflib import get_close_matches

import click

from workbridge.cli.messages import print_notice
lazy from workbridge.client.errors import WorkbridgeError
lazy from workbridge.protocol.errors import Failure
lazy from workbridge.state import SetupError


class CommandEntry(NamedTuple):
    module: str
    """The module in this package that defines the command, as a function of the same name."""
    summary: str


SECTIONS = {
    "Serve directories": {
        "up": CommandEntry(
            "daemon.commands", "Run a gateway and a worker together on this machine."
        ),
        "serve": CommandEntry("daemon.commands", "Run the gateway alone."),
        "run": CommandEntry("daemon.commands", "Run the worker alone."),
        "mcp": CommandEntry("mcp", "Give an MCP client the workspace tools."),
    },
    "Run commands": {
        "exec": CommandEntry(
            "workspace.execute", "Run a command in a workspace and stream its output."
        ),
        "shell": CommandEntry("workspace.shell", "Open a shell in a workspace's sandbox."),
        "attach": CommandEntry("workspace.shell", "Return to a command's terminal."),
        "cp": CommandEntry("workspace.copying", "Copy files from or to a workspace."),
        "forward": CommandEntry("workspace.forwarding", "Forward local ports to a sandbox."),
        "ops": CommandEntry("workspace.listings", "List operations, newest first."),
        "logs": CommandEntry("workspace.operations", "Print an operation's output."),
        "wait": CommandEntry(
            "workspace.operations", "Wait for an operation and exit with its status."
        ),
        "cancel": CommandEntry("workspace.operations", "Cancel operations."),
        "status": CommandEntry(
            "workspace.listings", "Show the workspaces, their slots and their queues."
        ),
    },
    "Review and revert": {
        "changes": CommandEntry("workspace.history", "List the operations that changed files."),
        "diff": CommandEntry("workspace.history", "Print what an operation changed, as a patch."),
        "undo": CommandEntry("workspace.history", "Revert an operation, and keep later work."),
    },
    "Control the running worker": {
        "requests": CommandEntry("owner.approvals", "List what agents were refused."),
        "allow": CommandEntry("owner.approvals", "Allow a request, a host, a port or a path."),
        "deny": CommandEntry("owner.approvals", "Refuse a request, or revoke an approval."),
        "workspace": CommandEntry("owner.workspaces", "Add, remove and list workspaces."),
        "dashboard": CommandEntry("owner.lifecycle", "Open the dashboard, signed in."),
        "reload": CommandEntry("owner.lifecycle", "Apply the settings file."),
        "down": CommandEntry("owner.lifecycle", "Stop the worker, and the gateway of `up`."),
    },
    "Set up": {
        "setup": CommandEntry("setup.command", "Connect Claude Code, Codex or another agent."),
        "invite": CommandEntry("admin.pairing", "Create a pairing code for a new worker."),
        "pair": CommandEntry("admin.pairing", "Enrol this machine with a gateway."),
        "enrol": CommandEntry("admin.enrolment", "Pair this machine by approval in LibreChat."),
        "worker": CommandEntry("admin.workers", "List and revoke a gateway's workers."),
        "token": CommandEntry("admin.tokens", "Create, list, rotate and revoke API tokens."),
        "user": CommandEntry("admin.users", "List and remove users."),
        "audit": CommandEntry("admin.audit", "Print who ran what, where and when."),
        "librechat-config": CommandEntry("admin.librechat", "Set the gateway up for LibreChat."),
        "service": CommandEntry(
            "admin.service", "Keep the worker running, as a systemd user service."
        ),
        "doctor": CommandEntry("doctor", "Check that a worker can run here, and say what to fix."),
    },
}
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}


class LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        # Modules never become garbage, so collections during the imports and at exit can skip them.
        gc.disable()
        module = import_module(f"{__name__}.{COMMANDS[cmd_name].module}")
        gc.freeze()
        gc.enable()
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            close_matches = get_close_matches(args[0], COMMANDS, n=1)
            suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
            ctx.fail(f"No command {args[0]!r}.{suggestion}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(width), entry.summary) for name, entry in section.items()]
                )

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Turn every expected failure into one line on stderr and an exit status."""
        # If one was closed at start, the next socket would get its descriptor and the output.
        for name in ("stdout", "stderr"):
            if getattr(sys, name) is None:
                setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        kwargs["standalone_mode"] = False
        try:
            sys.exit(super().main(*args, **kwargs))
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(error.exit_code)
        except click.ClickException as error:
            context = getattr(error, "ctx", None)
            hint = f" (see `{context.command_path} --help`)" if context else ""
            print_notice(error.format_message() + hint)
            sys.exit(error.exit_code)
        except click.Abort:
            sys.exit(130)
        except Exception as error:
            if not isinstance(error, Failure | SetupError | WorkbridgeError | OSError):
                raise
            print_notice(str(error))
            sys.exit(1)


@click.group(
    cls=LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""\b
Examples:
  workbridge up ~/src/api          serve a directory
  workbridge exec -- pytest -x     run a command in it, from another terminal
  workbridge mcp ~/src/api         give it to an MCP client""",
)
@click.version_option(package_name="workbridge")
def main() -> None:
    """Let AI agents read, edit and run sandboxed commands in your repositories."""

"""The options that select a workspace or one of its worktrees."""

import click

from workbridge.cli.variable_option import VariableOption

WORKSPACE_VARIABLE = "WORKBRIDGE_WORKSPACE"

workspace_option = click.option(
    "-w",
    "--workspace",
    cls=VariableOption,
    metavar="ID",
    envvar=WORKSPACE_VARIABLE,
    help="Default: WORKBRIDGE_WORKSPACE, the current directory's workspace, or the only one.",
)
worktree_option = click.option(
    "--worktree", metavar="NAME", help="Use the worktree .worktrees/NAME."
)
conversation_option = click.option(
    "--conversation", metavar="NAME", help="Use your conversation worktree NAME."
)

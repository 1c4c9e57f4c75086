"""`user list` and `user remove`."""

from typing import Any
from urllib.parse import quote

import click

from workbridge.cli.admin.account_backend import AccountCall, backend_options, run_account_call
from workbridge.cli.admin.tables import format_time, print_columns
from workbridge.cli.admin.tokens import validate_user_name
from workbridge.cli.client_options import json_option, print_json
from workbridge.cli.messages import print_notice
from workbridge.gateway.auth.accounts import AccountService
from workbridge.protocol.api.accounts import RemovedUser, UserList


@click.group()
def user() -> None:
    """List and remove users. `workbridge token create --user NAME` adds one."""


@user.command("list")
@json_option
@backend_options
def list_users(as_json: bool, **flags: Any) -> None:
    """List the users that have a token."""
    call = AccountCall("GET", "/users", None, UserList, AccountService.list_users)
    user_list = run_account_call(call, flags)
    if as_json:
        print_json(user_list)
    elif not user_list.users:
        click.echo("No users.")
    else:
        rows = [
            [
                document.name,
                str(document.token_count),
                format_time(document.last_used_at),
                ",".join(document.worker_ids),
            ]
            for document in user_list.users
        ]
        print_columns(["USER", "TOKENS", "LAST USED", "WORKERS"], rows)


@user.command("remove")
@click.argument("name", callback=validate_user_name)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@backend_options
def remove_user(name: str, as_json: bool, **flags: Any) -> None:
    """Revoke a user's tokens and cancel its operations. Its audit entries are kept."""
    path = f"/users/{quote(name, safe='')}"
    call = AccountCall("DELETE", path, None, RemovedUser, lambda service: service.remove_user(name))
    removed = run_account_call(call, flags)
    if as_json:
        print_json(removed)
    else:
        print_notice(
            f"Removed {name}. Tokens revoked: {removed.revoked_token_count}. "
            f"Operations cancelled: {removed.cancelled_operation_count}."
        )

"""`workbridge token`."""

from collections.abc import Callable
from typing import Any

import click
import msgspec

from workbridge.cli.admin.account_backend import AccountCall, backend_options, run_account_call
from workbridge.cli.admin.tables import format_time, print_columns
from workbridge.cli.client_options import DurationType, json_option, print_json
from workbridge.cli.messages import print_notice
from workbridge.gateway.auth.accounts import AccountService
from workbridge.protocol.api.accounts import (
    Lifetime,
    RevokedToken,
    TokenDocument,
    TokenList,
    TokenRequest,
    TokenRotation,
    TokenSelection,
    UserName,
)
from workbridge.protocol.fields import AsciiToken, WorkerId

MAX_NAME_LENGTH = 64


def _build_validator(annotation: Any, requirement: str) -> Callable[..., Any]:
    """Return a click callback that rejects a value that is not an `annotation`."""

    def validate_value(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            return None if value is None else msgspec.convert(value, annotation)
        except msgspec.ValidationError, UnicodeError:
            raise click.BadParameter(requirement) from None

    return validate_value


_WORKER_ID_REQUIREMENT = "use letters, digits and . _ - (at most 128)"
validate_user_name = _build_validator(UserName, "use letters, digits and . _ @ + - (at most 64)")
_token_argument = click.argument(
    "token_id", metavar="ID", callback=_build_validator(AsciiToken, "there is no such token")
)
_expires_option = click.option(
    "--expires",
    type=DurationType(),
    callback=_build_validator(Lifetime, "the limit is 36500d"),
    help="How long it is valid from now, such as 12h or 90d.",
)
_secret_json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print JSON, not just the token."
)


def worker_id_option[F: Callable[..., Any]](help_text: str) -> Callable[[F], F]:
    callback = _build_validator(WorkerId, _WORKER_ID_REQUIREMENT)
    return click.option("--worker-id", metavar="ID", help=help_text, callback=callback)


@click.group(
    epilog="""\b
Examples:
  workbridge token create --user dave --worker-id my-vm --expires 90d
  workbridge token rotate tok_3f9a1c0b7d2e"""
)
def token() -> None:
    """Create, list, rotate and revoke API tokens. Changes apply at once.

    This needs the gateway's database, or its admin token in CODEAPI_BRIDGE_TOKEN.
    """


@token.command()
@click.argument("name", default="")
@click.option(
    "--user",
    metavar="NAME",
    callback=validate_user_name,
    help="Its user, whose tokens share conversations, idempotency keys and operations.",
)
@click.option(
    "--worker-id",
    "worker_ids",
    metavar="ID",
    multiple=True,
    callback=_build_validator(list[WorkerId], _WORKER_ID_REQUIREMENT),
    help="A worker that it may use, if not the default one. Repeatable.",
)
@click.option("--owner", is_flag=True, help="Let it see and cancel everyone's operations there.")
@click.option("--read-only", is_flag=True, help="Refuse writes, commands and cancellations.")
@_expires_option
@_secret_json_option
@backend_options
def create(
    name: str,
    user: str | None,
    worker_ids: list[str],
    owner: bool,
    read_only: bool,
    expires: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Print a new token. NAME is a label for listings."""
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise click.UsageError(f"NAME must be at most {MAX_NAME_LENGTH} printable characters.")
    body = TokenRequest(
        name=name,
        user=user,
        worker_ids=worker_ids,
        owner=owner,
        read_only=read_only,
        expires_in_seconds=expires,
    )
    call = AccountCall(
        "POST", "/tokens", body, TokenDocument, lambda service: service.create_token(body)
    )
    document = run_account_call(call, flags)
    _print_secret(
        document, f"Made {document.id} for worker {', '.join(document.worker_ids)}", as_json
    )
    for worker_id in document.unpaired_worker_ids:
        print_notice(f"Warning: no worker {worker_id} is paired; see `workbridge worker list`.")


@token.command()
@_token_argument
@_expires_option
@_secret_json_option
@backend_options
def rotate(token_id: str, expires: float | None, as_json: bool, **flags: Any) -> None:
    """Replace a token's secret, given its id or the token itself. Its work is unaffected."""
    body = TokenRotation(token_id, expires)
    call = AccountCall(
        "POST", "/tokens/rotate", body, TokenDocument, lambda service: service.rotate_token(body)
    )
    document = run_account_call(call, flags)
    _print_secret(document, f"Replaced the secret of {document.id}", as_json)


def _print_secret(document: TokenDocument, notice: str, as_json: bool) -> None:
    if as_json:
        print_json(document)
    else:
        click.echo(document.token)
        print_notice(f"{notice}. It cannot be shown again.")


@token.command("list")
@json_option
@backend_options
def list_tokens(as_json: bool, **flags: Any) -> None:
    """List the tokens, without their secrets."""
    call = AccountCall("GET", "/tokens", None, TokenList, AccountService.list_tokens)
    token_list = run_account_call(call, flags)
    if as_json:
        print_json(token_list)
    elif not token_list.tokens:
        click.echo("No tokens.")
    else:
        header = ["ID", "USER", "WORKER", "OWNER", "ACCESS", "CREATED", "EXPIRES", "LAST USED"]
        print_columns([*header, "NAME"], [*map(_build_token_row, token_list.tokens)])


def _build_token_row(document: TokenDocument) -> list[str]:
    return [
        document.id,
        document.user or "-",
        ",".join(document.worker_ids),
        "yes" if document.owner else "no",
        "read" if document.read_only else "full",
        document.created_at.astimezone().date().isoformat(),
        format_time(document.expires_at),
        format_time(document.last_used_at),
        document.name,
    ]


@token.command()
@_token_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@backend_options
def revoke(token_id: str, as_json: bool, **flags: Any) -> None:
    """Revoke a token, given its id or the token itself.

    Running operations continue. Queued ones are cancelled, unless their user has another token.
    """
    body = TokenSelection(token_id)
    call = AccountCall(
        "POST", "/tokens/revoke", body, RevokedToken, lambda service: service.revoke_token(body)
    )
    revoked = run_account_call(call, flags)
    if as_json:
        print_json(revoked)
    else:
        print_notice(f"Revoked {revoked.id}.")

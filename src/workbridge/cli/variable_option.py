"""An option whose default is an environment variable."""

import click

from workbridge.text_input import unquote_value

WORKER_ID_VARIABLES = ("WORKBRIDGE_WORKER_ID", "LIBRECHAT_CODE_WORKER_ID")


class VariableOption(click.Option):
    """Removes the whitespace and the quotes around its `envvar`, as for every other variable."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        return unquote_value(super().resolve_envvar_value(ctx) or "") or None

"""The plain-text tables of `token`, `user` and `worker`. No cell is truncated."""

from datetime import datetime

import click

from workbridge.cli.messages import escape_control_characters


def format_time(timestamp: datetime | None) -> str:
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M}" if timestamp else "never"


def print_columns(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        line = "  ".join(map(str.ljust, row, widths, strict=True))
        click.echo(escape_control_characters(line.rstrip()))

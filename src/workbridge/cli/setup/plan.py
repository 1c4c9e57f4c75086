"""What `workbridge setup` asks of a client's module, and what that returns."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

SERVER_NAME = "workbridge"
# `workbridge mcp` may wait 30 s for a gateway to start, and a tool call returns within 45 s.
TIMEOUT_SECONDS = 60

type KeyPath = tuple[str, ...]


class ClientSetting(NamedTuple):
    """The `value` that `keys` must have in the file `path`."""

    path: Path
    keys: KeyPath
    value: Any
    is_list_item: bool = False
    """If set, `keys` is a list that must contain `value`."""


@dataclass(frozen=True)
class SetupRequest:
    project: Path | None
    """The directory whose settings are edited, or None for the user's settings."""
    keep_native: bool
    command: list[str]
    """The server's program and arguments, without the directories."""
    directories: list[str]
    """Empty if the server is to serve the directory in which the client works."""
    env: dict[str, str]

    def build_command(self, default_directory: str = ".") -> list[str]:
        return [*self.command, *(self.directories or [default_directory])]

    def build_server_entry(self, default_directory: str = ".") -> dict[str, Any]:
        """Return `command`, `args` and `env`, which most clients name alike."""
        program, *arguments = self.build_command(default_directory)
        return {"command": program, "args": arguments, "env": self.env}


@dataclass
class SetupPlan:
    settings: list[ClientSetting] = field(default_factory=list)
    remaining_tools: str | None = None
    """Which of the client's own tools stay on, and what the user can do about that."""
    notes: list[str] = field(default_factory=list)

    def set_values(self, path: Path, keys: KeyPath, values: dict[str, Any]) -> None:
        """Require `values` in the table `keys`. Other keys, also of nested tables, are kept."""
        for key, value in values.items():
            if isinstance(value, dict):
                self.set_values(path, (*keys, key), value)
            else:
                self.settings.append(ClientSetting(path, (*keys, key), value))

    def add_items(self, path: Path, keys: KeyPath, *items: Any) -> None:
        """Require `items` in the list `keys`."""
        self.settings += [ClientSetting(path, keys, item, is_list_item=True) for item in items]


def get_configured_directory(variable: str, default: Path) -> Path:
    """Return the directory that the environment `variable` names, or `default`."""
    return Path(os.environ.get(variable) or default).absolute()

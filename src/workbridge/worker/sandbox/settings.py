"""The sandbox's settings. A field's name is its flag and its TOML key."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Struct

from workbridge.settings import define_setting


def expand_paths(paths: Iterable[str]) -> list[Path]:
    """Return the absolute form of the values of a path setting."""
    return [Path(os.path.abspath(os.path.expanduser(path))) for path in paths]


class SandboxSettings(Struct, frozen=True, kw_only=True):
    sandbox: Annotated[
        Literal["bubblewrap", "none"],
        define_setting(
            "What confines commands. With `none` they can do all that you can: "
            "choose it only in a disposable VM or container"
        ),
    ] = "bubblewrap"
    network: Annotated[
        Literal["private", "host"],
        define_setting("Give commands a loopback of their own, or this machine's whole network"),
    ] = "private"
    allow_read: Annotated[
        tuple[str, ...],
        define_setting(
            "Let commands read this file or directory, or unmask a secret file", metavar="PATH"
        ),
    ] = ()
    deny_read: Annotated[
        tuple[str, ...],
        define_setting("Mask the matching files, as secret files are by default", metavar="GLOB"),
    ] = ()
    allow_write: Annotated[
        tuple[str, ...],
        define_setting("Let commands change this file or directory", metavar="PATH"),
    ] = ()
    env: Annotated[
        tuple[str, ...],
        define_setting(
            "Give commands this variable. Without a value, they get the worker's",
            metavar="NAME[=VALUE]",
        ),
    ] = ()
    max_memory_mb: Annotated[
        int,
        define_setting(
            "End a command that uses more memory, in MiB. 0 means three quarters of this machine's",
            metavar="MIB",
        ),
    ] = 0
    max_processes: Annotated[
        int,
        define_setting(
            "End a command that has more processes and threads at once",
        ),
    ] = 4096

    @property
    def max_memory(self) -> int:
        """The memory limit of one command, in bytes."""
        physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return self.max_memory_mb << 20 or physical_memory * 3 // 4

    def __post_init__(self) -> None:
        for flag, paths in ("--allow-read", self.allow_read), ("--allow-write", self.allow_write):
            for path in paths:
                if not path or not Path(path).expanduser().exists():
                    raise ValueError(f"{flag}: {path!r} does not exist")
                if str(Path(path).expanduser().resolve()) in ("/", "/dev", "/proc", "/run"):
                    raise ValueError(f"{flag}: the sandbox has its own {path}; name a part of it")
        for pattern in self.deny_read:
            if not pattern.strip("./") or "\0" in pattern or ".." in pattern.split("/"):
                raise ValueError(f"--deny-read: {pattern!r} is not a glob such as '*.sqlite'")
        for variable in self.env:
            name = variable.partition("=")[0]
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in variable:
                raise ValueError(f"--env: {name!r} is not NAME or NAME=VALUE")
        if self.max_memory_mb != 0 and self.max_memory_mb < 32:
            raise ValueError("--max-memory-mb must be 0, or at least 32")
        if self.max_processes < 8:
            raise ValueError("--max-processes must be at least 8")

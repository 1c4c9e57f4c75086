"""Denies connections to the host's Unix sockets, which a read-only mount does not prevent."""

import os
import struct
from contextlib import suppress

from . import linux

_SYS_CREATE_RULESET, _SYS_ADD_RULE, _SYS_RESTRICT_SELF = 444, 445, 446
_CREATE_RULESET_VERSION, _RULE_PATH_BENEATH = 1, 1
_ACCESS_REFER, _ACCESS_RESOLVE_UNIX = 1 << 13, 1 << 16
_RESOLVE_UNIX_ABI = 9  # Linux 7.1


def has_socket_rules() -> bool:
    """Whether this kernel's Landlock can restrict connections by path."""
    with suppress(OSError):
        version = linux.call_system(_SYS_CREATE_RULESET, None, 0, _CREATE_RULESET_VERSION)
        return version >= _RESOLVE_UNIX_ABI
    return False


def restrict_sockets(allowed_paths: list[str]) -> None:
    """Let this process's tree connect only to its own sockets and those at `allowed_paths`.

    A path also allows all that is beneath it, even on other mounts. Afterwards `mount` fails.
    """
    attributes = struct.pack("Q", _ACCESS_REFER | _ACCESS_RESOLVE_UNIX)
    ruleset = linux.call_system(_SYS_CREATE_RULESET, attributes, len(attributes), 0)
    # Without this rule, any ruleset denies moving a file to another directory.
    _add_rule(ruleset, "/", _ACCESS_REFER)
    for path in allowed_paths:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            _add_rule(ruleset, path, _ACCESS_RESOLVE_UNIX)
    linux.call_system(_SYS_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _add_rule(ruleset: int, path: str, access: int) -> None:
    with linux.open_real_path(path) as descriptor:
        rule = struct.pack("=Qi", access, descriptor)
        linux.call_system(_SYS_ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)

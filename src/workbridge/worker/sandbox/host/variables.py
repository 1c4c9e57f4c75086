"""Selects the worker's environment variables that commands inherit, by the kind of their value."""

import ctypes
import os
import re
from functools import cache
from pathlib import Path

from workbridge.worker.sandbox.file_view import FileView, MountAccess
from workbridge.worker.sandbox.host.redaction import is_credential_name, redact_value

_SEARCH_PATHS = re.compile(
    r"(PYTHON|NODE_|CLASS|GEM_|PKG_CONFIG_|CMAKE_PREFIX_|(LD_)?LIBRARY_|C)PATH|PERL5LIB|RUBYLIB"
)
# Search paths, selected versions and package indexes, whatever their values are.
_TOOL_SETTINGS = re.compile(
    rf"{_SEARCH_PATHS.pattern}|\w+ENV_VERSION|(ASDF|MISE)_\w+_VERSION|MISE_ENV|RUSTUP_TOOLCHAIN|GOTOOLCHAIN"
    r"|CONDA_(DEFAULT_ENV|SHLVL)|UV_(PYTHON|PYTHON_PREFERENCE|PROJECT_ENVIRONMENT)"
    r"|(PIP|UV)_(EXTRA_)?INDEX_URL|UV_(DEFAULT_)?INDEX|(?i:p?npm_config_registry)"
    r"|GO(PROXY|PRIVATE|NOSUMDB)"
)
# These describe the owner's session, or make programs run something at their start.
_SESSION_VARIABLES = re.compile(
    r"_|(OLD)?PWD|HOME|SHELL|TE?MP(DIR)?|(BASH_)?ENV|LD_(PRELOAD|AUDIT)|BROWSER|MAIL|\w*ASKPASS"
    r"|XDG_RUNTIME_DIR|(GIT|SSH|SUDO|WORKBRIDGE|CODEAPI|LIBRECHAT|DIRENV|VSCODE)_\w+"
)
# A tool writes where these point. With a read-only value it would fail, unlike with its default.
_OUTPUT_VARIABLES = re.compile(
    r"(?i:.*(cache|store|target|te?mp|log).*)|XDG_\w+_HOME|(CARGO|PNPM|GEM|GRADLE_USER)_HOME|GOPATH"
)
_LOCALE_NAME = re.compile(r"LANG|LC_[A-Z]+")
_LC_CTYPE_MASK = 1


def select_tool_variables(view: FileView | None) -> dict[str, str]:
    """Return the variables that configure toolchains. `view` is None if every path is visible.

    Besides known settings, these are the variables whose values are paths that exist for commands,
    such as `VIRTUAL_ENV` and `CONDA_PREFIX`. Such a value is no secret, whichever tool reads it.
    """
    variables = {}
    for name, value in os.environ.items():
        if _TOOL_SETTINGS.fullmatch(name):
            variables[name] = redact_value(value)
        elif (
            view
            and name.isidentifier()
            and not (_SESSION_VARIABLES.fullmatch(name) or is_credential_name(name))
            and all(_is_usable_path(name, path, view) for path in value.split(os.pathsep))
        ):
            variables[name] = value
    return variables


def list_search_path_entries() -> list[tuple[str, Path]]:
    """Return the name and each existing absolute path of variables such as `PYTHONPATH`."""
    return [
        (name, Path(entry))
        for name in filter(_SEARCH_PATHS.fullmatch, os.environ)
        for entry in os.environ[name].split(os.pathsep)
        if os.path.isabs(entry) and os.path.exists(entry)
    ]


def select_locale_variables() -> dict[str, str]:
    """Return the worker's locale variables, with UTF-8 in place of a locale that is missing."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if _LOCALE_NAME.fullmatch(name) and value and _is_locale_installed(value)
    }
    if variables.get("LANG", "C.UTF-8").lower() in ("c.utf-8", "c.utf8"):
        # That locale differs from the built-in one only in LC_CTYPE, and loading all of it slows
        # every program's start.
        variables.pop("LANG", None)
        variables.setdefault("LC_CTYPE", "C.UTF-8")
    return variables


def _is_usable_path(name: str, text: str, view: FileView) -> bool:
    """Whether `text` is a mounted path, or a directory that commands can create in their HOME."""
    if not os.path.isabs(text) or not os.path.exists(text):
        return False
    path = Path(text)
    access = view.get_access(path.resolve())
    if access is MountAccess.WRITE or (Path.home() in path.parents and path.is_dir()):
        return True
    return access is MountAccess.READ and not _OUTPUT_VARIABLES.fullmatch(name)


@cache
def _is_locale_installed(name: str) -> bool:
    """`locale.setlocale` would change the locale of every thread."""
    libc = ctypes.CDLL(None)
    libc.newlocale.restype = ctypes.c_void_p
    if handle := libc.newlocale(_LC_CTYPE_MASK, os.fsencode(name), None):
        libc.freelocale(ctypes.c_void_p(handle))
    return bool(handle)

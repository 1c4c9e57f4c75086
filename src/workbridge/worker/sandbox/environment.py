"""The environment of commands. `host.variables` selects what they inherit from the worker."""

import os
import pwd
import shutil
from pathlib import Path

from workbridge.worker.sandbox import toolchains
from workbridge.worker.sandbox.file_view import FileView
from workbridge.worker.sandbox.host.variables import select_locale_variables, select_tool_variables
from workbridge.worker.sandbox.interface import SandboxBrokenError
from workbridge.worker.sandbox.settings import SandboxSettings

_INHERITED_NAMES = ("LANGUAGE", "TZ", "LOCALE_ARCHIVE")

NONINTERACTIVE_VARIABLES = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "EDITOR": "false",
    "VISUAL": "false",
    # `true` accepts git's default message: `rebase --continue` works, and an empty one aborts.
    "GIT_EDITOR": "true",
    "GIT_SEQUENCE_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "GH_PROMPT_DISABLED": "1",
    "SSH_ASKPASS_REQUIRE": "never",
    "PIP_NO_INPUT": "1",
    "DEBIAN_FRONTEND": "noninteractive",
}


def find_shell() -> str:
    """Return the path of bash. Raises `SandboxBrokenError`."""
    if shell := shutil.which("bash", path=os.defpath) or shutil.which("bash"):
        return shell
    raise SandboxBrokenError("`bash` is not on the worker's PATH. Install it.")


def get_user_name(user_id: int) -> str:
    try:
        return pwd.getpwuid(user_id).pw_name
    except KeyError:
        return "user"


def build_base_variables(shell: str, run_directory: Path, view: FileView | None) -> dict[str, str]:
    """`shell` is the path of bash, and `run_directory` a path inside the sandbox."""
    return {
        **{name: os.environ[name] for name in _INHERITED_NAMES if name in os.environ},
        **select_locale_variables(),
        **select_tool_variables(view),
        **toolchains.build_manager_variables(),
        **NONINTERACTIVE_VARIABLES,
        "SHELL": shell,
        "PATH": os.pathsep.join(map(str, toolchains.get_search_path())),
        "GIT_CONFIG_SYSTEM": str(run_directory / "gitconfig"),
    }


def build_user_variables(user_id: int, home: Path, tmp: Path) -> dict[str, str]:
    user_name = get_user_name(user_id)
    return {"HOME": str(home), "TMPDIR": str(tmp), "USER": user_name, "LOGNAME": user_name}


def resolve_env_setting(settings: SandboxSettings) -> dict[str, str]:
    """Return the variables of `--env`. A name without a value takes the worker's, if it has one."""
    variables = {}
    for entry in settings.env:
        name, has_value, value = entry.partition("=")
        if has_value or name in os.environ:
            variables[name] = value if has_value else os.environ[name]
    return variables

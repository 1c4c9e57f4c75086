"""Finds the owner's toolchains, and the worker's own Python, so that commands can run them.

A tool's directory often contains credentials too (~/.cargo, ~/.local/share), so only the
subdirectories that contain programs and libraries are mounted.
"""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from workbridge.worker.sandbox.file_view import FileView, MountAccess, list_lineage
from workbridge.worker.sandbox.host.config_files import get_xdg_directory


class _VersionManager(NamedTuple):
    variable: str
    """The environment variable that overrides `default_directory`."""
    default_directory: str
    subdirectories: tuple[str, ...] = ("",)
    """What to mount. The default is the whole directory."""
    exports_variable: bool = True
    """False if the tool must write to the directory, so that commands need their own."""


# Those that no entry of PATH reveals. `_list_installation_paths` recognizes others by their layout.
_VERSION_MANAGERS = (
    _VersionManager("PYENV_ROOT", ".pyenv"),
    _VersionManager("RBENV_ROOT", ".rbenv"),
    _VersionManager("RUSTUP_HOME", ".rustup"),
    _VersionManager("VOLTA_HOME", ".volta", ("bin", "tools")),
    _VersionManager("ASDF_DATA_DIR", ".asdf"),
    _VersionManager("MISE_DATA_DIR", ".local/share/mise", ("installs", "shims", "plugins")),
    _VersionManager("MISE_STATE_DIR", ".local/state/mise", ("trusted-configs",), False),
    _VersionManager("NVM_DIR", ".nvm", ("versions", "alias", "nvm.sh", "nvm-exec")),
    _VersionManager("FNM_DIR", ".local/share/fnm", ("node-versions", "aliases")),
    _VersionManager("SDKMAN_DIR", ".sdkman", ("candidates",), exports_variable=False),
    _VersionManager("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python"),
    _VersionManager("PLAYWRIGHT_BROWSERS_PATH", ".cache/ms-playwright"),
    _VersionManager("PUPPETEER_CACHE_DIR", ".cache/puppeteer"),
    _VersionManager(
        "HOMEBREW_PREFIX",
        "/home/linuxbrew/.linuxbrew",
        ("Cellar", "opt", "lib"),
        exports_variable=False,
    ),
    _VersionManager("CONDA_PREFIX", ""),
    _VersionManager("JAVA_HOME", ""),
    _VersionManager("GOROOT", ""),
)
_VERSION_DIRECTORIES = ("versions", "node-versions", "toolchains", "installs", "candidates", "envs")
_BIN_SIBLINGS = (
    *("lib", "lib64", "libexec", "include", "pyvenv.cfg", "conf", "ssl/cacert.pem"),
    *(*_VERSION_DIRECTORIES, "version", "settings.toml", "global"),
)
# Tools install into these directories of HOME, so commands must be able to add entries.
_INSTALLATION_TARGETS = (
    *(".local/bin", ".cargo/bin", "go/bin", ".local/lib", ".local/lib/python*"),
    *(".local/lib/python*/site-packages", ".cache/puppeteer/*"),
)
_VERSION_TARGETS = (
    *_VERSION_DIRECTORIES,
    "installs/*",
    "versions/node",
    "trusted-configs",
)
_XDG_DEFAULTS = {
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "XDG_CACHE_HOME": ".cache",
}
_CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")


def get_interpreter() -> Path:
    """Return the Python that runs inside sandboxes: the base of the worker's virtual environment.

    `sys.executable` is not enough. In an environment made with `--copies` it is a copy, which finds
    the standard library only through files that the sandbox does not mount.
    """
    return Path(sys._base_executable).resolve()  # type: ignore[attr-defined]


def list_interpreter_paths() -> list[Path]:
    """Return the executable of `get_interpreter`, and the directories of its libraries."""
    prefixes = {Path(sys.base_prefix), Path(sys.base_exec_prefix)}
    libraries = [prefix / name for prefix in prefixes for name in {"lib", sys.platlibdir}]
    return [get_interpreter(), *(path.resolve() for path in libraries)]


def get_search_path() -> list[Path]:
    """Return the absolute directories of the worker's PATH, without duplicates."""
    entries = filter(os.path.isabs, dict.fromkeys(os.get_exec_path()))
    if "microsoft" in os.uname().release:  # WSL appends Windows' PATH, which no sandbox can run
        return [Path(entry) for entry in entries if not re.match("/mnt/[a-z]/", entry)]
    return list(map(Path, entries))


def build_manager_variables() -> dict[str, str]:
    """Return the variables by which version managers find the directories that are mounted."""
    return {
        manager.variable: str(directory)
        for manager, directory in _find_version_managers()
        if manager.exports_variable
    }


def add_toolchains(view: FileView) -> None:
    """Make toolchains readable in `view`, except at paths that a command could have written."""
    home = Path.home().resolve()
    paths = list(home.glob(".local/lib/python*/site-packages"))
    targets = [path for pattern in _INSTALLATION_TARGETS for path in home.glob(pattern)]
    for manager, directory in _find_version_managers():
        paths += [directory / name for name in manager.subdirectories]
        if manager.default_directory:
            targets.append(directory)
            targets += [path for pattern in _VERSION_TARGETS for path in directory.glob(pattern)]
            if "shims" in manager.subdirectories:  # mise fails to install unless it can add one
                targets.append(directory / "shims")
    view.merged_directories.update(path.resolve() for path in targets if path.is_dir())
    for manager in _VERSION_MANAGERS:
        if manager.default_directory:
            view.watch_path(_get_manager_directory(manager))
    for path in view.merged_directories:
        if not view.is_tainted(path):
            view.watch_path(path, includes_entries=True)
    for directory in get_search_path():
        if view.is_tainted(directory) or view.is_tainted(directory.resolve()):
            continue
        paths += _list_installation_paths(directory)
        if directory.name not in ("bin", "sbin", "condabin", "shims") and home in directory.parents:
            # It is also a tool's data directory, as PNPM_HOME is.
            view.merged_directories.add(directory.resolve())
        if view.get_access(directory.resolve()) is MountAccess.HIDDEN:
            view.watch_path(directory, includes_entries=True)
            for program in _list_linked_programs(directory):
                paths += [program, *_list_program_dependencies(program.resolve())]
    paths = list(dict.fromkeys(paths))
    for path in paths:
        view.watch_path(path)
    real_paths = {path: path.resolve() for path in filter(os.path.exists, paths)}
    for path, real_path in real_paths.items():
        if real_path not in list_lineage(home) and not view.is_tainted(real_path):
            view.add_paths([path])
            if os.path.isdir(real_path):
                view.toolchain_directories.add(real_path)


def build_chromium_wrappers() -> dict[str, bytes]:
    """Return scripts that pass `--no-sandbox`, without which Chromium needs a user namespace."""
    return {
        f"bin/{name}": os.fsencode(f'#!/bin/sh\nexec {shlex.quote(program)} --no-sandbox "$@"\n')
        for name in _CHROMIUM_NAMES
        if (program := shutil.which(name))
    }


def _find_version_managers() -> Iterator[tuple[_VersionManager, Path]]:
    for manager in _VERSION_MANAGERS:
        if manager.default_directory or os.environ.get(manager.variable):
            directory = _get_manager_directory(manager)
            if os.path.isdir(directory):
                yield manager, directory


def _get_manager_directory(manager: _VersionManager) -> Path:
    if directory := os.environ.get(manager.variable):
        return Path.home() / directory
    for variable, default in _XDG_DEFAULTS.items():
        if manager.default_directory.startswith(default):
            name = Path(manager.default_directory).relative_to(default)
            return get_xdg_directory(variable, default) / name
    return Path.home() / manager.default_directory


def _list_installation_paths(bin_directory: Path) -> list[Path]:
    """Return `bin_directory`, and the sibling paths from which its programs load files."""
    prefix = bin_directory.parent
    if prefix == Path.home():
        return [bin_directory]
    if os.path.isdir(prefix / "conda-meta"):
        # An environment is self-contained, but `conda` itself is in the base environment.
        base = prefix.parent.parent
        return [prefix, base] if os.path.isdir(base / "conda-meta") else [prefix]
    if bin_directory.name == "shims":
        names = ["shims", "bin", "plugins", "tools", "py", "self", *_BIN_SIBLINGS]
        return [prefix / name for name in names]
    if bin_directory.name not in ("bin", "sbin", "condabin"):
        return [bin_directory]
    names = [*_BIN_SIBLINGS] if prefix == Path.home() / ".local" else [*_BIN_SIBLINGS, "share"]
    if os.path.exists(prefix / "pkg/tool"):  # Go
        names += ["pkg", "src", "go.env", "VERSION"]
    paths = [bin_directory, *(prefix / name for name in names)]
    if os.path.exists(prefix / "pyvenv.cfg"):  # a virtual environment needs its base Python
        python = bin_directory / "python"
        paths += [python, python.resolve().parent.parent / "lib"]
    return paths


def _list_linked_programs(directory: Path) -> list[Path]:
    """Return the executables in `directory` that are symlinks into another directory."""
    try:
        return [
            Path(entry)
            for entry in os.scandir(directory)
            if entry.is_symlink()
            and "/" in os.readlink(entry)
            and entry.is_file()
            and os.access(entry, os.X_OK)
        ]
    except OSError:
        return []


def _list_program_dependencies(program: Path) -> list[Path]:
    """Return the installation of a `program` that pipx or `npm -g` has linked onto PATH."""
    if node_modules := [parent for parent in program.parents if parent.name == "node_modules"]:
        return [node_modules[-1]]
    return _list_installation_paths(program.parent) if program.parent.name == "bin" else []

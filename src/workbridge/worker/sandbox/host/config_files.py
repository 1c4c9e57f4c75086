"""Copies the owner's settings for package managers and version managers, without credentials."""

import os
import re
from pathlib import Path

from workbridge.worker.sandbox.file_view import FileView
from workbridge.worker.sandbox.host.redaction import redact_file

_HOME_FILES = (
    *(".npmrc", ".yarnrc", ".yarnrc.yml", ".bunfig.toml", ".pip/pip.conf", ".gemrc"),
    *(".condarc", ".mambarc", ".conda/environments.txt", ".cargo/config.toml", ".m2/settings.xml"),
    *(".tool-versions", ".asdfrc", ".mise.toml", ".prototools"),
    *(".nvmrc", ".node-version", ".python-version", ".ruby-version", ".java-version"),
)
_XDG_CONFIG_FILES = (
    *("pip/pip.conf", "uv/uv.toml", "uv/.python-version", "pypoetry/config.toml", "go/env"),
    *("mise/config.toml", "mise/settings.toml", "pnpm/rc", "pnpm/config.yaml"),
)
_PNPM_STORE = re.compile(rb'^\s*"?storeDir"?:\s*"?(/[^"\n]+)/v\d+"?,?$', re.MULTILINE)
_MAX_PNPM_MANIFEST_BYTES = 4 << 20


def get_xdg_directory(variable: str, default: str) -> Path:
    """Return the owner's directory for the XDG `variable`. `default` is relative to HOME."""
    return Path.home() / (os.environ.get(variable) or default)


def build_config_files(view: FileView, pnpm_store: Path) -> dict[str, bytes | None]:
    """Return `PrivateDirectorySetup.files` for HOME. `pnpm_store` is from `find_pnpm_store`."""
    home, config_home = Path.home(), get_xdg_directory("XDG_CONFIG_HOME", ".config")
    # Commands inherit XDG_CONFIG_HOME only if it is under HOME.
    prefix = config_home.relative_to(home) if home in config_home.parents else Path(".config")
    sources = {name: home / name for name in _HOME_FILES}
    sources |= {str(prefix / name): config_home / name for name in _XDG_CONFIG_FILES}
    files = {name: _read_redacted(path, view) for name, path in sources.items()}
    # Before version 11, pnpm's only variable for this is one about which npm warns.
    pnpm_rc = str(prefix / "pnpm/rc")
    files[pnpm_rc] = (files[pnpm_rc] or b"") + b"\nstore-dir=" + os.fsencode(pnpm_store) + b"\n"
    return files


def find_pnpm_store(root: Path) -> Path:
    """Return the path of the store with which the owner's pnpm installs packages in `root`.

    pnpm recreates `node_modules` if the store's path changes, and by default chooses a store on the
    project's mount. A command may have written the result, so never mount the host's directory.
    """
    try:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(root / "node_modules/.modules.yaml", flags), "rb") as manifest:
            if match := _PNPM_STORE.search(manifest.read(_MAX_PNPM_MANIFEST_BYTES) or b""):
                store = Path(os.path.normpath(os.fsdecode(match[1])))
                if str(store).isprintable():
                    return store
    except OSError:
        pass
    default_home = get_xdg_directory("XDG_DATA_HOME", ".local/share") / "pnpm"
    return Path(os.environ.get("PNPM_HOME") or default_home) / "store"


def _read_redacted(path: Path, view: FileView) -> bytes | None:
    if not os.path.isfile(path) or view.is_tainted(path.resolve()):
        return None
    try:
        return redact_file(path.name, path.read_bytes())
    except OSError, ValueError:  # the owner's tool cannot use it either
        return None

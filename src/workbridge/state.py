"""The state directory, and the files through which local clients find a local gateway."""

import os
from pathlib import Path

lazy import platformdirs

lazy from workbridge.limits.disk_reserve import StateReserve

DEFAULT_PORT = 8750
# Set in the environment of an `up` that `workbridge mcp` starts, to a digest of its flags.
STARTED_BY_MCP_VARIABLE = "WORKBRIDGE_STARTED_BY_MCP"
_MARKER_NAME = "marker"

# The last is current. While it is open, no other file can get its inode number.
_marker_descriptors: list[int] = []


class SetupError(Exception):
    """A gateway or worker cannot run with its configuration. The message says what to change."""


def get_state_directory() -> Path:
    if configured_path := os.environ.get("WORKBRIDGE_STATE_DIR"):
        return Path(configured_path).expanduser().resolve()
    return platformdirs.user_state_path("workbridge").resolve()


def get_default_settings_file() -> Path:
    """The TOML file that is read unless `--config` names another. It need not exist."""
    return platformdirs.user_config_path("workbridge").absolute() / "settings.toml"


def get_url_file() -> Path:
    """The file with the `/v1` URL of the gateway last started from this state directory."""
    return get_state_directory() / "url"


def get_token_file() -> Path:
    """The file with the owner's token, if `up` generated it."""
    return get_state_directory() / "token"


def get_up_file() -> Path:
    """The JSON file with the `pid`, `workspaces` and `settings` of the last `up`."""
    return get_state_directory() / "up.json"


def get_librechat_settings_file() -> Path:
    """The TOML file with the gateway settings that `librechat-config` generated."""
    return get_state_directory() / "librechat.toml"


def release_reserve_if_full() -> None:
    """Call it before creating files without which a full disk could not be freed."""
    StateReserve(get_state_directory()).release_if_full()


def watch_state_directory() -> None:
    """Make `is_state_directory_lost` refer to the state directory as it is now."""
    marker_path = make_private_directory(get_state_directory()) / _MARKER_NAME
    _marker_descriptors.append(os.open(marker_path, os.O_RDONLY | os.O_CREAT, 0o600))


def is_state_directory_lost() -> bool:
    """Whether it was deleted, emptied or replaced since `watch_state_directory`."""
    if not _marker_descriptors:
        return False
    try:
        status = (get_state_directory() / _MARKER_NAME).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return not os.path.samestat(status, os.fstat(_marker_descriptors[-1]))


def make_private_directory(path: Path) -> Path:
    """Create `path` inside the state directory, both with mode 0700, and return it."""
    release_reserve_if_full()
    get_state_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    get_state_directory().chmod(0o700)
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def write_private_file(path: Path, text: str) -> None:
    """Replace `path` atomically with a synced file of mode 0600 that contains `text`."""
    make_private_directory(path.parent)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)

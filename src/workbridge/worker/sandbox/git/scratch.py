"""Runs git outside the sandbox on a repository's data, without its config and hooks."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from workbridge.worker.sandbox.git import config
from workbridge.worker.sandbox.git.layout import read_small_file

_FORMAT_KEYS = ("extensions.objectformat", "extensions.refstorage")
_FORMAT_VALUES = ("sha1", "sha256", "files", "reftable")
_TIMEOUT_SECONDS = 10


@contextmanager
def open_scratch_repository(common_directory: Path) -> Iterator[dict[str, str]]:
    """Yield the environment of a temporary repository with the refs and objects of another."""
    entries = config.parse_config(read_small_file(common_directory / "config") or b"") or []
    formats = [
        entry for entry in entries if entry[0] in _FORMAT_KEYS and entry[1] in _FORMAT_VALUES
    ]
    with tempfile.TemporaryDirectory(prefix="workbridge-git-") as directory:
        Path(directory, "HEAD").write_text("ref: refs/heads/main\n")
        Path(directory, "config").write_bytes(
            config.format_config([("core.repositoryformatversion", "1"), *formats])
        )
        shared_indexes = [path.name for path in common_directory.glob("sharedindex.*")]
        for name in "objects", "refs", "packed-refs", "reftable", *shared_indexes:
            if not (common_directory / name).is_fifo():  # Git would block on it.
                Path(directory, name).symlink_to(common_directory / name)
        yield {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": directory,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_NO_REPLACE_OBJECTS": "1",
        }


def run_git(environment: Mapping[str, str], *arguments: str, stdin: bytes = b"") -> bytes | None:
    """Return git's stdout, or None if git is not installed, fails or times out."""
    try:
        result = subprocess.run(
            ["git", *arguments],
            input=stdin,
            capture_output=True,
            env=environment,
            cwd="/",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired, FileNotFoundError, PermissionError:
        return None
    return result.stdout if result.returncode == 0 else None

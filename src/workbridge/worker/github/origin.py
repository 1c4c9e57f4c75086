"""A workspace's `origin` remote: the only repository in scope when `--github-repo` is not set.

An agent may be able to write that remote, in a directory that is not a repository yet or by
defeating the guard on `.git/config`. So it is read once, before the workspace is first served with
GitHub access, and pinned in the state directory. Restarts and reloads use the pinned value.
"""

import hashlib
import logging
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from workbridge import logs
from workbridge.state import get_state_directory, write_private_file

_GIT_TIMEOUT_S = 5
_REMOTE_URL = re.compile(
    r"(?:(?:https?|ssh|git)://)?(?:[^/]*@)?(?P<host>[\w.-]+)(?::[0-9]+/|:/?|/)"
    r"(?P<repository>[\w-]+/[\w.-]+?)(?:\.git)?/?",
    re.ASCII,
)


class Origin(NamedTuple):
    root: Path
    pin_path: Path
    remote: str
    """Lowercase `host/owner/name`, or empty if the workspace has no such remote."""
    is_pinned: bool


def read_origin(root: Path, git_directory: Path) -> Origin:
    """Return the pinned origin of `root`, or else its current one. Raises ValueError."""
    pin_path = get_state_directory() / "github" / hashlib.sha256(os.fsencode(root)).hexdigest()[:32]
    try:
        if pin_path.exists():
            return Origin(root, pin_path, pin_path.read_text(), is_pinned=True)
        remote = _read_remote(root, git_directory).lower()
        return Origin(root, pin_path, remote, is_pinned=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ValueError(f"Cannot read the remote of {root} ({error}); use --github-repo") from None


def pin_origin(origin: Origin, host: str) -> frozenset[str]:
    """Store `origin`, and return its `owner/name` if it is on `host`. Never raises.

    An origin that cannot be stored grants nothing, because a restart would read the remote again.
    """
    origin_host, _, repository = origin.remote.partition("/")
    repositories = frozenset([repository] if origin_host == host else [])
    fields = {"workspace": origin.root, "kept_in": origin.pin_path}
    if not origin.is_pinned:
        try:
            write_private_file(origin.pin_path, origin.remote)
        except OSError as error:
            logs.log_event(
                "github_origin", logging.WARNING, repository="none", cause=error, **fields
            )
            return frozenset()
    logs.log_event(
        "github_origin", logging.INFO, repository=repository if repositories else "none", **fields
    )
    return repositories


def find_github_repository(root: Path) -> str | None:
    """Return `owner/name` if the current origin of `root` is on github.com. It grants nothing."""
    if not os.path.exists(root / ".git"):
        return None
    try:
        # Only the system's git, because PATH may include a directory inside a workspace.
        host, _, repository = _read_remote(root, Path("/usr/bin")).partition("/")
    except OSError, subprocess.TimeoutExpired:
        return None
    return repository if host.lower() in ("github.com", "ssh.github.com") else None


def _read_remote(root: Path, git_directory: Path) -> str:
    # `git config` runs no program that the repository's configuration names.
    result = subprocess.run(
        ["git", "-c", "safe.directory=*", "-C", root, "config", "--local", "remote.origin.url"],
        env={
            "PATH": f"{git_directory}{os.pathsep}{os.defpath}",
            "GIT_CEILING_DIRECTORIES": str(root.parent),
        },
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_GIT_TIMEOUT_S,
    )
    match = _REMOTE_URL.fullmatch(result.stdout.decode(errors="replace").strip())
    return f"{match['host']}/{match['repository']}" if match else ""

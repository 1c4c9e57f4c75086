"""Finds the credentials that the owner keeps inside the installation of a tool."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from workbridge.worker.sandbox.host.redaction import redact_file

# These hold the files of packages, and too many to examine whenever a sandbox starts.
_PACKAGE_DIRECTORIES = frozenset(
    {"lib", "lib64", "include", "node_modules", "site-packages", "pkg", "pkgs", "src", "test"}
    | {"doc", "docs", "man", "locale", "terminfo", "zoneinfo", "icons", "fonts", "legal", ".git"}
    | {"conda-meta", "python-build", "ruby-build", "node-build", "sysroot", "completions", "store"}
    | {"shims", "bin"}  # a `bin` that is on PATH is examined
)
_DISTRIBUTION_DIRECTORIES = re.compile(r"/(usr(?!/local/)|nix|gnu|snap)/")
_MAX_DEPTH = 5
_CONFIG_DIRECTORIES = ("conf", "config", "etc")
_CONFIG_SUFFIXES = (".xml", ".json", ".properties", ".ini", ".cfg", ".conf", ".yaml", ".yml")
_MAX_CONFIG_BYTES = 256 << 10
_CREDENTIAL_FILE = re.compile(r"\.?(npmrc|netrc|pypirc|env|token|credentials(\.\w+)?|auth\.json)")
_READ_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH


def find_private_files(directories: Iterable[Path]) -> dict[Path, bytes | None]:
    """Map each path to hide to None, and each settings file with a credential to a redacted copy.

    A path is hidden if it has the name of a credentials file, or if fewer users may read it than
    may read its directory. Comparing the two keeps an installation made with umask 077 usable.
    """
    roots = {
        str(directory)
        for directory in directories
        if not _DISTRIBUTION_DIRECTORIES.match(f"{directory}/")
        and (directory.name == "bin" or directory.name not in _PACKAGE_DIRECTORIES)
    }
    # All of /opt is mounted, and it may be large, so only its first levels are examined.
    first_depths = dict.fromkeys(roots, 1) | {"/opt": _MAX_DEPTH - 1}
    return dict(
        item for root, depth in first_depths.items() for item in _scan_directory(root, depth, roots)
    )


def _scan_directory(
    directory: str, depth: int, roots: set[str]
) -> Iterator[tuple[Path, bytes | None]]:
    """Skips the subdirectories in `roots`, which get a scan of their own."""
    try:
        directory_mode = os.stat(directory).st_mode
        entries = list(os.scandir(directory))
    except OSError:
        return
    directory_name = os.path.basename(directory)
    for entry in entries:
        with suppress(OSError, ValueError):
            if entry.is_symlink():
                continue
            status = entry.stat()
            is_private = directory_mode & _READ_BY_OTHERS & ~status.st_mode
            if stat.S_ISDIR(status.st_mode):
                if is_private:
                    yield Path(entry.path), None
                elif (
                    depth < _MAX_DEPTH
                    and entry.name not in _PACKAGE_DIRECTORIES
                    and entry.path not in roots
                ):
                    yield from _scan_directory(entry.path, depth + 1, roots)
            elif stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IXUSR:
                continue  # a program
            elif is_private or _CREDENTIAL_FILE.fullmatch(entry.name):
                yield Path(entry.path), None
            elif (
                (directory_name in _CONFIG_DIRECTORIES and entry.name.endswith(_CONFIG_SUFFIXES))
                or entry.name in (".condarc", ".mambarc", "pip.conf", "config.toml")
            ) and (stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_CONFIG_BYTES):
                content = Path(entry.path).read_bytes()
                if (redacted := redact_file(entry.name, content)) != content:
                    yield Path(entry.path), redacted

"""Decides from names and from git's files which of the owner's files are secrets."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from workbridge.protocol.errors import Failure
from workbridge.worker.files.safe_open import Directory
from workbridge.worker.history.checkout.git_files import parse_index
from workbridge.worker.sandbox.git.layout import find_git_directory, is_linked_git_directory

_ENV_NAME = re.compile(r"\.env([.~_-].*)?|.+\.env|\.dev\.vars", re.IGNORECASE | re.DOTALL)
_OTHER_SECRET_NAME = re.compile(
    r".*\.(pem|key|p12|pfx|ppk|jks|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|[._](netrc|pgpass|pypirc|npmrc|envrc|git-credentials)"
    r"|(.*[._-])?(credentials?|secrets?|service[_-]?account)([._-].*)?\.(json|ya?ml|toml)",
    re.IGNORECASE | re.DOTALL,
)
_TEMPLATE_NAME = re.compile(r"[._-](example|sample|template|dist|defaults?)\b", re.IGNORECASE)
# A quoted value may span lines, and a line of base64 may end with `=`.
_ENV_ASSIGNMENT = re.compile(
    rb"""^[ \t]*(?:export[ \t]+)?(?:([A-Za-z_][\w.]*)[ \t]*=(?!=|\r?$)|([A-Z_]+)=)[ \t]*"""
    rb"""(?:"(?:[^"\\]|\\[\s\S])*"|'[^']*'|.*)""",
    re.MULTILINE,
)
_MAX_ENV_BYTES = 256 << 10
_MAX_INDEX_BYTES = 256 << 20
_GIT_TIMEOUT_SECONDS = 10


def has_secret_name(name: str) -> bool:
    is_match = _ENV_NAME.fullmatch(name) or _OTHER_SECRET_NAME.fullmatch(name)
    return bool(is_match) and not _TEMPLATE_NAME.search(name)


def select_secrets(paths: Iterable[Path], created_paths: Collection[Path]) -> set[Path]:
    """Return those of the absolute `paths`, which have secret names, that are secrets.

    These are the untracked files that git ignores, and every untracked `.env`. An operation may
    have added any of `created_paths` to the index, so that alone does not exempt them.
    """
    paths_by_repository: dict[Path | None, list[Path]] = defaultdict(list)
    for path in paths:
        repositories = (parent for parent in path.parents if os.path.lexists(parent / ".git"))
        paths_by_repository[next(repositories, None)].append(path)
    secrets = set(paths_by_repository.pop(None, ()))
    for repository, candidates in paths_by_repository.items():
        assert repository
        git_directory = find_git_directory(repository)
        tracked_names = _read_tracked_names(git_directory)
        names = {os.fsencode(path.relative_to(repository)): path for path in candidates}
        ignored_names = _select_ignored(repository, git_directory, names)
        for name, path in names.items():
            if name in tracked_names:
                is_secret = name in ignored_names and path in created_paths
            else:
                is_secret = name in ignored_names or bool(_ENV_NAME.fullmatch(path.name))
            if is_secret:
                secrets.add(path)
    return secrets


def build_mask(path: Path) -> bytes:
    """Return the text that commands read in place of the file at the absolute `path`."""
    lines = [b"Workbridge has masked this file. Its owner can show it to agents with:"]
    lines += os.fsencode(f"  workbridge allow {shlex.quote(str(path))}").splitlines()
    if _ENV_NAME.fullmatch(path.name):
        matches = _ENV_ASSIGNMENT.finditer(_read_file(path, _MAX_ENV_BYTES))
        if names := [b"  " + (match[1] or match[2]) for match in matches]:
            lines += [b"It sets these variables:", *names]
    return b"".join(b"# %b\n" % line for line in lines)


def _read_file(path: Path, max_bytes: int) -> bytes:
    """Return the start of a regular file, or nothing if `path` has a symlink or is unreadable."""
    try:
        with Directory.open_root(path.parent) as parent, parent.open_file(path.name) as file:
            return file.read(min(max_bytes, os.fstat(file.fileno()).st_size)) or b""
    except OSError, Failure:
        return b""


def _read_tracked_names(git_directory: Path) -> set[bytes]:
    names: set[bytes] = set()
    for path in git_directory / "index", *git_directory.glob("sharedindex.*"):
        if index := parse_index(_read_file(path, _MAX_INDEX_BYTES)):
            names.update(name for name, _ in index.iterate_entries())
    return names


def _select_ignored(repository: Path, git_directory: Path, names: Collection[bytes]) -> set[bytes]:
    """Return the `names` that git ignores, or all of them if git cannot tell.

    Git gets an empty git directory, because the repository's config can name programs.
    """
    directories = {*(repository / os.fsdecode(name)).parents for name in names}
    if any((path / ".gitignore").is_fifo() for path in directories - set(repository.parents)):
        return set(names)  # Git would block on it.
    if is_linked_git_directory(git_directory):
        git_directory = git_directory.parent.parent
    with tempfile.TemporaryDirectory(prefix="workbridge-") as directory:
        for name in "objects", "refs", "info":
            Path(directory, name).mkdir()
        Path(directory, "HEAD").write_text("ref: refs/heads/main\n")
        exclude_rules = _read_file(git_directory / "info/exclude", _MAX_ENV_BYTES)
        Path(directory, "info/exclude").write_bytes(exclude_rules)
        arguments = [shutil.which("git") or "git", f"--git-dir={directory}", "--work-tree=."]
        try:
            process = subprocess.run(
                [*arguments, "check-ignore", "--no-index", "--stdin", "-z"],
                input=b"".join(b"./%b\0" % name for name in names),
                capture_output=True,
                cwd=repository,
                timeout=_GIT_TIMEOUT_SECONDS,
            )
        except OSError, subprocess.TimeoutExpired:
            return set(names)
    if process.returncode not in (0, 1):
        return set(names)
    return {name.removeprefix(b"./") for name in process.stdout.split(b"\0")}

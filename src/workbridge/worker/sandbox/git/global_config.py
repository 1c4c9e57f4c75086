"""Builds a sandbox's system-level git config from the owner's global one."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from workbridge.worker.sandbox.git import config
from workbridge.worker.sandbox.git.config import ConfigEntry
from workbridge.worker.sandbox.git.layout import read_small_file
from workbridge.worker.workdir import Workdir

_DEFAULT_ENTRIES = (
    ("include.path", "/etc/gitconfig"),
    ("safe.directory", "*"),
    ("push.default", "current"),
    # Background processes are killed when a command ends, and would leave stale lock files.
    ("gc.autoDetach", "false"),
    ("maintenance.autoDetach", "false"),
)
# Not inherited: keys that can hold a credential, or that name an interactive program.
_INHERITED_KEYS = re.compile(
    r"(user|author|committer)\.(name|email|useconfigonly)|init\.default(branch|refformat)"
    r"|core\.(autocrlf|eol|safecrlf|whitespace|quotepath|abbrev|comment(char|string)|hookspath)"
    r"|(advice|alias|am|apply|blame|branch|checkout|commit|fetch|grep|log|pretty|pull|push|rebase"
    r"|rerere|stash|status|submodule|tag)\.[^.]+|filter\.lfs\..+|gpg\.format"
    r"|diff\.(?!external|tool|guitool)[^.]+|diff\..+\.(xfuncname|wordregex)"
    r"|merge\.(?!tool|guitool)[^.]+|merge\..+\.driver|protocol\.file\.allow"
)
# Keys whose value is a file, which the sandbox gets a copy of, and the default of each.
_FILE_KEYS = {
    "core.excludesfile": "ignore",
    "core.attributesfile": "attributes",
    "commit.template": "",
}
_SIGNING_KEYS = ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated")
_SIGNING_PROGRAMS = {"openpgp": "gpg", "ssh": "ssh-keygen", "x509": "gpgsm"}
# Older versions of git discard this program's stderr, so it writes to git's own.
_SIGNING_SCRIPT = """#!/bin/sh
case " $* " in *" -bsau "* | *" -Y sign "*)
    message="workbridge: the owner's git config requires signing, but the signing key is not \\
available in the sandbox. To commit without a signature, pass --no-gpg-sign."
    echo "$message" >>/proc/$PPID/fd/2 || echo "$message" >&2
    exit 1
esac
exec {program} "$@"
"""

# Environment for lanes; it overrides the repository's config. A lane cannot see the other
# worktrees, so its garbage collection would try to prune them.
NO_MAINTENANCE_ENVIRONMENT = {
    "GIT_CONFIG_COUNT": "2",
    "GIT_CONFIG_KEY_0": "gc.auto",
    "GIT_CONFIG_VALUE_0": "0",
    "GIT_CONFIG_KEY_1": "maintenance.auto",
    "GIT_CONFIG_VALUE_1": "false",
}


def list_config_files() -> list[Path]:
    """Return the paths of the owner's global config files, in git's order. They need not exist."""
    if path := os.environ.get("GIT_CONFIG_GLOBAL"):
        return [Path(path).absolute()]
    return [_get_config_directory() / "config", Path.home() / ".gitconfig"]


def list_hook_directories() -> list[Path]:
    """Return the absolute directories that `core.hooksPath` names, under any condition."""
    paths = [
        Path(os.path.expanduser(value))
        for path in list_config_files()
        for key, value in _iterate_entries(path, 0)
        if key == "core.hookspath"
    ]
    home = Path.home().resolve()
    return [p for p in paths if p.is_absolute() and not home.is_relative_to(os.path.realpath(p))]


def read_owner_ignore_rules() -> bytes:
    """Return the content of the owner's global ignore file, which is empty if there is none."""
    listing = config.run_git("config", "--global", "--includes", "--path", "core.excludesfile")
    path = (
        Path(os.fsdecode(listing.rstrip(b"\n"))) if listing else _get_config_directory() / "ignore"
    )
    return _read_file(path)


def build_git_files(
    workdir: Workdir, run_directory: Path, extra_entries: Iterable[ConfigEntry]
) -> dict[str, bytes]:
    """Return the git files of a sandbox's `run_directory`, by name.

    `gitconfig` replaces the system config, and ends with `extra_entries`. It keeps the conditions
    of the owner's includes, so that each repository gets the settings that it has outside.
    """
    contents: dict[str, bytes] = {}
    source_files = _list_active_files(workdir.source_checkout) if workdir.source_checkout else set()

    def add_file(content: bytes, directory: str = "git") -> str:
        contents[name := f"{directory}/workbridge-git-{len(contents)}"] = content
        return str(run_directory / name)

    def translate_file(path: Path, depth: int) -> Iterator[ConfigEntry]:
        for key, value in config.parse_config(_read_file(path)) or ():
            if config.is_include_key(key) and depth < config.MAX_INCLUDE_DEPTH:
                included_path = path.parent / os.path.expanduser(value)
                copy = add_file(
                    config.format_config(list(translate_file(included_path, depth + 1)))
                )
                yield _expand_condition(key, path.parent), copy
                if os.path.realpath(included_path) in source_files:
                    yield f"includeif.gitdir:{workdir.root}/.path", copy
            elif key in _FILE_KEYS:
                file_path = Path(os.path.expanduser(value))
                is_outside = file_path.is_absolute() and not file_path.is_relative_to(workdir.root)
                yield key, add_file(_read_file(file_path)) if is_outside else value
            elif _INHERITED_KEYS.fullmatch(key) and not (
                key.startswith("alias.") and value.startswith("!")
            ):
                yield key, os.path.expanduser(value) if key == "core.hookspath" else value
                if key in _SIGNING_KEYS and value.lower() in ("true", "yes", "on", "1"):
                    yield "user.signingkey", "unavailable"
                    for name, program in _SIGNING_PROGRAMS.items():
                        script = _SIGNING_SCRIPT.format(program=shutil.which(program) or program)
                        yield f"gpg.{name}.program", add_file(script.encode(), "bin")

    entries: list[ConfigEntry] = list(_DEFAULT_ENTRIES)
    for key, default_name in _FILE_KEYS.items():
        if default_name and (content := _read_file(_get_config_directory() / default_name)):
            entries.append((key, add_file(content)))
    for path in list_config_files():
        entries += translate_file(path, 0)
    return contents | {"gitconfig": config.format_config([*entries, *extra_entries])}


def _get_config_directory() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git").absolute()


def _read_file(path: Path) -> bytes:
    return read_small_file(Path(os.path.realpath(path))) or b""


def _iterate_entries(path: Path, depth: int) -> Iterator[ConfigEntry]:
    for key, value in config.parse_config(_read_file(path)) or ():
        yield key, value
        if config.is_include_key(key) and depth < config.MAX_INCLUDE_DEPTH:
            yield from _iterate_entries(path.parent / os.path.expanduser(value), depth + 1)


def _list_active_files(root: Path) -> set[str]:
    """Return the real paths of the global config files that apply in the checkout `root`."""
    arguments = ("config", "--global", "--includes", "--show-origin", "--name-only", "-z", "-l")
    listing = config.run_git("-c", "safe.directory=*", "-C", str(root), *arguments) or b""
    origins = os.fsdecode(listing).split("\0")[:-1:2]
    return {os.path.realpath(origin.removeprefix("file:")) for origin in origins}


def _expand_condition(key: str, directory: Path) -> str:
    """Make a `gitdir:` pattern independent of HOME and of the including file's `directory`."""
    bases = {"~": Path.home(), ".": directory}
    return re.sub(
        r"^(includeif\.gitdir(?:/i)?:)([~.])/",
        lambda match: f"{match[1]}{bases[match[2]].resolve()}/",
        key,
    )

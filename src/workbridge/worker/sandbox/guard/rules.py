"""Names the auto-run files, and classifies git's settings. It does no I/O."""

import re
from collections.abc import Iterator

from workbridge.worker.sandbox.git.config import ConfigEntry
from workbridge.worker.sandbox.guard.files import REGULAR, FileContent

AUTO_RUN_NAMES = frozenset(
    {
        *(".mcp.json", "opencode.json", "opencode.jsonc", ".aider.conf.yml"),
        *(".claude", ".codex", ".cursor", ".gemini", ".opencode", ".windsurf", ".kiro", ".roo"),
        *(".vscode", ".idea", ".zed", ".pre-commit-config.yaml", ".pre-commit-config.yml"),
        *("prek.toml", "lefthook.yml", "lefthook.yaml", "lefthook-local.yml", ".lefthook.yml"),
    }
)
"""Files and directories, at any depth, that an agent, an editor or a hook manager loads."""

DEPENDENCY_DIRECTORIES = frozenset({"node_modules", "site-packages"})
"""Installed packages ship such files, and nobody opens those packages as projects."""

HOOK_NAMES = (
    *("applypatch-msg", "pre-applypatch", "post-applypatch", "pre-commit", "pre-merge-commit"),
    *("prepare-commit-msg", "commit-msg", "post-commit", "pre-rebase", "post-checkout"),
    *("post-merge", "pre-push", "pre-receive", "update", "proc-receive", "post-receive"),
    *("post-update", "reference-transaction", "push-to-checkout", "pre-auto-gc", "post-rewrite"),
    *("sendemail-validate", "post-index-change"),
)

EXEC_LINE = re.compile(rb"^[ \t\r]*(?:x|exec)[ \t].*\n?", re.MULTILINE)
"""A line of a rebase's todo list that runs a shell command."""

_INERT_SETTINGS_FILE = re.compile(
    r".*\.(md|mdc|txt|png|svg|iml|code-snippets)|.*/(extensions\.json|\.gitignore)"
    r"|\.claude/worktrees(/.*)?",  # these are checkouts, and have auto-run files of their own
    re.DOTALL,
)

# Copied from the commands' config to the owner's.
_SHARED_KEYS = re.compile(
    r"branch\..+\.(remote|pushremote|merge|rebase|description)"
    r"|remote\..+\.(url|pushurl|fetch|tagopt|prune|promisor|partialclonefilter|gh-resolved)"
    r"|submodule\.(active|.+\.(url|active|branch))"
    r"|core\.(sparsecheckout|sparsecheckoutcone|repositoryformatversion)"
    r"|index\.sparse|extensions\.worktreeconfig|lfs\.repositoryformatversion"
)
# These run no program either, but would change how the owner's git behaves.
_INERT_KEYS = re.compile(
    r"core\.(bare|filemode|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf|eol"
    r"|safecrlf|quotepath|worktree|untrackedcache|compression|longpaths)"
    r"|extensions\.(objectformat|refstorage|partialclone|relativeworktrees|submodulepathconfig)"
    r"|(user|author|committer)\.(name|email)|init\.defaultbranch|remote\..+\.(mirror|push)"
    r"|(commit|tag)\.gpgsign|pull\.(rebase|ff)|push\.(default|autosetupremote)|fetch\.prune"
    r"|merge\.(ff|conflictstyle)|rebase\.auto(stash|squash)|rerere\.enabled|gc\.auto"
    r"|maintenance\.auto|receive\.deny[a-z]+|(advice|color)\..+|lfs\..+\.(access|locksverify)"
)
_REMOTE_KEYS = re.compile(r"(remote|submodule)\..+\.(url|pushurl)|branch\..+\.(remote|pushremote)")
_NETWORK_URL = re.compile(r"(https?|ssh|git)://[^-].*|[\w.][\w.@-]*:(?!:|//).*")
_PROGRAM_KEYS = re.compile(
    r"core\.(fsmonitor|pager|editor|sshcommand)|diff\.external"
    r"|(filter|diff|merge|hook)\..+\.(clean|smudge|process|textconv|command|driver)"
)


def is_inert_settings_file(name: str) -> bool:
    """Whether `name`, which starts with one of `AUTO_RUN_NAMES`, cannot name a program."""
    return _INERT_SETTINGS_FILE.fullmatch(name) is not None


def is_inert_hook_file(name: str) -> bool:
    return name.endswith((".sample", ".md"))


def has_no_path(content: FileContent) -> bool:
    """Whether a merge strategy in `content` can only be a program on PATH."""
    return content.mode == REGULAR and b"/" not in content.data


def is_shared_key(key: str) -> bool:
    return _SHARED_KEYS.fullmatch(key) is not None


def is_harmless_entry(key: str, value: str) -> bool:
    """Whether the entry runs no program. The caller must also check `get_local_remote`."""
    if _REMOTE_KEYS.fullmatch(key) and not _NETWORK_URL.fullmatch(value):
        path = value.removeprefix("file://")
        return ":" not in path and "%" not in path and not path.startswith(("-", "~"))
    if key.startswith("submodule.") and key.endswith(".update"):
        return value in ("checkout", "rebase", "merge", "none")
    return is_shared_key(key) or _INERT_KEYS.fullmatch(key) is not None


def get_local_remote(key: str, value: str) -> str | None:
    """Return the path of the local repository that the entry names. A push runs its hooks."""
    is_local = _REMOTE_KEYS.fullmatch(key) and not _NETWORK_URL.fullmatch(value)
    return value.removeprefix("file://") if is_local else None


def iterate_program_paths(entries: list[ConfigEntry]) -> Iterator[str]:
    """Yield the paths in the command lines of `entries`, such as the script of a filter."""
    for key, value in entries:
        if _PROGRAM_KEYS.fullmatch(key):
            yield from (word for word in re.findall(r"""[^\s'";|&<>]+""", value) if "/" in word)

"""The settings of GitHub access: the token, and the repositories and writes that it may serve."""

import re
from typing import Annotated

from msgspec import Struct

from workbridge.settings import define_setting
from workbridge.worker.github.scope import Permission
from workbridge.worker.network.destinations import Destination

_GRANT = re.compile(r"(?:[^=]+=)?[\w-]+/(?:\*|(?!\.\.?\Z)[\w.-]+)", re.ASCII)


class GitHubSettings(Struct, frozen=True, kw_only=True):
    github_token_command: Annotated[
        str | None,
        define_setting(
            "Let `git` and `gh` use the GitHub token that this shell command prints, "
            "without seeing it",
            metavar="COMMAND",
        ),
    ] = None
    github_repo: Annotated[
        tuple[str, ...],
        define_setting(
            "A repository that the token may be used for, or `OWNER/*`; with `ID=`, "
            "from that workspace alone. By default, each workspace's own `origin`",
            metavar="[ID=]OWNER/REPO",
        ),
    ] = ()
    github_allow: Annotated[
        tuple[str, ...],
        define_setting(
            "Enable a kind of GitHub write: `merge`, `delete-ref`, `force-push` or `assign-agent`",
            metavar="KIND",
        ),
    ] = ()
    github_host: Annotated[
        str, define_setting("The host of GitHub Enterprise Server", metavar="HOST")
    ] = "github.com"

    def __post_init__(self) -> None:
        if self.github_token_command is not None and not self.github_token_command.strip():
            raise ValueError("--github-token-command is empty")
        if self.github_repo and not self.github_token_command:
            raise ValueError("--github-repo needs --github-token-command")
        for kind in self.github_allow:
            if kind not in Permission:
                raise ValueError(f"--github-allow {kind!r} must be one of {', '.join(Permission)}")
        if self.github_allow and not self.github_token_command:
            raise ValueError("--github-allow needs --github-token-command")
        for grant in self.github_repo:
            if not _GRANT.fullmatch(grant):
                raise ValueError(
                    f"--github-repo {grant!r} must be OWNER/REPO or OWNER/*, with or without ID="
                )
        try:
            is_host_name = Destination.parse(self.github_host, 443).host == self.github_host.lower()
        except ValueError:
            is_host_name = False
        if not is_host_name:
            raise ValueError(f"--github-host {self.github_host!r} must be a host name alone")

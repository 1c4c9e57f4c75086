"""Checks the assignment of a coding agent, which runs at GitHub, outside the sandbox."""

import re
from collections.abc import Iterable

from workbridge.worker.github.scope import Permission, TokenScope
from workbridge.worker.network.rejections import RequestRejectedError

# Excludes `NAME[bot]`, and the logins of GitHub's agents without that suffix.
_USER_LOGIN = re.compile(r"(?!(?:copilot|.*-(?:swe|code)-agent)\Z)[\w-]*", re.ASCII | re.IGNORECASE)


def check_agent_permission(scope: TokenScope) -> None:
    scope.check_permission(Permission.ASSIGN_AGENT, "Assigning a coding agent")


def check_assignee_logins(logins: Iterable[object], scope: TokenScope) -> None:
    """Assigning an agent's account starts the agent, even without assignment options."""
    if not all(isinstance(login, str) and _USER_LOGIN.fullmatch(login) for login in logins):
        check_agent_permission(scope)


def check_agent_target(target_repository: object, issue_repository: str) -> None:
    """Raise an error unless the agent would work in the repository of its issue."""
    if str(target_repository).lower() != issue_repository.lower():
        raise RequestRejectedError(
            f"An agent assignment in {issue_repository} cannot target another repository, "
            "even with --github-allow assign-agent"
        )

"""The repositories and the kinds of write for which a workspace may use the token."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from workbridge.worker.network.rejections import RequestRejectedError

_REPOSITORY = re.compile(r"[\w-]+/(?!\.\.?\Z)[\w.-]+", re.ASCII)


class Permission(StrEnum):
    """A value of `--github-allow`. All are disabled by default."""

    MERGE = "merge"
    DELETE_REF = "delete-ref"
    FORCE_PUSH = "force-push"
    ASSIGN_AGENT = "assign-agent"


@dataclass(frozen=True)
class TokenScope:
    repositories: frozenset[str]
    """Lowercase `owner/name` or `owner/*`."""
    permissions: frozenset[str] = frozenset()
    """The enabled values of `Permission`."""

    def __contains__(self, repository: str) -> bool:
        name = repository.lower()
        return bool(_REPOSITORY.fullmatch(repository)) and not self.repositories.isdisjoint(
            (name, name.partition("/")[0] + "/*")
        )

    def check_repository(self, repository: str) -> None:
        if repository not in self:
            raise RequestRejectedError(
                f"The GitHub token may not be used for {repository} from this workspace. "
                f"The machine's owner can allow it with --github-repo {repository}"
            )

    def check_permission(self, permission: Permission, action: str) -> None:
        """Raise an error that begins with `action`, unless `permission` is enabled."""
        if permission not in self.permissions:
            raise RequestRejectedError(
                f"{action} is disabled. "
                f"The machine's owner can enable it with --github-allow {permission}"
            )

    def check_ref_update(self, ref_name: str, new_id: object, *, is_forced: bool) -> None:
        """Check setting the existing `ref_name` to `new_id`, by any protocol.

        Only a branch has fast-forward updates: as in git, moving a tag counts as forced.
        """
        if is_zero_id(new_id):
            self.check_permission(Permission.DELETE_REF, f"Deleting {ref_name}")
        elif is_forced or not ref_name.startswith(("refs/heads/", "refs/notes/")):
            self.check_permission(Permission.FORCE_PUSH, f"Force-pushing {ref_name}")


def is_zero_id(object_id: object) -> bool:
    """An object id of all zeros denotes a ref that does not exist."""
    return isinstance(object_id, str) and set(object_id) == {"0"}


def select_repositories(workspace_id: str, grants: Iterable[str]) -> frozenset[str]:
    """Return the repositories that the `--github-repo` values `grants` allow `workspace_id`.

    A grant is `OWNER/REPO` for every workspace, or `ID=OWNER/REPO` for one.
    """
    return frozenset(
        repository.lower().removesuffix(".git")
        for grantee, _, repository in (grant.rpartition("=") for grant in grants)
        if grantee in ("", workspace_id)
    )

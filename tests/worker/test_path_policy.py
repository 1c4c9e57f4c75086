"""Which relative paths the path policy makes readable and writable."""

from pathlib import Path

import pytest

from workbridge.protocol.claims import IsolationKey
from workbridge.worker.path_policy import get_path_policy
from workbridge.worker.workdir import Workdir

ROOT = Path("/srv/repo")


def create_policy(hidden=(), read_only=()):
    return get_path_policy(Workdir(IsolationKey("w"), ROOT, "home", None, hidden, read_only))


@pytest.mark.parametrize(
    ("path", "is_readable", "is_writable"),
    [
        ("src/app.py", True, True),
        ("var", True, True),
        ("var/state", False, False),
        ("VAR/State./token", False, False),
        ("var/stately", True, True),
        ("venv/lib/code.py", True, False),
        ("venv2/code.py", True, True),
        (".git/config", True, False),
        ("vendor/.git/modules/a/hooks/pre-push", True, False),
        (".git/info/exclude", True, True),
        ("srv/secrets", True, True),
    ],
)
def test_access_to_a_relative_path(path, is_readable, is_writable):
    policy = create_policy((ROOT / "var/state", Path("/srv/secrets")), (ROOT / "venv",))
    assert (policy.is_readable(path), policy.is_writable(path)) == (is_readable, is_writable)


@pytest.mark.parametrize("read_only_path", [ROOT, ROOT.parent])
def test_nothing_under_a_read_only_root_is_writable(read_only_path):
    policy = create_policy(read_only=(read_only_path,))
    assert policy.is_readable("f") and not policy.is_writable("f")


@pytest.mark.parametrize("name", ["commondir", "gitdir", "config.worktree"])
def test_a_lanes_git_controls_are_not_writable_by_file_tools(name):
    assert not create_policy().is_writable(f".git/worktrees/lane/{name}")

"""Root locks exclude the same and nested directories, on every build of Python."""

import fcntl
from contextlib import closing

import pytest

from workbridge.state import SetupError
from workbridge.worker.workspaces.root_lock import RootLock


@pytest.mark.parametrize("other_root", ["outer", "outer/root", "outer/root/inner"])
def test_lock_excludes_nested_roots_without_the_fcntl_constants(tmp_path, monkeypatch, other_root):
    for constant in ("F_OFD_SETLK", "F_OFD_GETLK"):
        monkeypatch.delattr(fcntl, constant, raising=False)
    for directory in ("outer/root/inner", "outer/sibling"):
        (tmp_path / directory).mkdir(parents=True)
    with closing(RootLock(tmp_path / "outer/root")):
        with pytest.raises(SetupError, match="already serves"):
            RootLock(tmp_path / other_root)
        RootLock(tmp_path / "outer/sibling").close()
    RootLock(tmp_path / other_root).close()

"""The SDK's exported types, error codes, dictionaries and conversation worktrees."""

import inspect
import json
import subprocess
from typing import get_args, get_type_hints

import pytest

import workbridge
from tests.client.support import Deployment
from tests.harness.daemons import GIT_IDENTITY
from workbridge.client import errors
from workbridge.protocol.errors import ERRORS


def find_returned_types():
    """Return the package's classes that are reachable from `AsyncClient`'s return annotations."""
    found_types, pending = set(), [workbridge.AsyncClient]
    while pending:
        annotation = pending.pop()
        pending += get_args(getattr(annotation, "__value__", annotation))
        is_own_class = inspect.isclass(annotation) and "workbridge" in annotation.__module__
        if is_own_class and annotation not in found_types:
            found_types.add(annotation)
            hints = get_type_hints(annotation)
            pending += [hint for name, hint in hints.items() if not name.startswith("_")]
            pending += [
                inspect.signature(method).return_annotation
                for name, method in inspect.getmembers(annotation, inspect.isfunction)
                if not name.startswith(("_", "from_"))
            ]
    return found_types


def test_every_returned_type_is_exported():
    names = {returned_type.__name__ for returned_type in find_returned_types()}
    assert {"SearchMatch", "OutputPage", "RunResult"} <= names <= set(workbridge.__all__)
    assert all(getattr(workbridge, name) for name in workbridge.__all__)


def test_error_code_lists_every_code():
    sdk_codes = {value for name, value in vars(errors).items() if name == value}
    assert set(get_args(workbridge.ErrorCode)) == {*ERRORS, *sdk_codes, ""}


def test_results_convert_to_json_compatible_dictionaries(api, client):
    result = api.run("echo hit > f")
    assert result.to_dict().items() >= {"exit_code": 0, "signal": None, "stdout": ""}.items()
    assert api.search_text("h.t", regex=True).to_dict()["matches"] == [
        {"path": "f", "line": 1, "column": 1, "text": "hit", "before": None, "after": None}
    ]
    fields = client.operation(result.operation_id).poll().to_dict()
    assert json.loads(json.dumps(fields)) == fields
    assert fields["result"]["timed_out"] is False


def test_a_conversation_name_selects_its_own_worktree(harness):
    (root := harness.directory / "api").mkdir()
    for arguments in ("init -q", "commit -q --allow-empty -m first"):
        subprocess.run(["git", *GIT_IDENTITY, *arguments.split()], cwd=root, check=True)
    flag = f"--conversation-worktree-root={harness.directory / 'conversations'}"
    deployment = Deployment(harness, harness.start_up(flag, roots=[root]), root)
    with deployment.create_client() as client:
        client.workspace(conversation="task 1").run("touch own").check()
        assert list(client.workspace(conversation="task 1").walk()) == ["own"]
        assert list(client.workspace(conversation="0" * 64).walk()) == []
        assert list(client.workspace().walk()) == []
        with pytest.raises(ValueError, match="not both"):
            client.workspace(conversation="task 1", worktree="fix")

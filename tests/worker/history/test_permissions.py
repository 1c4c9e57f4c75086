"""Which of git's control files an undo writes."""

import pytest

from tests.worker.history.support import CREATE_REPOSITORY, get_reasons
from workbridge.protocol.claims import IsolationKey
from workbridge.worker.history.access import WorkdirAccess
from workbridge.worker.workdir import Workdir

HOOK = ".git/hooks/pre-commit"


@pytest.fixture
def checkout(create_checkout):
    checkout = create_checkout(f"{CREATE_REPOSITORY} mkdir .git/hooks")
    checkout.policy = WorkdirAccess(Workdir(IsolationKey("app"), checkout.root, "app"))
    return checkout


def test_a_hook_that_existed_only_during_a_command_is_not_restored(checkout):
    earlier_id = checkout.run("touch new")
    command_id = checkout.begin()
    checkout.run_external(f"echo program > {HOOK}")
    checkout.undo(earlier_id, parent_operation_id=command_id)  # Its scan records the hook.
    checkout.run_external(f"rm {HOOK}")  # As the guard does.
    checkout.finish(command_id)
    result = checkout.undo(checkout.undo_id, since=True, policy=checkout.policy)
    assert get_reasons(result) == {HOOK: "protected"}
    assert not (checkout.root / HOOK).exists()


def test_the_owners_hook_is_restored_and_never_deleted(checkout):
    first_id = checkout.run("touch new")
    checkout.run_external(f"echo program > {HOOK}")
    result = checkout.undo(first_id, since=True, policy=checkout.policy)
    assert get_reasons(result) == {HOOK: "protected"}
    checkout.run("rm -rf .git")
    assert checkout.undo(policy=checkout.policy).not_restored == ()
    assert checkout.read_text(HOOK) == "program\n"


def test_a_repository_that_a_command_created_is_removed_whole(checkout):
    checkout.run("git init -q nested; git -C nested config alias.hello '!echo'")
    assert checkout.undo(policy=checkout.policy).not_restored == ()
    assert not (checkout.root / "nested").exists()

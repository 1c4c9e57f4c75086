"""Real git pushes through the relay: deletions and forced updates need a permission."""

import os

import pytest

from tests.worker.sandbox_fixture import run_git
from workbridge.worker.github.git import spool

COMMIT = "git commit -q --allow-empty -m"
PUSH_URL = "http://hub.test/acme/app.git/git-receive-pack"


def get_remote_refs(server):
    return run_git(server.root / "acme/app", "show-ref")


def count_comparisons(server):
    return sum("/compare/" in request.path for request in server.seen)


async def test_fast_forward_pushes_need_no_permission(open_clone, server, tmp_path):
    async with open_clone() as sandbox:
        await sandbox.get_output(
            f"""set -e
            head -c 2M /dev/urandom > large; git add .; {COMMIT} Large; git push -q
            echo x >> large; git add .; {COMMIT} 'A delta against a remote blob'; git push -q
            git checkout -qb side HEAD~1; {COMMIT} Side; git checkout -q main
            git merge -q side -m Merge; git tag -a v1 -m Tag HEAD~1; git push -q --follow-tags
            {COMMIT} 'Forced, but a fast-forward'; git push -q --force
            git clone -q --depth 1 https://hub.test/acme/app /tmp/shallow; cd /tmp/shallow
            git -c user.name=T -c user.email=t@t commit -q --allow-empty -m Shallow; git push -q"""
        )
    assert run_git(server.root / "acme/app", "log", "-1", "--format=%s", "main") == "Shallow"
    assert count_comparisons(server) == 0
    assert list((tmp_path / "state/github/pushes").iterdir()) == []


@pytest.mark.parametrize("new_commit_command", ["true", f"{COMMIT} New"])
async def test_a_fast_forward_through_remote_commits_is_verified_by_github(
    open_clone, server, new_commit_command
):
    async with open_clone() as sandbox:
        await sandbox.get_output(
            f"{COMMIT} A && {COMMIT} B && git push -q origin HEAD:topic && {new_commit_command}"
        )
        initial_refs = get_remote_refs(server)
        server.is_compare_available = False
        assert "Nothing was pushed" in await sandbox.get_failure_stderr("git push origin main")
        assert get_remote_refs(server) == initial_refs
        server.is_compare_available = True
        head_id = await sandbox.get_output("git push -q origin main && git rev-parse HEAD")
    assert run_git(server.root / "acme/app", "rev-parse", "main") == head_id


DESTRUCTIVE_PUSHES = {
    "force-push": [
        f"{COMMIT} Amended --amend && git push --force origin HEAD:topic",
        "git push --force-with-lease origin HEAD~1:topic",
        f"git checkout -q --orphan new && {COMMIT} Unrelated && git push origin +HEAD:topic",
        f"{COMMIT} Later && git tag -f v1 && git push --force origin v1",
        # A replacement ref makes the client's git see a fast-forward.
        f"{COMMIT} Grafted --amend && git replace --graft HEAD origin/topic &&"
        "git push -f origin HEAD:topic",
        "git push origin HEAD:refs/heads/harmless +HEAD~1:topic",
    ],
    "delete-ref": [
        "git push origin --delete topic",
        "git push origin :refs/tags/v1",
        "git push --prune origin 'refs/heads/*:refs/heads/*'",
    ],
}


@pytest.mark.parametrize(
    ("permission", "command"),
    [(name, command) for name, commands in DESTRUCTIVE_PUSHES.items() for command in commands],
)
async def test_a_destructive_push_needs_its_permission(open_clone, server, permission, command):
    other_permissions = tuple({"merge", "force-push", "delete-ref"} - {permission})
    async with open_clone(permissions=other_permissions) as sandbox:
        await sandbox.get_output(f"{COMMIT} A && git tag v1 && git push -q origin HEAD:topic v1")
        initial_refs = get_remote_refs(server)
        stderr = await sandbox.get_failure_stderr(command)
        assert "[remote rejected]" in stderr and f"--github-allow {permission}" in stderr
        assert get_remote_refs(server) == initial_refs
        sandbox.update_github(github_allow=(permission,))
        await sandbox.get_output(command.rpartition("&&")[2])
        assert get_remote_refs(server) != initial_refs


async def test_a_large_rejected_push_reports_the_reason(open_clone, server):
    async with open_clone() as sandbox:
        stderr = await sandbox.get_failure_stderr(
            f"head -c 8M /dev/urandom > large && git add . && {COMMIT} Large &&"
            "git push origin HEAD:topic :main"
        )
    assert "[remote rejected] main (Deleting refs/heads/main is disabled" in stderr
    assert "topic" not in get_remote_refs(server)


async def test_an_oversized_pack_is_rejected_and_stale_spools_are_deleted(
    open_clone, tmp_path, monkeypatch
):
    monkeypatch.setattr(spool, "MAX_PACK_BYTES", 10)
    stale_directory = tmp_path / "state/github/pushes/stale"
    stale_directory.mkdir(parents=True)
    os.utime(stale_directory, (0, 0))
    async with open_clone() as sandbox:
        assert "exceeds 10 bytes" in await sandbox.get_failure_stderr(f"{COMMIT} A && git push")
    assert list(stale_directory.parent.iterdir()) == []


async def test_a_malformed_push_is_not_forwarded(open_clone, server, tmp_path):
    def encode_update(old_id, new_id):
        line = f"{old_id} {new_id} refs/heads/main\0 object-format=sha1"
        return f"{len(line) + 4:04x}{line}0000"

    async with open_clone() as sandbox:
        for body, curl_options, expected_message in [
            ("junk", "", "invalid pkt-line length"),
            ("0050short", "", "truncated"),
            ("000dpush-cert0000", "", "expected a ref update"),
            ("0000", "-H 'Content-Encoding: gzip'", "Content-Encoding"),
            (encode_update("0" * 40, "0" * 40), "", "--github-allow delete-ref"),
            (encode_update("1" * 40, "2" * 40) + "not a pack", "", "may be corrupt"),
        ]:
            (tmp_path / "app/body").write_text(body)
            assert expected_message in await sandbox.get_output(
                f"curl -s -x 127.0.0.1:61081 --data-binary @body {curl_options} {PUSH_URL}"
            )
    assert server.seen == []

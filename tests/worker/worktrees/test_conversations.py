"""Creating, setting up and pruning conversation worktrees, in real sandboxes."""

import asyncio
import os
import shutil
import time
from contextlib import ExitStack, asynccontextmanager

import pytest

from tests.worker.sandbox_fixture import create_repository, open_sandbox_fixture, run_git
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.errors import Failure
from workbridge.worker.worktrees import WorktreeResolver
from workbridge.worker.worktrees.metadata import read_head
from workbridge.worker.worktrees.resolver import detect_worktree_support
from workbridge.worker.worktrees.settings import WorktreeSettings


@pytest.fixture
def source(tmp_path):
    source = create_repository(tmp_path / "app", origin=tmp_path / "remote" / "app.git")
    run_git(tmp_path, "init", "-q", "--bare", "remote/app.git")
    run_git(source, "push", "-q", "origin", "main")
    return source


@asynccontextmanager
async def open_worktrees(tmp_path, sandbox_settings=None, **settings):
    """Yield a sandbox fixture that also has a `resolver` and `run_in_conversation`."""
    settings = WorktreeSettings(conversation_worktree_root=str(tmp_path / "trees"), **settings)
    sandbox_settings = sandbox_settings or {"allow_write": (str(tmp_path / "remote"),)}
    async with open_sandbox_fixture(tmp_path, **sandbox_settings) as fixture:
        fixture.resolver = WorktreeResolver(fixture.sandboxes)
        fixture.resolver.prepare_update(settings, [fixture.workdir], ExitStack())()

        async def run_in_conversation(instance_id, command="true", user="ada"):
            async with use_worktree(fixture, instance_id, user) as workdir:
                return workdir, await fixture.get_output(command, workdir)

        fixture.run_in_conversation = run_in_conversation
        try:
            yield fixture
        finally:
            await fixture.resolver.close()


def use_worktree(fixture, instance_id, user="ada"):
    key = IsolationKey("app", instance_id)
    return fixture.resolver.use_workdir(fixture.workdir, key, user, on_wait=lambda: None)


def mark_idle(*workdirs):
    for workdir in workdirs:
        os.utime(workdir.root.parent / "record.json", (0, 0))


async def test_worktree_is_a_clone_of_head_that_pushes_to_the_source_remote(tmp_path, source):
    run_git(source, "commit", "-qm", "Not pushed", "--allow-empty")
    (source / "README").write_text("not committed")
    async with open_worktrees(tmp_path) as fixture:
        workdir, readme = await fixture.run_in_conversation(
            "a", "git push -q origin HEAD && cat README"
        )
        await fixture.get_failure_stderr(f"ls {source}/README", workdir)
        lane_git = read_head(workdir)
    assert readme == "first"
    assert (lane_git.branch, lane_git.head) == (
        "workbridge/a",
        run_git(source, "rev-parse", "HEAD"),
    )
    assert run_git(tmp_path / "remote/app.git", "rev-parse", "workbridge/a") == lane_git.head
    assert run_git(workdir.root, "rev-parse", "origin/main") == run_git(
        source, "rev-parse", "origin/main"
    )
    assert {file.stat().st_nlink for file in workdir.root.glob(".git/objects/??/*")} == {1}


@pytest.mark.parametrize("kind", ["empty", "detached", "shallow", "linked"])
async def test_any_kind_of_checkout_can_be_the_source(tmp_path, source, kind):
    run_git(source, "commit", "-qm", "Second", "--allow-empty")
    other = source.rename(tmp_path / "other")
    run_git(
        *{
            "empty": (tmp_path, "init", "-q", source),
            "detached": (tmp_path, "clone", "-q", other, source),
            "shallow": (tmp_path, "clone", "-q", "--depth=1", other.as_uri(), source),
            "linked": (other, "worktree", "add", "-q", source),
        }[kind]
    )
    if kind == "detached":
        run_git(source, "checkout", "-q", "HEAD^")
    async with open_worktrees(tmp_path) as fixture:
        workdir, changes = await fixture.run_in_conversation("a", "git status --porcelain")
        lane_git = read_head(workdir)
        mark_idle(workdir)
        await fixture.resolver.prune()
    assert (changes, lane_git.branch) == ("", "workbridge/a")
    assert lane_git.head == (None if kind == "empty" else run_git(source, "rev-parse", "HEAD"))
    assert not workdir.root.exists()


async def test_setup_can_fetch_submodules_and_their_commits_prevent_pruning(tmp_path, source):
    allow_file_protocol = "protocol.file.allow=always"
    run_git(
        source,
        "-c",
        allow_file_protocol,
        "submodule",
        "-q",
        "add",
        create_repository(tmp_path / "remote/library"),
    )
    run_git(source, "commit", "-qm", "Add a library")
    async with open_worktrees(
        tmp_path, setup=(f"app=git -c {allow_file_protocol} submodule update --init",)
    ) as fixture:
        clean, readme = await fixture.run_in_conversation("a", "cat library/README")
        branched, _ = await fixture.run_in_conversation(
            "b",
            "cd library && git checkout -qb side && git -c user.name=T -c user.email=t@t "
            "commit -qm Work --allow-empty && git checkout -q -",
        )
        mark_idle(clean, branched)
        await fixture.resolver.prune()
    assert readme == "first"
    assert (clean.root.exists(), branched.root.exists()) == (False, True)


async def test_setup_runs_once_though_first_uses_race_and_one_is_cancelled(tmp_path, source):
    marker = tmp_path / "remote" / "marker"
    setup = f"app=echo x >> ~/runs; touch {marker}; while [ -e {marker} ]; do sleep 0.01; done"
    async with open_worktrees(tmp_path, setup=(setup, "other=false")) as fixture:
        first, *others = (
            asyncio.create_task(fixture.run_in_conversation("a", "cat ~/runs")) for _ in range(4)
        )
        while not marker.exists() and not first.done():
            await asyncio.sleep(0.01)
        first.cancel()
        marker.unlink()
        assert [runs for _, runs in await asyncio.gather(*others)] == ["x"] * 3


async def test_conversations_of_one_user_share_a_private_home(tmp_path, source):
    async with open_worktrees(tmp_path) as fixture:
        await fixture.run_in_conversation("a", "touch ~/mark")
        await fixture.run_in_conversation("b", "test -e ~/mark")
        await fixture.run_in_conversation("c", "test ! -e ~/mark", user="bob")
        await fixture.get_failure_stderr("test -e ~/mark")


async def test_failed_setup_reports_its_output_and_is_retried_in_a_new_clone(tmp_path, source):
    setup = "app=mkdir created && { test -e ~/second || { touch ~/second; echo oops; exit 3; }; }"
    async with open_worktrees(tmp_path, setup=(setup,)) as fixture:
        with pytest.raises(Failure, match=r"(?s)--setup command ended with status 3.*oops"):
            await fixture.run_in_conversation("a")
        await fixture.run_in_conversation("a", "test -d created")


async def test_incomplete_worktree_is_recreated_after_a_restart(tmp_path, source):
    async with open_worktrees(tmp_path, setup=("app=touch half; sleep 600",)) as fixture:
        waiting = asyncio.create_task(fixture.run_in_conversation("a"))
        while not list(tmp_path.glob("trees/*/checkout/half")) and not waiting.done():
            await asyncio.sleep(0.01)
    await asyncio.gather(waiting, return_exceptions=True)
    assert list(tmp_path.glob("trees/*/checkout/half"))
    async with open_worktrees(tmp_path) as fixture:
        assert (await fixture.run_in_conversation("a", "ls"))[1] == "README"


COMMIT = "git commit -qm Work --allow-empty"
UNSAVED_WORK = {
    "edited": "echo more >> README",
    "untracked": "touch new",
    "committed": COMMIT,
    "on another branch": f"git checkout -qb side && {COMMIT} && git checkout -q -",
    "detached": f"git checkout -q --detach && {COMMIT}",
    "stashed": "echo more >> README && git stash -q",
    "assumed unchanged": "git update-index --assume-unchanged README && echo more >> README",
    "in an ignored worktree": "git worktree add -q --detach ignored/w && touch ignored/w/new",
    "in an ignored repository": "git init -q ignored/r && touch ignored/r/new",
    "ignored": "mkdir -p ignored/data && touch ignored/data/results.csv",
    "broken": "rm .git/HEAD",
}
NO_UNSAVED_WORK = {
    "untouched": "true",
    "pushed": f"{COMMIT} && git push -q origin HEAD:done",
    "built": "mkdir -p ignored/{a,node_modules} && cd ignored "
    "&& touch .git a/{b,CACHEDIR.TAG} node_modules/c && chmod 500 a",
}


async def test_pruning_deletes_only_idle_worktrees_without_unsaved_work(tmp_path, source):
    (source / ".git/info/exclude").write_text("ignored\n")
    run_git(source, "commit", "-qm", "The source's own, not pushed", "--allow-empty")
    async with open_worktrees(tmp_path) as fixture:
        cases = UNSAVED_WORK | NO_UNSAVED_WORK
        results = await asyncio.gather(
            *(
                fixture.run_in_conversation(str(index), command)
                for index, command in enumerate(cases.values())
            )
        )
        workdirs = {name: workdir for name, (workdir, _) in zip(cases, results, strict=True)}
        mark_idle(*workdirs.values())
        workdirs["recent"], _ = await fixture.run_in_conversation("recent")
    async with open_worktrees(tmp_path) as fixture, use_worktree(fixture, "busy") as busy:
        mark_idle(busy)
        await fixture.resolver.prune()
        assert busy.root.exists()
    assert {name for name, workdir in workdirs.items() if workdir.root.exists()} == {
        *UNSAVED_WORK,
        "recent",
    }


async def test_program_in_git_config_runs_only_in_the_sandbox(tmp_path, source):
    async with open_worktrees(tmp_path) as fixture:
        workdir, _ = await fixture.run_in_conversation("a")
        monitor = f"touch {tmp_path}/escaped {tmp_path}/remote/ran; false"
        run_git(workdir.root, "config", "core.fsmonitor", monitor)
        mark_idle(workdir)
        await fixture.resolver.prune()
    assert (tmp_path / "remote/ran").exists()
    assert not (tmp_path / "escaped").exists()


async def test_a_step_of_the_wall_clock_does_not_make_a_worktree_idle(
    tmp_path, source, monkeypatch
):
    async with open_worktrees(tmp_path) as fixture:
        workdir, _ = await fixture.run_in_conversation("a")
        get_wall_time = time.time
        monkeypatch.setattr(time, "time", lambda: get_wall_time() + 365 * 86400)
        await fixture.resolver.prune()
        assert workdir.root.exists()


async def test_quota_evicts_only_idle_worktrees_without_unsaved_work(tmp_path, source):
    async with open_worktrees(tmp_path, conversation_worktree_max=2) as fixture:
        outcomes = await asyncio.gather(
            *map(fixture.run_in_conversation, "abc"), return_exceptions=True
        )
        assert "--conversation-worktree-max" in str(outcomes[2])
        (modified, _), (clean, _) = outcomes[:2]
        (modified.root / "new").touch()
        mark_idle(modified, clean)
        await fixture.run_in_conversation("c")
        assert (modified.root.exists(), clean.root.exists()) == (True, False)


async def test_manually_deleted_worktree_is_recreated(tmp_path, source):
    async with open_worktrees(tmp_path) as fixture:
        workdir, _ = await fixture.run_in_conversation("a", "touch new")
        shutil.rmtree(workdir.root.parent)
        assert (await fixture.run_in_conversation("a", "ls"))[1] == "README"


async def test_root_that_overlaps_a_mounted_or_hidden_path_is_refused(tmp_path, source):
    async with open_worktrees(tmp_path) as fixture:
        settings = WorktreeSettings(conversation_worktree_root=str(tmp_path / "trees"))
        assert detect_worktree_support(settings, fixture.workdir) == (True, False)
        for root in source / "trees", tmp_path / "state/trees", "/opt/trees":
            settings = WorktreeSettings(conversation_worktree_root=str(root))
            with pytest.raises(ValueError, match="neither inside nor around"):
                fixture.resolver.prepare_update(settings, [fixture.workdir], ExitStack())


@pytest.mark.parametrize(
    ("flag", "directory"), [("allow_read", "."), ("allow_write", "."), ("allow_write", "trees")]
)
async def test_worktrees_stay_private_beneath_an_allowed_directory(
    tmp_path, source, flag, directory
):
    (tmp_path / directory).mkdir(exist_ok=True)
    print_notes = f"cat {tmp_path}/trees/*/checkout/note"
    async with open_worktrees(tmp_path, {flag: (str(tmp_path / directory),)}) as fixture:
        await fixture.run_in_conversation("")  # Starts the workspace's sandbox first.
        await fixture.run_in_conversation("a", "echo ada > note")
        assert (
            await fixture.run_in_conversation("b", f"echo bob > note; {print_notes}", user="bob")
        )[1] == "bob"
        commit_and_print = f"git add note && git commit -qm Note && {print_notes}"
        assert (await fixture.run_in_conversation("a", commit_and_print))[1] == "ada"
        assert (await fixture.run_in_conversation("", f"{print_notes} || echo none"))[1] == "none"

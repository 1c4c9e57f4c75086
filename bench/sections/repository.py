"""An agent's task in a real repository, Linux's source, beside sandbox-agent and SWE-ReX."""

import asyncio
import random
import re
import secrets
import time
from collections import defaultdict
from pathlib import PurePath

from bench.clients import wait_for_steady_state, wait_until_idle
from bench.options import is_selected, scale
from bench.peers.servers import WorkbridgeContender, run_sandbox_agent, run_swe_rex
from bench.report import format_number, print_table, record_time_ratio
from bench.sample_data import clone_real_repository, run_git
from bench.timing import LatencySamples, get_milliseconds_since, time_call

NAMES = UP, SANDBOX_AGENT, SWE_REX = "`up`", "sandbox-agent", "SWE-ReX"
CONVERSATION_LABEL = "A conversation's first call, against `git worktree add`"
TASK_LABEL = "An agent's task"
EDIT_COUNT = 32
TEST_COMMAND = (
    "/usr/bin/python3 -B tools/testing/kunit/kunit_tool_test.py KconfigTest 2>&1 | tail -1"
)


async def run_section(harness):
    if not is_selected(CONVERSATION_LABEL, TASK_LABEL):
        return
    roots = {
        UP: clone_real_repository(harness.directory / "linux"),
        SANDBOX_AGENT: clone_real_repository(harness.directory / "peer"),
        SWE_REX: harness.directory / "peer-worktree",
    }
    root, flags = roots[UP], ("--conversation-worktree-root", harness.directory / "conversations")
    file_count = run_git(root, "ls-files").count("\n")
    start_time = time.perf_counter()
    up = harness.start_up(*flags, roots=[root])
    async with WorkbridgeContender(up) as client:
        await client.wait_for_operation(await client.start_command("true", root.name))
        first_command_seconds = time.perf_counter() - start_time
        idle_seconds = await wait_until_idle(up) - start_time
        print(
            f"The repository has {file_count:,} files. After `up` starts, its first command ends "
            f"at {format_number(first_command_seconds)} s, and it is idle at "
            f"{format_number(idle_seconds)} s.\n"
        )
        await wait_for_steady_state(client, up, [root])
        start_time = time.perf_counter()
        run_git(roots[SANDBOX_AGENT], "worktree", "add", "-q", roots[SWE_REX])
        git_ms = get_milliseconds_since(start_time)
        await wait_for_steady_state(client, up, [root])
        if is_selected(CONVERSATION_LABEL):
            our_ms = await time_call(lambda: start_conversation(client, root))
            record_time_ratio(CONVERSATION_LABEL, our_ms, git_ms, 1.2)
            await wait_for_steady_state(client, up, [root])
        if is_selected(TASK_LABEL):
            async with run_sandbox_agent(harness) as agent, run_swe_rex(harness) as swe_rex:
                await measure_task({UP: client, SANDBOX_AGENT: agent, SWE_REX: swe_rex}, roots)


async def start_conversation(client, root):
    operation_id = await client.start_command(
        "git rev-parse HEAD", root.name, workspaceInstanceId=secrets.token_hex(32)
    )
    result = await client.wait_for_operation(operation_id)
    assert result["stdout"] == run_git(root, "rev-parse", "HEAD"), result


def select_exports(root, count):
    """Return `count` random C files, each with a line that exports a symbol."""
    paths, exports = run_git(root, "ls-files", "*.c").splitlines(), []
    random.Random(0).shuffle(paths)
    for path in paths:
        data = (root / path).read_bytes()
        match = re.search(rb"^EXPORT_SYMBOL\(\w+\);", data, re.MULTILINE)
        has_makefile = (root / path).with_name("Makefile").exists()
        if match and data.count(match[0]) == 1 and data.isascii() and has_makefile:
            exports.append((path, match[0].decode()))
            if len(exports) == count:
                break
    return exports


def generate_steps(root):
    """Yield each call's kind, client method, arguments and expected result, which git computes.

    The agent finds an exported symbol, reads around it, restricts the export and checks its work.
    """
    changed_paths = []
    ignored_paths = run_git(root, "ls-files", "-ci", "--exclude-standard").splitlines()
    for index, (path, line) in enumerate(select_exports(root, scale(EDIT_COUNT))):
        directory, new_line = str(PurePath(path).parent), line.replace("(", "_GPL(")
        is_thorough = index % 4 == 0
        scope = None if is_thorough else directory
        matching_paths = run_git(root, "grep", "-lF", line, scope or ".").splitlines()
        kind = "Search the repository" if is_thorough else "Search a directory"
        yield kind, "search_paths", (line, scope), matching_paths
        listed_paths = run_git(root, "ls-files", directory).splitlines()
        visible_paths = [
            listed_path
            for listed_path in listed_paths
            if listed_path not in ignored_paths
            and "/." not in listed_path
            and not (root / listed_path).is_symlink()
        ]
        yield "List a directory", "list_paths", (directory,), visible_paths
        for read_path in f"{directory}/Makefile", path:
            yield "Read a whole file", "read_text", (read_path,), (root / read_path).read_text()
        edited_text = (root / path).read_text().replace(line, new_line)
        yield "Edit", "edit_text", (path, line, new_line), None
        yield "Read a whole file", "read_text", (path,), edited_text
        diff_arguments = "diff", "--full-index", path
        patch = run_git(root, *diff_arguments)
        assert f"\n+{new_line}" in patch, patch
        yield "`git diff` of a file", "run_command", (f"git {' '.join(diff_arguments)}",), patch
        changed_paths.append(path)
        status = "".join(f" M {changed_path}\n" for changed_path in sorted(changed_paths))
        yield "`git status`", "run_command", ("git status --short",), status
        if is_thorough:
            yield "Run a test", "run_command", (TEST_COMMAND,), "OK\n"


async def measure_task(clients, roots):
    for root in roots.values():  # These refresh the new index and fill the page cache.
        assert run_git(root, "status", "--short") == ""
        run_git(root, "grep", "-lF", "EXPORT_SYMBOL")
    samples, rng = defaultdict(lambda: defaultdict(list)), random.Random(0)
    for kind, method_name, arguments, expected in generate_steps(roots[SANDBOX_AGENT]):
        for name in rng.sample(NAMES, len(NAMES)):
            await asyncio.sleep(0.01)
            start_time = time.perf_counter()
            result = await getattr(clients[name], method_name)(roots[name], *arguments)
            samples[kind][name].append(get_milliseconds_since(start_time))
            assert result == expected, (name, kind, arguments)
    rows = [
        [kind, len(by_name[UP]), *(LatencySamples(by_name[name]) for name in NAMES)]
        for kind, by_name in samples.items()
    ]
    seconds = [sum(sum(by_name[name]) for by_name in samples.values()) / 1000 for name in NAMES]
    rows.append(["**The whole task, s**", sum(row[1] for row in rows), *seconds])
    print_table(["p50 / p99, ms", "Calls", *NAMES], rows)

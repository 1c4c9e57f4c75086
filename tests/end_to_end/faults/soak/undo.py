"""A scenario that changes a checkout at random, undoes that, and compares the whole tree."""

import os
import stat

from workbridge import NotStarted, WorkbridgeError

FILE_COUNT = 4
# The steps of a command. `$a` and `$b` are two of the files, and `$n` is a number.
STEPS = (
    "echo $n >> $a",
    "head -c $n /dev/urandom > $a",
    "rm -f $a",
    "mv -f $a $b",
    "chmod 750 $a",
    "ln -sf README.md link-$n",
    "mkdir -p new/$n/empty; echo $n > new/file",
    "rm -rf tree",
    "sleep 0.2",
    "git add -A; git -c user.name=a -c user.email=a@example.com commit -qm $n",
)
# With a full disk, history may lack a copy of a file. It must report that.
MISSING_HISTORY_CODES = ("UNKNOWN_RESOURCE", "UNDO_CONFLICT", "not restored")


def take_snapshot(root):
    """Return the mode and content of everything in the working tree, and of git's refs."""
    paths = [path for path in root.rglob("*") if ".git" not in path.relative_to(root).parts]
    snapshot = {}
    for path in *paths, root / ".git/HEAD", root / ".git/refs/heads/main":
        mode = path.lstat().st_mode
        content = path.read_bytes() if stat.S_ISREG(mode) else None
        snapshot[str(path)] = mode, os.readlink(path) if stat.S_ISLNK(mode) else content
    return snapshot


def list_differences(snapshot, other):
    return sorted({path for path, _ in snapshot.items() ^ other.items()})


def edit_as_owner(root, rng):
    """Rewrite the files between operations. An undo must keep these edits."""
    (root / "tree").mkdir(exist_ok=True)
    for number in range(FILE_COUNT):
        (root / f"tree/{number}").write_text(f"{rng.random()}\n")
    for lock_path in (root / ".git").rglob("*.lock"):  # left by a git that was killed
        lock_path.unlink()


def generate_command(rng):
    a, b = (f"tree/{number}" for number in rng.sample(range(FILE_COUNT), 2))
    variables = f"a={a} b={b} n={rng.randint(1, 2000)}"
    return "; ".join([variables, "echo $n >> README.md", *rng.sample(STEPS, 4), "true"])


async def wait_until_idle(workspace):
    """Return once every earlier operation of `workspace` has ended."""
    while True:
        try:
            return await workspace.run("true")
        except WorkbridgeError:
            await workspace._sender.session.transport.sleep(0.1)


async def undo_command(workspace, root, rng, disk):
    """`disk` is the worker's `PrivateDisk`. A killed command must be undone like any other."""
    initial_transition_count = disk.transition_count
    await wait_until_idle(workspace)
    edit_as_owner(root, rng)
    before = take_snapshot(root)
    operation = await workspace.start(generate_command(rng))
    document = await operation.join()
    await wait_until_idle(workspace)
    after = take_snapshot(root)
    if document.error and document.error.outcome == "not_started":
        assert after == before, f"{operation.id} changed files, and reported {document.error}"
    if after == before:
        assert document.error, f"{operation.id} changed nothing, and reported {document.ending}"
        raise WorkbridgeError("The command had no effect.", document.error.code)
    try:
        await undo_exactly(workspace, root, operation.id, before, after)
    except WorkbridgeError as error:
        was_disk_full = disk.transition_count > initial_transition_count // 2 * 2
        is_allowed = was_disk_full or error.code not in MISSING_HISTORY_CODES
        assert is_allowed, f"{operation.id} cannot be undone: {error!r}"
        raise


async def undo_exactly(workspace, root, operation_id, before, after):
    """Assert that the undo restores the snapshot `before`, or fails and leaves `after`."""
    try:
        result = await workspace.undo(operation_id)
    except WorkbridgeError as error:
        await wait_until_idle(workspace)
        allowed_snapshots = [after] if isinstance(error, NotStarted) else [after, before]
        is_allowed = take_snapshot(root) in allowed_snapshots
        assert is_allowed, f"the undo of {operation_id} changed files, and reported {error!r}"
        raise
    if result.not_restored or result.warnings:
        raise WorkbridgeError(f"{result.not_restored} {result.warnings}", "not restored")
    differences = list_differences(take_snapshot(root), before)
    assert not differences, f"the undo did not restore {differences}: {result}"

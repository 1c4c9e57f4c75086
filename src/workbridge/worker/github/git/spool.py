"""Stores a pushed pack in a temporary repository, where git lists the parents of its commits.

The workspace's repository cannot be used: an agent controls its objects and its configuration. git
computes each id from the object's content, so a pack can omit a parent link but cannot forge one.
"""

import os
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from workbridge.state import get_state_directory, make_private_directory
from workbridge.threads import ReservedThread
from workbridge.worker.github.shell import ScriptFailedError, run_script
from workbridge.worker.network.http_peer import CHUNK_BYTES
from workbridge.worker.network.rejections import RequestRejectedError

MAX_PACK_BYTES = 2 * 1024**3  # GitHub's own limit.
_MAX_COMMIT_LIST_BYTES = 16 * 1024**2  # About 200,000 commits.
_GIT_MEMORY_LIMIT_KIB = 1024**2
_GIT_TIMEOUT_S = 600
_STALE_AGE_S = 24 * 3600
_PACK_PATH = "objects/pack/push.pack"

# Prints `COMMIT PARENT...` for each commit. `ulimit` fails only if the limit is already lower.
_LIST_COMMITS_SCRIPT = f"""
ulimit -d {_GIT_MEMORY_LIMIT_KIB}
set -e
git init --quiet --bare --template=
git index-pack --threads=1 {_PACK_PATH} >/dev/null
git cat-file --batch-all-objects --unordered --batch-check='%(objecttype) %(objectname)' |
    sed -n 's/^commit //p' |
    git rev-list --no-walk=unsorted --parents --stdin |
    head -c {_MAX_COMMIT_LIST_BYTES}
"""

type CommitParents = dict[str, list[str]]


def find_git_executable_directory() -> Path:
    """Return the directory of the `git` executable. Raises ValueError."""
    # The system's git is preferred, because PATH may include a directory inside a workspace.
    if not (git_path := shutil.which("git", path=os.defpath) or shutil.which("git")):
        raise ValueError("--github-token-command needs git, which is not on PATH")
    return Path(git_path).absolute().parent


class PackSpool:
    def __init__(self, directory: Path, thread: ReservedThread) -> None:
        self._directory = directory
        self._thread = thread

    async def write_pack(self, chunks: AsyncIterator[bytes]) -> None:
        pack_path = self._directory / _PACK_PATH
        pack_path.parent.mkdir(parents=True)
        with pack_path.open("wb") as file:
            async for chunk in chunks:
                if file.tell() + len(chunk) > MAX_PACK_BYTES:
                    raise RequestRejectedError(f"the pack exceeds {MAX_PACK_BYTES} bytes", 413)
                await self._thread.run(partial(file.write, chunk))

    async def iter_pack(self) -> AsyncGenerator[bytes]:
        with (self._directory / _PACK_PATH).open("rb") as file:
            while chunk := await self._thread.run(partial(file.read, CHUNK_BYTES)):
                yield chunk

    async def read_parents(self, git_directory: Path, hash_name: str) -> CommitParents:
        """Map each commit in the pack to its parents. `hash_name` is `sha1` or `sha256`."""
        environment = {
            "PATH": f"{git_directory}{os.pathsep}{os.defpath}",
            "GIT_DIR": str(self._directory),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_DEFAULT_HASH": hash_name,
        }
        try:
            output = await run_script(
                _LIST_COMMITS_SCRIPT, self._directory, _GIT_TIMEOUT_S, environment
            )
        except ScriptFailedError as error:
            raise RequestRejectedError(
                f"`git index-pack` {error}; the pack may be corrupt, thin or too large", 400
            ) from None
        if len(output) >= _MAX_COMMIT_LIST_BYTES:
            raise RequestRejectedError("the pack has too many commits", 413)
        return await self._thread.run(partial(_parse_commit_list, output))


@asynccontextmanager
async def open_spool() -> AsyncIterator[PackSpool]:
    """Provide an empty spool, and delete it afterwards. Raises OSError."""
    # In the state directory, because the default temporary directory may be in memory.
    parent_directory = make_private_directory(get_state_directory() / "github" / "pushes")
    with ReservedThread() as thread:
        await thread.run(partial(_delete_stale_spools, parent_directory))
        directory = Path(tempfile.mkdtemp(dir=parent_directory))
        try:
            yield PackSpool(directory, thread)
        finally:
            await thread.run(partial(shutil.rmtree, directory, ignore_errors=True))


def _delete_stale_spools(parent_directory: Path) -> None:
    """Delete what killed workers left. A recent spool may belong to a running worker."""
    for directory in parent_directory.iterdir():
        with suppress(OSError):
            if time.time() - directory.stat().st_mtime > _STALE_AGE_S:
                shutil.rmtree(directory)


def _parse_commit_list(output: bytes) -> CommitParents:
    return {ids[0]: ids[1:] for ids in map(str.split, output.decode().splitlines())}

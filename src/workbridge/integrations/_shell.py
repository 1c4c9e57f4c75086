"""The commands that the adapters share.

Files are read and written by commands, because the frameworks expect the sandbox's own view:
absolute paths, /tmp, symbolic links and permissions.
"""

import errno
import os
import shlex
from pathlib import PurePosixPath

from workbridge import Output, RunResult

# Half of the output that a gateway retains for one command.
PAGE_BYTES = 8 * 2**20
_FILE_ERRORS = {
    "No such file or directory": errno.ENOENT,
    "Permission denied": errno.EACCES,
    "Read-only file system": errno.EACCES,
    "Is a directory": errno.EISDIR,
    "Not a directory": errno.ENOTDIR,
}


def build_read_command(path: PurePosixPath, offset: int) -> str:
    """Return a command that prints up to `PAGE_BYTES` of the absolute `path`, from `offset`."""
    flags = "iflag=skip_bytes,count_bytes,nonblock status=none"
    return f"LC_ALL=C dd if={shlex.quote(str(path))} bs=1M skip={offset} count={PAGE_BYTES} {flags}"


def build_write_command(path: PurePosixPath) -> str:
    """Return a command that copies its stdin to the absolute `path`, and creates the parents."""
    parent, file = shlex.quote(str(path.parent)), shlex.quote(str(path))
    return f"export LC_ALL=C; [ -e {parent} ] || mkdir -p {parent} && cat > {file}"


def check_file_result(result: RunResult, path: str) -> None:
    """If a read or write command failed, raise the `OSError` that `open(path)` would."""
    if result.ok:
        return
    if error_number := _FILE_ERRORS.get(result.stderr.rstrip().rpartition(": ")[2]):
        raise OSError(error_number, os.strerror(error_number), path)
    raise OSError(f"Cannot access {path}: {result.stderr.strip() or result.signal}")


def get_complete_data(output: Output) -> bytes:
    """Return the bytes of `output`, or raise `OSError` if the gateway did not retain them all."""
    if output.omitted_bytes:
        raise OSError(f"The gateway did not retain {output.omitted_bytes} bytes of the output")
    return output.data

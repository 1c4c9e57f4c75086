"""Scenarios that send random bytes through a stream, and assert that they arrive unchanged.

Each takes an `AsyncWorkspace`, its root and a `random.Random`. A failure that the product reports
is a `WorkbridgeError`. Each pauses midway, so that faults find its stream open.
"""

import asyncio
import hashlib
import tempfile
from pathlib import Path

from tests.end_to_end.faults.soak.deployment import IGNORED_DIRECTORY
from workbridge import NotStarted, WorkbridgeError
from workbridge.client.transfer import copying

PAUSE_SECONDS = 0.2
ECHO_PORT = 5000
# It serves one connection, and responds only after a half-close.
ECHO_SERVER = f"""
import socket
with socket.create_server(("127.0.0.1", {ECHO_PORT})) as server:
    print(flush=True)
    with server.accept()[0] as connection:
        connection.sendall(connection.makefile("rb").read())
print(flush=True)
input()
"""


def generate_data(rng):
    """One in ten exceeds a stream's window."""
    return rng.randbytes(rng.choices((1000, 300_000, 2_500_000), (5, 4, 1))[0])


async def write_in_two_parts(write, data):
    await write(data[: len(data) // 2])
    await asyncio.sleep(PAUSE_SECONDS)
    await write(data[len(data) // 2 :])


async def pipe_stdin(workspace, root, rng):
    """The command prints the first 500 bytes of its input, and the digest of the rest."""
    data = generate_data(rng)
    operation = await workspace.start("head -c 500; sha256sum", open_stdin=True)
    await write_in_two_parts(operation.write, data)
    await operation.close_stdin()
    output = b"".join([chunk.data async for chunk in operation.stream(decode=False)])
    (await operation.wait()).check()
    expected = b"%b%b  -\n" % (data[:500], hashlib.sha256(data[500:]).hexdigest().encode())
    assert output == expected, "stdin or live output has wrong bytes"


async def copy_file(workspace, root, rng):
    """Upload and download a file as `workbridge cp` does."""
    data, path = generate_data(rng), f"{IGNORED_DIRECTORY}/copy"
    (root / path).write_bytes(b"old")
    with tempfile.TemporaryDirectory() as directory:
        source, destination = Path(directory, "source"), Path(directory, "destination")
        source.write_bytes(data)
        try:
            await copying.upload(workspace, str(source), path)
        except WorkbridgeError as error:
            allowed_contents = [b"old"] if isinstance(error, NotStarted) else [b"old", data]
            is_allowed = (root / path).read_bytes() in allowed_contents
            assert is_allowed, f"an upload changed its destination, and reported {error!r}"
            raise
        assert (root / path).read_bytes() == data, "an upload has wrong bytes"
        try:
            await copying.download(workspace, path, destination)
        except WorkbridgeError:
            assert not destination.exists(), "a failed download left a file"
            raise
        assert destination.read_bytes() == data, "a download has wrong bytes"


async def forward_port(workspace, root, rng):
    data, command = generate_data(rng), ["python3", "-IS", "-c", ECHO_SERVER]
    operation = await workspace.start(command, detached=True, open_stdin=True)
    await anext(operation.stream())
    async with workspace.forward(ECHO_PORT) as forward:
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", forward.local_port)

            async def write(part):
                writer.write(part)
                await writer.drain()

            try:
                await write_in_two_parts(write, data)
                writer.write_eof()
                response = await reader.read()
            finally:
                writer.close()
        except OSError as error:
            raise WorkbridgeError(str(error), "connection reset") from None
    if response != data:
        # The kernel closes a killed server's socket normally, and the product passes that on.
        await operation.write("\n")
        (await operation.wait()).check()
    assert response == data, "a forwarded connection has wrong bytes"
    await operation.write("\n")
    (await operation.wait()).check()


async def attach_terminal(workspace, root, rng):
    """The command echoes what is typed, on a terminal that translates nothing."""
    data = rng.randbytes(2000)
    command = f"stty raw -echo; printf '>'; head -c {len(data)}"
    operation = await workspace.start(command, terminal=(80, 24))
    async with operation._attach(from_start=True) as stream:
        output = await stream.read()
        await write_in_two_parts(stream.write, data)
        while chunk := await stream.read():
            output += chunk
    (await operation.wait()).check()
    assert output == b">" + data, "a terminal has wrong bytes"


STREAM_SCENARIOS = (pipe_stdin, copy_file, forward_port, attach_terminal)

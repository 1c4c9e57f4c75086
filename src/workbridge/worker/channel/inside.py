"""Transfers a program's files, in the sandbox: `python -IS inside.py SOCKET VERB [ARG...]`.

A program with files waits for it, so start-up time matters. This file imports only the standard
library, and at the top level only built-in modules. Other imports are inside the functions.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import posix
import sys

SECRET_VARIABLE = "WORKBRIDGE_CHANNEL_SECRET"
CHUNK_BYTES = 256 * 1024
HEADER_BYTES = 5
FAILURE_STATUS = 125

# A message is one byte for its type, a 4-byte length, and the payload. The types:
STDERR = 2  # The client writes the payload to the descriptor with this number.
EXIT = 3  # The client exits with the status in the payload.
DATA = 5  # A payload that depends on the verb or, if empty, a request for one.
FILE = 6  # Starts a file.
FAILED = 7  # Names a file that the client cannot read.
END = 8  # Ends one file, or the sequence of files.


def encode_message(message_type: int, payload: bytes = b"") -> bytes:
    return bytes([message_type]) + len(payload).to_bytes(HEADER_BYTES - 1, "big") + payload


def _encode_os_string(text: str) -> bytes:
    return text.encode(sys.getfilesystemencoding(), "surrogateescape")


class ChannelClient:
    def __init__(self, socket_path: str, verb: str) -> None:
        """Connect, and send the secret and `verb`."""
        self._socket = _socket.socket(_socket.AF_UNIX)
        self._socket.connect(socket_path)
        self._reader = open(self._socket.fileno(), "rb", closefd=False)  # noqa: SIM115
        secret = posix.environ.get(SECRET_VARIABLE.encode(), b"")
        self.send(DATA, secret + b"\0" + verb.encode())

    def send(self, message_type: int, payload: bytes = b"") -> None:
        self._socket.sendall(
            encode_message(message_type, payload), getattr(_socket, "MSG_NOSIGNAL", 0)
        )

    def receive(self) -> tuple[int, bytes]:
        """Handle STDERR and EXIT, and return the next message of another type."""
        while len(header := self._reader.read(HEADER_BYTES)) == HEADER_BYTES:
            message_type, payload = header[0], self._reader.read(int.from_bytes(header[1:], "big"))
            if message_type == STDERR:
                unwritten = memoryview(payload)
                while unwritten:
                    unwritten = unwritten[posix.write(message_type, unwritten) :]
            elif message_type == EXIT:
                posix._exit(payload[0])
            else:
                return message_type, payload
        raise ConnectionError("the worker closed the connection")


def stage_files(client: ChannelClient, program_directory: str, data_directory: str) -> None:
    """Write a program's script and input files, replacing any that a killed worker left."""
    import os

    _delete_tree(program_directory)
    os.makedirs(data_directory)
    message_type, name = client.receive()
    while message_type == FILE:
        path = os.path.join(program_directory, name.decode())
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") as file:
            while (message := client.receive())[0] == DATA:
                file.write(message[1])
        message_type, name = message


def collect_files(client: ChannelClient, program_directory: str, data_directory: str) -> None:
    """Send the files in `data_directory` that the worker requests, then delete all files."""
    import os
    import stat

    def report_walk_error(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            client.send(FAILED, _encode_os_string(os.path.relpath(error.filename, data_directory)))

    def send_file(path: str, name: bytes) -> None:
        import hashlib

        if stat.S_ISREG(os.lstat(path).st_mode):
            with open(path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest().encode()
                client.send(FILE, b"%d %b %b" % (file.tell(), digest, name))
                file.seek(0)
                while client.receive()[0] == DATA:
                    client.send(DATA, file.read(CHUNK_BYTES))

    for parent, directory_names, file_names in os.walk(data_directory, onerror=report_walk_error):
        directory_names.sort()
        for path in sorted(os.path.join(parent, name) for name in file_names):
            name = _encode_os_string(os.path.relpath(path, data_directory))
            try:
                send_file(path, name)
            except OSError:
                client.send(FAILED, name)
    _delete_tree(program_directory)
    client.send(END)
    client.receive()  # Wait for EXIT: exiting sooner cancels the handler before it has read END.


def _delete_tree(path: str) -> None:
    import os

    try:
        if os.path.islink(path) or os.path.isfile(path):
            return os.unlink(path)
        os.chmod(path, 0o700)  # The program may have removed write permission.
        for entry in list(os.scandir(path)):
            if entry.is_dir(follow_symlinks=False):
                _delete_tree(entry.path)
            else:
                os.unlink(entry.path)
        os.rmdir(path)
    except FileNotFoundError:
        return None


def main() -> None:
    # Python changes the disposition of these signals at start-up.
    for signal_number in _signal.SIGINT, _signal.SIGPIPE, _signal.SIGXFSZ:
        _signal.signal(signal_number, _signal.SIG_DFL)
    socket_path, verb, *arguments = sys.argv[1:]
    try:
        client = ChannelClient(socket_path, verb)
        match verb:
            case "stage":
                stage_files(client, *arguments)
            case "collect":
                collect_files(client, *arguments)
    except OSError as error:
        print(f"workbridge: {error}", file=sys.stderr, flush=True)
        posix._exit(FAILURE_STATUS)
    posix._exit(0)


if __name__ == "__main__":
    main()

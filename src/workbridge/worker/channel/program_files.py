"""Transfers a program's script and input files into its sandbox, and its artifacts out."""

from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import KIB, is_workspace_path
from workbridge.protocol.link.rpc import MAX_ARTIFACTS, Artifact, PublishArtifacts, WriteArtifact
from workbridge.protocol.work import RunProgram
from workbridge.worker.channel import inside
from workbridge.worker.channel.peer import ChannelPeer
from workbridge.worker.channel.rpc_client import RpcClient

SCRIPT_NAME = "program"
_MAX_ERROR_MESSAGES = 5
_MAX_FILE_HEADER_BYTES = 16 * KIB


async def send_program_files(
    peer: ChannelPeer, rpc_client: RpcClient, program: RunProgram, script: str, data_directory: str
) -> None:
    """Serve the `stage` verb. `data_directory` is relative to the directory of the script."""
    await peer.send(inside.FILE, SCRIPT_NAME.encode())
    await peer.send(inside.DATA, script.encode())
    for file in program.inputs:
        await peer.send(inside.FILE, f"{data_directory}/{file.name}".encode())
        async for chunk in rpc_client.read_upload(file.source, file.size):
            await peer.send(inside.DATA, chunk)
    await peer.send(inside.END)


class ArtifactCollector:
    """Sends the new and changed files of a program's data directory to the gateway.

    Unless `should_publish` is set, nothing is sent and the client only deletes the files.
    """

    def __init__(self, rpc_client: RpcClient, program: RunProgram, should_publish: bool) -> None:
        self._rpc_client = rpc_client
        self._should_publish = should_publish
        self._remaining_bytes = program.max_artifact_bytes
        self._unseen_input_digests = {file.name: file.sha256 for file in program.inputs}
        self._publish_call = PublishArtifacts(artifacts=[], deleted_inputs=[], failed=0)
        self._error_messages: list[str] = []
        self._artifact_count = 0
        self.is_complete = False
        """Whether every file of the data directory has been handled."""

    async def serve(self, peer: ChannelPeer) -> None:
        """Serve the `collect` verb."""
        while (message := await peer.receive(_MAX_FILE_HEADER_BYTES))[0] != inside.END:
            message_type, payload = message
            if message_type == inside.FILE:
                size, sha256, name = payload.split(b" ", 2)
                await self._handle_file(peer, name, int(size), sha256.decode())
            else:
                self._unseen_input_digests.pop(payload.decode(errors="replace"), None)
                self._record_failure(payload, "it cannot be read")
        self.is_complete = True
        await peer.send_exit(0)

    async def publish_artifacts(self) -> list[str]:
        """Publish the artifacts, and return stderr lines about those that were not delivered."""
        if not self._should_publish:
            return []
        if self.is_complete:
            deleted_inputs = filter(_is_artifact_path, self._unseen_input_digests)
            self._publish_call.deleted_inputs = list(deleted_inputs)
        else:
            self._publish_call.failed += 1
            message = "workbridge: not all of the program's files could be collected"
            self._error_messages.append(message)
        if self._publish_call != PublishArtifacts([], [], 0):
            try:
                await self._rpc_client.call(self._publish_call)
            except Failure as failure:
                return [f"workbridge: the program's files were not delivered: {failure}"]
        return self._error_messages

    async def _handle_file(
        self, peer: ChannelPeer, raw_name: bytes, size: int, sha256: str
    ) -> None:
        name = raw_name.decode(errors="replace")
        is_changed = self._unseen_input_digests.pop(name, None) != sha256
        if self._should_publish and is_changed and _is_artifact_path(name):
            try:
                if name.encode() != raw_name or not is_workspace_path(name):
                    raise Failure("INVALID_PATH", "its name is not a plain UTF-8 path")
                await self._send_artifact(peer, Artifact(self._artifact_count, name, size, sha256))
            except Failure as failure:
                self._record_failure(raw_name, failure.safe_message)
        await peer.send(inside.END)

    async def _send_artifact(self, peer: ChannelPeer, artifact: Artifact) -> None:
        if self._artifact_count >= MAX_ARTIFACTS:
            raise Failure("REQUEST_TOO_LARGE", f"a program delivers {MAX_ARTIFACTS} files at most")
        if artifact.size > self._remaining_bytes:
            raise Failure("REQUEST_TOO_LARGE", "the program's files exceed --max-upload-bytes")
        self._artifact_count += 1
        self._remaining_bytes -= artifact.size
        for position in range(0, artifact.size or 1, inside.CHUNK_BYTES):
            await peer.send(inside.DATA)
            message_type, chunk = await peer.receive(inside.CHUNK_BYTES)
            if message_type != inside.DATA:
                raise ConnectionError("the file could not be read to its end")
            await self._rpc_client.call(WriteArtifact(artifact.number, position, chunk))
        self._publish_call.artifacts.append(artifact)

    def _record_failure(self, raw_name: bytes, cause: str) -> None:
        self._publish_call.failed += 1
        if len(self._error_messages) < _MAX_ERROR_MESSAGES:
            name = raw_name.decode(errors="replace")
            self._error_messages.append(f"workbridge: {name!r} was not delivered: {cause}")


def _is_artifact_path(name: str) -> bool:
    """Skill files and bytecode caches are never attached to the chat."""
    return not name.startswith("skills/") and "__pycache__" not in name.split("/")

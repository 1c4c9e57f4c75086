"""Artifacts: the files that a program saves. They are stored as uploads of the program's caller."""

import base64
import hashlib

import msgspec

from workbridge.gateway.operations.uploads import ID_LENGTH, UploadService
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.gateway.store.programs import ProgramStore
from workbridge.gateway.store.uploads import Upload
from workbridge.protocol.api.programmatic import DeliveryFailure, FileReference, ProgramCompleted
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import is_workspace_path
from workbridge.protocol.link.rpc import Artifact, PublishArtifacts, WriteArtifact


def _derive_id(seed: str) -> str:
    """Return a deterministic id, so that a repeated RPC request creates no second file."""
    return base64.urlsafe_b64encode(hashlib.sha256(seed.encode()).digest())[:ID_LENGTH].decode()


def derive_session_id(program: OperationRecord) -> str:
    """Return the id of the storage session that contains the artifacts of `program`."""
    return _derive_id(program.id)


def _derive_artifact_id(program: OperationRecord, artifact_number: int) -> str:
    return _derive_id(f"{program.id}/{artifact_number}")


class ArtifactService:
    def __init__(self, uploads: UploadService, store: ProgramStore) -> None:
        self._uploads = uploads
        self._store = store

    async def write_chunk(self, program: OperationRecord, call: WriteArtifact) -> None:
        """Store one chunk of an artifact. If it exceeds a limit, delete the artifact and raise."""
        upload_id = _derive_artifact_id(program, call.number)
        try:
            await self._uploads.write_chunk(
                upload_id, derive_session_id(program), program.principal, call.position, call.data
            )
        except Failure:
            await self._uploads.store.delete_upload(upload_id)
            raise

    async def publish_all(self, program: OperationRecord, call: PublishArtifacts) -> None:
        """Make `call.artifacts` downloadable, and store the list for the program's response."""
        published = [
            artifact
            for artifact in call.artifacts
            if await self._publish_artifact(program, artifact)
        ]
        failed_count = call.failed + len(call.artifacts) - len(published)
        delivery = PublishArtifacts(published, call.deleted_inputs, failed_count)
        await self._store.save_delivery(program.id, msgspec.msgpack.encode(delivery))

    async def _publish_artifact(self, program: OperationRecord, artifact: Artifact) -> bool:
        upload = Upload(
            _derive_artifact_id(program, artifact.number),
            derive_session_id(program),
            program.principal,
            artifact.name,
            artifact.size,
            artifact.sha256,
        )
        return is_workspace_path(artifact.name) and await self._uploads.store.publish_upload(upload)

    async def build_completed_response(
        self, program: OperationRecord, stdout: str, stderr: str
    ) -> ProgramCompleted:
        """Return the response for a `program` that succeeded, with its published artifacts."""
        session = derive_session_id(program)
        response = ProgramCompleted(session, stdout, stderr, files=[])
        if encoded_delivery := await self._store.get_delivery(program.id):
            delivery = msgspec.msgpack.decode(encoded_delivery, type=PublishArtifacts)
            response.files = [
                FileReference(_derive_artifact_id(program, artifact.number), session, artifact.name)
                for artifact in delivery.artifacts
            ]
            response.deleted_files = delivery.deleted_inputs
            if failed_count := delivery.failed:
                delivered_count = len(response.files)
                response.artifact_delivery = DeliveryFailure(
                    "artifact_delivery_failed",
                    "partial" if delivered_count else "failed",
                    delivered_count + failed_count,
                    delivered_count,
                    failed_count,
                )
        return response

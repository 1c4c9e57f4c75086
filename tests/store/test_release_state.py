"""`up` on a state directory that release 08a0a34 wrote."""

import json
import tarfile

import pytest

from tests.harness.records import query_sqlite
from tests.store.make_release_samples import (
    IDEMPOTENCY_HEADER,
    KEYED_COMMAND,
    RELEASE_SAMPLES,
    UPLOAD_CONTENT,
)

MANIFEST = json.loads((RELEASE_SAMPLES / "manifest.json").read_text())
# The sample ages, and must not expire.
FOREVER_MS = 10**13


def read_worker_keys(state_directory):
    """The worker's identity file, and the public keys that the gateway trusts."""
    identity = (state_directory / "up/local/identity.json").read_bytes()
    public_keys = query_sqlite(state_directory / "gateway.db", "SELECT id, public_key FROM workers")
    return identity, public_keys


def extract_state(directory):
    with tarfile.open(RELEASE_SAMPLES / "state.tar.gz") as archive:
        archive.extractall(directory, filter="tar")
    return directory / "state"


@pytest.fixture(scope="module")
def up(module_harness):
    return module_harness.start_up(
        *("--retention-ms", FOREVER_MS, "--upload-retention-ms", FOREVER_MS),
        state=extract_state(module_harness.directory),
        env={"WORKBRIDGE_TOKEN": None},
    )


@pytest.fixture
def owner(up):
    return up.api.with_changes(token=MANIFEST["owner_token"])


@pytest.fixture
def user(up):
    return up.api.with_changes(token=MANIFEST["api_token"])


def test_operations_keep_their_documents(owner):
    expected = MANIFEST["operations"]
    assert {document["state"] for document in expected} == {"completed", "failed", "cancelled"}
    assert [owner.get_operation(document["operationId"]) for document in expected] == expected


def test_an_api_token_keeps_its_principal_and_output(user):
    operation_id = MANIFEST["keyed_operation_id"]
    assert [document["operationId"] for document in user.list_operations()] == [operation_id]
    assert user.get_output(operation_id) == b"out\n"
    assert user.get_output(operation_id, "stderr") == b"err\n"


def test_an_idempotency_key_returns_the_stored_result_and_runs_nothing(up, user):
    response = user.call_command(KEYED_COMMAND, IDEMPOTENCY_HEADER)
    assert response.expect_json()["stdout"] == "out\n"
    assert response.id == MANIFEST["keyed_operation_id"]
    assert not (up.root / "runs").exists()


def test_an_upload_keeps_its_content(user):
    assert user.get(MANIFEST["download_path"]).body == UPLOAD_CONTENT


def test_the_worker_connects_with_its_stored_key(up, owner, tmp_path):
    assert [workspace["connected"] for workspace in owner.list_workspaces()] == [True]
    assert read_worker_keys(up.state) == read_worker_keys(extract_state(tmp_path))


def test_the_private_home_keeps_its_files(owner):
    assert owner.run_for_stdout("cat ~/note") == "kept\n"

"""Writes the samples of release 08a0a34: `python -m tests.store.make_release_samples VENV`.

`VENV` is a virtual environment in which that release is installed. The samples are its encoded
messages, and the state directory of a `workbridge up` that was used and then stopped. The
credentials in that directory are generated for the sample and are valid nowhere else.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from tests.harness.api import Api
from tests.harness.daemons import Daemon, ProcessHarness, reserve_port

RELEASE_SAMPLES = Path(__file__).parent / "samples/release-08a0a34"
KEYED_COMMAND = "echo ran >> runs; echo out; echo err >&2; echo kept > ~/note"
IDEMPOTENCY_HEADER = {"Idempotency-Key": "sample-key"}
UPLOAD_CONTENT = bytes(range(256))


def write_message_samples(bin_directory):
    script = Path(__file__).with_name("make_message_samples.py")
    lines = subprocess.check_output([bin_directory / "python", "-I", script])
    (RELEASE_SAMPLES / "messages.jsonl").write_bytes(lines)


def upload_file(api):
    """Upload `UPLOAD_CONTENT` and return its download path."""
    header = b'--b\r\nContent-Disposition: form-data; name="file"; filename="data.bin"\r\n\r\n'
    content_type = {"Content-Type": "multipart/form-data; boundary=b"}
    body = header + UPLOAD_CONTENT + b"\r\n--b--\r\n"
    upload = api.post("/upload", body, content_type).expect_json()
    return f"/download/{upload['storage_session_id']}/{upload['files'][0]['fileId']}"


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_state_sample(harness, bin_directory):
    program, state_directory = bin_directory / "workbridge", harness.directory / "state"
    # Directories of PATH and the git settings in HOME would otherwise appear in the sample.
    (home := harness.directory / "home").mkdir()
    environment = {"PATH": "/usr/bin:/bin", "HOME": home, "WORKBRIDGE_STATE_DIR": state_directory}
    port = reserve_port()
    argv = [program, "up", harness.create_repository(), "--port", port]
    daemon = Daemon(argv, environment, harness.directory / "log")
    harness.daemons.append(daemon.start())
    owner_token = (state_directory / "token").read_text().strip()
    api_token = subprocess.check_output([program, "token", "create"], env=environment, text=True)
    owner = Api(f"http://127.0.0.1:{port}/v1", owner_token, "repo")
    user = owner.with_changes(token=api_token.strip())
    keyed_operation_id = user.call_command(KEYED_COMMAND, IDEMPOTENCY_HEADER).id
    owner.call_tool("write_file", path="written", content="text").expect_json()
    owner.call_tool("edit_file", path="missing", oldText="a", newText="b").expect_json(422)
    cancelled_id = owner.start("echo started; sleep 100")
    owner.wait_for_output(cancelled_id, "started")
    owner.cancel(cancelled_id)
    owner.wait_until_finished(cancelled_id)
    manifest = {
        "owner_token": owner.token,
        "api_token": user.token,
        "keyed_operation_id": keyed_operation_id,
        "download_path": upload_file(user),
        "operations": [owner.get_operation(row["operationId"]) for row in owner.list_operations()],
    }
    assert daemon.stop() == 0
    (RELEASE_SAMPLES / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
    # Git would keep neither the file modes nor the empty directories.
    with tarfile.open(RELEASE_SAMPLES / "state.tar.gz", "w:gz") as archive:
        archive.add(state_directory, "state", filter=clear_owner)


if __name__ == "__main__":
    release_bin_directory = Path(sys.argv[1]) / "bin"
    write_message_samples(release_bin_directory)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        closing(ProcessHarness(Path(temporary_directory))) as process_harness,
    ):
        write_state_sample(process_harness, release_bin_directory)

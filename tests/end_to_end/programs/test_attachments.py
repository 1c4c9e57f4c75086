"""Uploads, a program's input files and artifacts, and `import_file`."""

import hashlib
import random
import re
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime

import pytest

from tests.end_to_end.programs.program_client import (
    download_file,
    get_file_route,
    get_stdout,
    post_files,
    send_program,
    start_program,
    upload_file,
)
from tests.harness.jwts import SIGNER
from tests.harness.waiting import wait_until
from workbridge.worker.channel import inside

BINARY = random.Random(0).randbytes(1_300_000)
CD_TO_DATA_DIRECTORY = 'cd "$LIBRECHAT_CODE_DATA_DIR"\n'


def import_file(api, file, data, path="in/copy.bin", **changes):
    source = {"storage_session_id": file["storage_session_id"], "id": file["id"]}
    fields = {"source": source, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    return api.call_tool("import_file", path=path, **fields | changes)


@pytest.mark.parametrize("data", [b"", BINARY[: 1024 * 1024], BINARY], ids=len)
def test_an_upload_can_be_described_downloaded_imported_and_deleted(api, gateway, data):
    name = "résumé; v2; 100%.bin"
    file = upload_file(api, name, data)
    assert re.fullmatch(r"[\w-]{21}/[\w-]{21}", get_file_route(file))
    metadata = api.get(f"/sessions/{file['storage_session_id']}/objects/{file['id']}").expect_json()
    assert metadata["originalFilename"] == name
    assert name not in gateway.log
    assert datetime.fromisoformat(metadata["lastModified"]) <= datetime.now(UTC)
    listing = api.get(
        f"/files/{file['storage_session_id']}", detail="summary", kind="user"
    ).expect_json()
    assert [entry["fileId"] for entry in listing] == [file["id"]]
    assert download_file(api, file).body == data
    assert import_file(api, file, data).expect_json()["created"]
    assert (gateway.root / "in/copy.bin").read_bytes() == data
    assert import_file(api, file, data).expect_json()["unchanged"]
    assert api.request("DELETE", f"/files/{get_file_route(file)}").status == 204
    assert download_file(api, file).status == 404


def test_a_batch_keeps_its_paths(api):
    files = {"skills/pdf/SKILL.md": b"one", "skills/pdf/scripts/fill.py": b"two"}
    stored = post_files(
        api, files, "/upload/batch", kind="skill", id="s", version="3"
    ).expect_json()
    assert (stored["message"], stored["succeeded"], stored["failed"]) == ("success", 2, 0)
    assert [(f["filename"], f["status"]) for f in stored["files"]] == [
        (name, "success") for name in files
    ]


def test_a_user_file_is_private_and_an_agent_file_is_shared_within_the_tenant(api, gateway):
    same_tenant_user, other_tenant_user = (
        SIGNER.create_user_api(gateway, "colleague"),
        SIGNER.create_user_api(gateway, "outsider", tenant="rival"),
    )
    private, shared = (
        upload_file(api, "a", b"private"),
        upload_file(api, "b", b"shared", kind="agent"),
    )
    for other, file in (
        (same_tenant_user, private),
        (other_tenant_user, shared),
        (gateway.api, shared),
    ):
        assert download_file(other, file).status == 404
        assert other.get(f"/files/{file['storage_session_id']}").status == 404
        assert other.request("DELETE", f"/files/{get_file_route(file)}").status == 404
        assert send_program(other, "true", files=[file]).read_response().status == 403
    assert download_file(api.with_changes(token=None), private).status == 401
    assert import_file(same_tenant_user, private, b"private").code == "IMPORT_SOURCE_UNAUTHORIZED"
    assert (
        get_stdout(start_program(same_tenant_user, CD_TO_DATA_DIRECTORY + "cat b", files=[shared]))
        == "shared"
    )
    assert download_file(api, private).body == b"private"


def test_an_import_that_does_not_match_its_upload_changes_nothing(api, gateway):
    file = upload_file(api, "a", b"content")
    for changes in {"bytes": 8}, {"sha256": "0" * 64}:
        assert import_file(api, file, b"content", **changes).code == "INVALID_REQUEST"
    assert import_file(api, file, b"content", path="README.md").code == "EDIT_CONFLICT"
    assert not (gateway.root / "in").exists()


def test_a_program_gets_its_inputs_and_delivers_what_is_new_or_changed(api):
    contents = {"big.bin": BINARY, "d/edit.txt": b"old", "gone": b"", "skills/s/a.md": b"a"}
    code = """cp big.bin 'copy of $(big).bin'; printf new > d/edit.txt; rm gone; touch big.bin empty
        echo x | tee skills/s/a.md > skills/s/b.md; ln -s /etc/passwd link; mkfifo pipe
        pwd; exec true"""
    response = start_program(
        api,
        CD_TO_DATA_DIRECTORY + code,
        files=[upload_file(api, *pair) for pair in contents.items()],
    )
    data_directory = get_stdout(response).strip()
    assert {file["name"]: download_file(api, file).body for file in response["files"]} == {
        "copy of $(big).bin": BINARY,
        "d/edit.txt": b"new",
        "empty": b"",
    }
    assert response["deleted_files"] == ["gone"]
    assert "artifact_delivery" not in response
    assert api.run(f"test -e {data_directory}")["exitCode"] == 1
    second_response = start_program(
        api, CD_TO_DATA_DIRECTORY + "ls; cat d/*", files=response["files"][2:]
    )
    assert (get_stdout(second_response), second_response["files"]) == ("d\nnew", [])


def test_a_failed_program_leaves_no_files_behind(api):
    response = start_program(
        api, CD_TO_DATA_DIRECTORY + "mkdir d; touch d/x; chmod 500 d; pwd; false"
    )
    assert "files" not in response
    assert api.run(f"test -e {response['stdout']}")["exitCode"] == 1


@pytest.mark.parametrize("padding_length", [0, 5000, 40_000])
def test_a_script_without_files_is_staged_unchanged_and_deleted(api, padding_length):
    comment = "# 'a' \"b\" \\n %s $(c) `d` ! é😀\x01\x7f" + "x" * padding_length
    code = f'echo "$0"; ls -A "$LIBRECHAT_CODE_DATA_DIR"; tail -n 1 "$0"\n{comment}'
    response = start_program(api, code)
    script_path, last_line = get_stdout(response).split("\n")
    assert (last_line, response["stderr"]) == (comment, "")
    assert "artifact_delivery" not in response
    assert api.run(f'test -e "$(dirname {script_path})"')["exitCode"] == 1


def test_a_leftover_program_directory_is_replaced(api):
    api.run('mkdir -p "$TMPDIR/workbridge-program/leftover"')
    response = start_program(api, 'ls "${0%/*}" | grep -v ^data-')
    assert (get_stdout(response), response["stderr"]) == ("program\n", "")


def test_a_program_that_deletes_its_only_input_reports_that(api):
    files = [upload_file(api, "gone", b"")]
    response = start_program(api, CD_TO_DATA_DIRECTORY + "rm gone", files=files)
    assert response["deleted_files"] == ["gone"]


def test_files_that_cannot_be_delivered_are_counted_and_named(api):
    response = start_program(
        api, CD_TO_DATA_DIRECTORY + r"touch {100..200} $'\xff'; truncate -s 101M 0huge"
    )
    assert len(response["files"]) == 100
    assert response["artifact_delivery"] == {
        "code": "artifact_delivery_failed",
        "status": "partial",
        "attempted": 103,
        "delivered": 100,
        "failed": 3,
    }
    for cause in "'0huge' was not delivered", "100 files at most", "not a plain UTF-8 path":
        assert cause in response["stderr"]


def test_the_collector_exits_only_after_the_worker_has_read_its_messages(tmp_path, monkeypatch):
    """Its exit closes the connection, which the worker could see before the last message."""
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with socket.create_server("channel", family=socket.AF_UNIX) as listener:
        argv = [sys.executable, "-IS", inside.__file__, "channel", "collect", "gone", "gone/data"]
        with (
            subprocess.Popen(argv, stderr=subprocess.PIPE) as collector,
            listener.accept()[0] as connection,
        ):
            received = b""
            while not received.endswith(inside.encode_message(inside.END)):
                byte = connection.recv(1)
                assert byte, received
                received += byte
            connection.sendall(inside.encode_message(inside.STDERR, b"waiting"))
            assert collector.stderr.read(7) == b"waiting"
            connection.sendall(inside.encode_message(inside.EXIT, b"\0"))
    assert collector.returncode == 0


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/json", b"{}"),
        ("multipart/form-data", b"no boundary"),
        ("multipart/form-data; boundary=b", b"--b--\r\n"),
        (
            "multipart/form-data; boundary=b",
            b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\ncut sh',
        ),
    ],
)
def test_a_malformed_upload_is_rejected(api, content_type, body):
    assert api.post("/upload", body, {"Content-Type": content_type}).code == "BAD_REQUEST"


def test_limit_errors_name_their_flag_and_expired_files_are_deleted(harness):
    flags = ["--max-upload-bytes=600000", "--max-stored-bytes=1000000", "--retention-ms=200"]
    gateway = harness.start_up(*flags)
    api = gateway.api

    def count_stored_chunks():
        with closing(sqlite3.connect(gateway.state / "gateway.db")) as database:
            return database.execute("SELECT count(*) FROM upload_pieces").fetchone()[0]

    error_body = post_files(api, {"small": b"x", "large": BINARY[:600_001]}).expect_json(413)
    assert ("--max-upload-bytes" in error_body["error"], count_stored_chunks()) == (True, 0)
    stored_file = upload_file(api, "fits", BINARY[:600_000])
    assert (
        "--max-stored-bytes"
        in post_files(api, {"more": BINARY[:500_000]}).expect_json(413)["error"]
    )
    assert download_file(api, stored_file).body == BINARY[:600_000]
    gateway.stop()
    api = harness.start_up(*flags, "--upload-retention-ms=1", state=gateway.state).api
    assert download_file(api, stored_file).status == 404
    wait_until(lambda: count_stored_chunks() == 0)

"""`read_bytes`, `write_bytes` and `workbridge cp`, through two replicas behind nginx."""

import asyncio
import io
import json
import os
import random
import struct
import subprocess
import tarfile

import pytest

from tests.harness.cluster import Cluster
from tests.harness.daemons import OWNER_TOKEN
from tests.harness.waiting import wait_until
from workbridge import AsyncClient, Client, NotStarted
from workbridge.client.streaming.streams import open_stream
from workbridge.client.transfer import copying, local_files
from workbridge.client.transfer.contents import find_content
from workbridge.link.stream import Stream
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.streams import WINDOW_BYTES
from workbridge.protocol.link.transfers import Archive

DATA = random.Random(0).randbytes(3 * WINDOW_BYTES + 1)
TRANSFER_ID = "t" * 16


@pytest.fixture(scope="module")
def cluster(module_harness, postgres_server):
    database_url = postgres_server.create_database()
    cluster = Cluster(module_harness, database_url=database_url, replicas=2)
    cluster.database_url = database_url
    return cluster


@pytest.fixture
def workspace(cluster):
    with Client(cluster.api.url, OWNER_TOKEN) as client:
        yield client.workspace()


@pytest.fixture
async def async_workspace(cluster):
    async with AsyncClient(cluster.api.url, OWNER_TOKEN) as client:
        yield client.workspace()


@pytest.fixture
def run_cp(cluster, module_harness):
    env = {"WORKBRIDGE_URL": cluster.api.url, "WORKBRIDGE_TOKEN": OWNER_TOKEN}
    return lambda *arguments: module_harness.run_cli("cp", *arguments, env=env)


def build_tar(*entries):
    """Each entry is a name, a `tarfile` type and a link target."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, entry_type, link_target in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = entry_type, link_target
            archive.addfile(entry, io.BytesIO())
    return file


def upload_raw(api, body):
    return api.request("PUT", f"/workspace-tools/transfers/{TRANSFER_ID}", body)


@pytest.mark.parametrize("replica_index", [0, 1])
def test_bytes_round_trip_on_each_replica_and_can_be_undone(cluster, replica_index):
    with Client(cluster.gateways[replica_index].url, OWNER_TOKEN) as client:
        workspace, path = client.workspace(), f"bytes/{replica_index}.bin"
        workspace.write_bytes(path, b"")
        assert workspace.read_bytes(path) == b""
        assert workspace.write_bytes(path, DATA).bytes_written == len(DATA)
        assert workspace.read_bytes(path, max_bytes=len(DATA)) == DATA
        workspace.undo()
    assert (cluster.root / path).read_bytes() == b""


def test_an_upload_gets_the_attributes_of_a_new_file_in_its_directory(cluster, workspace):
    # A default ACL of `user::rw-, group::rw-, mask::rw-, other::---`, as acl_ea.h encodes it.
    entries = [(0x01, 6), (0x04, 6), (0x10, 6), (0x20, 0)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry, -1) for entry in entries)
    for name in "plain", "shared":
        (directory := cluster.root / name).mkdir()
        if name == "shared":
            os.setxattr(directory, "system.posix_acl_default", acl)
        workspace.write_file(f"{name}/written", "text")
        assert workspace.write_bytes(f"{name}/uploaded", DATA).bytes_written == len(DATA)
        written, uploaded = sorted(directory.iterdir(), reverse=True)
        assert uploaded.read_bytes() == DATA
        assert (uploaded.stat().st_mode, uploaded.stat().st_nlink) == (written.stat().st_mode, 1)
        assert os.listxattr(uploaded) == os.listxattr(written)
    assert os.listxattr(uploaded)


def test_rejections_name_their_cause_and_change_nothing(cluster, workspace, tmp_path):
    (cluster.root / "kept").write_bytes(b"old")
    (tmp_path / "outside").write_bytes(b"outside")
    (cluster.root / "link").symlink_to(tmp_path)
    for code, call in [
        ("NOT_FOUND", lambda: workspace.read_bytes("missing")),
        ("INVALID_PATH", lambda: workspace.read_bytes(".git")),
        ("INVALID_PATH", lambda: workspace.read_bytes("link/outside")),
        ("READ_LIMIT_EXCEEDED", lambda: workspace.read_bytes("kept", max_bytes=2)),
        ("INVALID_PATH", lambda: workspace.write_bytes("link/outside", b"new")),
        ("INVALID_PATH", lambda: workspace.write_bytes(".git/hooks/pre-commit", b"new")),
        ("INVALID_PATH", lambda: workspace.write_bytes(".", b"new")),
        ("EDIT_CONFLICT", lambda: workspace.write_bytes("kept", b"new", overwrite=False)),
    ]:
        with pytest.raises(NotStarted) as raised:
            call()
        assert raised.value.code == code, raised.value
    assert (cluster.root / "kept").read_bytes() == b"old"
    assert (tmp_path / "outside").read_bytes() == b"outside"


def test_cp_copies_a_directory_in_both_directions(cluster, run_cp, tmp_path):
    source = tmp_path / "tree"
    (source / "a/empty").mkdir(parents=True)
    (source / "a/data.bin").write_bytes(DATA)
    (source / os.fsdecode(b"odd \n\xff" + b"x" * 200)).write_text("odd")
    (source / "run.sh").touch(0o755)
    (source / "link").symlink_to("a/data.bin")
    for private_directory in source, source / "a":
        private_directory.chmod(0o700)
    for arguments in (source, "repo:"), (":tree", tmp_path / "copy"):
        result = run_cp(*arguments)
        assert (result.returncode, result.stderr) == (0, "")
    subprocess.run(["diff", "-r", "--no-dereference", source, tmp_path / "copy"], check=True)
    assert os.access(tmp_path / "copy/run.sh", os.X_OK)
    for copy in cluster.root / "tree", tmp_path / "copy":
        modes = [(copy / name).stat().st_mode & 0o777 for name in (".", "a", "a/empty")]
        assert modes == [0o700, 0o700, (source / "a/empty").stat().st_mode & 0o777]


async def test_an_upload_can_be_cancelled_while_it_reads(async_workspace, tmp_path, monkeypatch):
    task, loop = None, asyncio.get_running_loop()

    def cancel_while_reading(*_):
        loop.call_soon_threadsafe(task.cancel)
        wait_until(task.cancelling)
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.2), loop).result()
        yield b""

    monkeypatch.setattr(local_files, "encode_directory", cancel_while_reading)
    task = asyncio.create_task(copying.upload(async_workspace, str(tmp_path), "cancelled"))
    with pytest.raises(asyncio.CancelledError):
        await task


def test_cp_reports_what_it_may_not_copy(cluster, run_cp, tmp_path):
    (tmp_path / "clone/.git/hooks").mkdir(parents=True)
    (tmp_path / "clone/file").touch()
    result = run_cp(tmp_path / "clone", "repo:vendor/")
    assert (result.returncode, "'vendor/clone/.git'" in result.stderr) == (1, True), result.stderr
    assert os.listdir(cluster.root / "vendor/clone") == ["file"]


def test_a_transfer_belongs_to_its_principal(cluster, module_harness):
    created = module_harness.run_cli("token", "create", "--database-url", cluster.database_url)
    other = cluster.api.with_changes(token=created.stdout.strip())
    # As bytes, the request bypasses the harness's check that LibreChat knows the result.
    request = json.dumps(cluster.api.build_body("read_bytes", path="README.md")).encode()
    transfer_id = cluster.api.post("/workspace-tools/execute", request).json["transferId"]
    assert other.get(f"/workspace-tools/transfers/{transfer_id}").code == "UNKNOWN_RESOURCE"
    assert upload_raw(cluster.api, b"private").status == 204
    response = other.call_tool("write_bytes", path="taken", transferId=TRANSFER_ID)
    assert response.code == "IMPORT_SOURCE_UNAUTHORIZED"
    assert cluster.api.request("DELETE", f"/workspace-tools/transfers/{TRANSFER_ID}").status == 204


def test_a_read_only_worker_accepts_no_upload_and_forwards_nothing(harness):
    gateway = harness.start_gateway()
    harness.start_worker(harness.pair(gateway), allow=())
    assert upload_raw(gateway.api, b"data").code == "WRITE_DISABLED"
    assert gateway.api.get("/workspace-tools/ports", workspaceId="repo").code == "COMMAND_DISABLED"


async def test_masked_files_are_not_downloaded(harness, tmp_path):
    (root := harness.directory / "secrets").mkdir()
    (root / ".env").write_text("KEY=value")
    (root / "public").touch()
    async with AsyncClient(harness.start_up(roots=[root]).url, OWNER_TOKEN) as client:
        with pytest.raises(NotStarted, match="masked"):
            await client.workspace().read_bytes(".env")
        assert await copying.download(client.workspace(), ".", tmp_path / "copy") == [".env"]
    assert os.listdir(tmp_path / "copy") == ["public"]


async def test_cp_resumes_after_the_link_is_cut(cluster, async_workspace, tmp_path, monkeypatch):
    handle_message, cut_counts = Stream.handle_message, []

    def cut_link_once(stream, message):
        if stream.is_open and stream not in cut_counts:
            cut_counts.append(stream)
            cluster.relay.cut()
        handle_message(stream, message)

    monkeypatch.setattr(Stream, "handle_message", cut_link_once)
    (tmp_path / "source").write_bytes(DATA)
    await copying.upload(async_workspace, str(tmp_path / "source"), "resumed")
    await copying.download(async_workspace, "resumed", tmp_path)
    assert ((tmp_path / "resumed").read_bytes() == DATA, len(cut_counts)) == (True, 2)


async def test_stalled_transfers_block_no_other_call(cluster, async_workspace):
    await async_workspace.write_bytes("large", DATA)
    source = await find_content(async_workspace._sender, "large")
    session = async_workspace._sender.session
    async with (
        open_stream(session, f"transfers/{TRANSFER_ID}/stream", {"action": "upload"}) as upload,
        open_stream(
            session, f"transfers/{source.transfer_id}/stream", {"action": "download"}
        ) as download,
    ):
        await upload.write(b"partial")
        download.write_eof()
        received = bytearray(await download.read())
        await async_workspace.write_bytes("large", b"replaced")
        while data := await download.read():
            received += data
    assert received == DATA
    response = cluster.api.call_tool("write_bytes", path="large", transferId=TRANSFER_ID)
    assert response.code == "IMPORT_SOURCE_UNAUTHORIZED"
    assert (cluster.root / "large").read_bytes() == b"replaced"


async def test_a_failed_download_keeps_the_old_file(async_workspace, tmp_path, monkeypatch):
    await async_workspace.write_bytes("interrupted", DATA)
    (tmp_path / "interrupted").write_bytes(b"old")
    read = Stream.read

    async def read_then_fail(stream):
        data = await read(stream)
        stream.abort(Failure("OUTCOME_UNKNOWN", "The connection was lost."))
        return data

    monkeypatch.setattr(Stream, "read", read_then_fail)
    with pytest.raises(NotStarted, match="connection was lost"):
        await copying.download(async_workspace, "interrupted", tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


INVALID_ARCHIVES = [
    [("../escaped", tarfile.REGTYPE, "")],
    [("link", tarfile.SYMTYPE, ".."), ("link/escaped", tarfile.REGTYPE, "")],
    [("existing-link/escaped", tarfile.REGTYPE, "")],
    [("hard", tarfile.LNKTYPE, "../escaped")],
    [("fifo", tarfile.FIFOTYPE, "")],
]


@pytest.mark.parametrize("entries", INVALID_ARCHIVES)
def test_an_archive_cannot_write_outside_its_destination(cluster, tmp_path, entries):
    for parent in tmp_path, cluster.root:
        (destination := parent / tmp_path.name).mkdir()
        (destination / "existing-link").symlink_to("..")
    with pytest.raises(Failure):
        local_files.extract_archive(Archive(build_tar(*entries)), tmp_path / tmp_path.name)
    assert upload_raw(cluster.api, build_tar(*entries).getvalue()).status == 204
    response = cluster.api.call_tool(
        "write_bytes", path=tmp_path.name, transferId=TRANSFER_ID, archive=True
    )
    assert response.json["outcome"] == "not_started"
    for parent in tmp_path, cluster.root:
        assert not (parent / "escaped").exists()
        assert os.listdir(parent / tmp_path.name) == ["existing-link"]


def test_a_truncated_archive_is_rejected():
    complete = build_tar(("a", tarfile.REGTYPE, ""), ("b", tarfile.REGTYPE, "")).getvalue()
    with pytest.raises(Failure, match="no end marker"):
        Archive(io.BytesIO(complete[: tarfile.BLOCKSIZE]))

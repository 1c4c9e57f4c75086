"""A worker keeps nothing for a stream, a sandbox or a checkout that is gone."""

import asyncio
import gc
import weakref
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.errors import Failure
from workbridge.protocol.link import frames
from workbridge.protocol.link.streams import OFFSET_MESSAGE, MessageType, StreamTarget, encode_reset
from workbridge.protocol.tools import ReadFile
from workbridge.worker.channel.server import ChannelServer
from workbridge.worker.files import tools
from workbridge.worker.link.streams import StreamServer
from workbridge.worker.sandbox.host import view_monitor
from workbridge.worker.workdir import Workdir


class MemoryTarget(StreamTarget, frozen=True):
    pass


class HandlerState:
    def handle_control(self, body):
        pass


@pytest.mark.parametrize("is_reset_by_client", [False, True])
async def test_an_ended_stream_keeps_only_its_failure_for_a_resumption(is_reset_by_client):
    server, sent_frames, streams, states = StreamServer(), [], [], weakref.WeakSet()
    has_written, may_fail = asyncio.Event(), asyncio.Event()
    failure = "FORBIDDEN", "Ended by the test."

    async def serve_stream(stream, *_):
        states.add(state := HandlerState())
        streams.append(stream)
        stream.on_control = state.handle_control
        await stream.write(b"unacknowledged")
        has_written.set()
        await may_fail.wait()
        raise Failure(*failure)

    def open_stream(connection_id, resume):
        fields = {"target_name": MemoryTarget.get_name(), "operation_id": "", "key": "key"}
        fields |= {"target": msgspec.msgpack.encode(MemoryTarget()), "owner": False}
        server.handle_frame(
            frames.StreamOpen(connection_id, principal="a", resume=resume, **fields)
        )

    server.register(MemoryTarget, serve_stream)
    server.set_link(SimpleNamespace(send=sent_frames.append))
    open_stream("first", resume=False)
    for message in OFFSET_MESSAGE.pack(MessageType.SYNC, 0), bytes([MessageType.DATA]) + b"unread":
        server.handle_frame(frames.StreamMessage("first", message))
    await has_written.wait()
    if is_reset_by_client:
        server.handle_frame(frames.StreamMessage("first", encode_reset(Failure(*failure))))
    else:
        may_fail.set()
    await asyncio.wait(server._tasks._tasks)
    gc.collect()
    assert (len(states), len(streams[0]._unread), len(streams[0]._unacknowledged)) == (0, 0, 0)
    open_stream("second", resume=True)
    assert sent_frames[-1] == frames.StreamMessage("second", encode_reset(Failure(*failure)))


def test_the_channel_forgets_a_sandbox_that_is_gone():
    server = ChannelServer(has_private_network=True)
    for number in range(10):
        workdir = SimpleNamespace(key=IsolationKey("w", worktree=f"lane{number}"))
        config = server.configure_sandbox(workdir, Path("/run/example"))
    assert list(server._configs.values()) == [config]
    assert "/run/example" in server.get_client_command(workdir)


def test_the_view_monitor_forgets_deleted_directories(tmp_path):
    watcher = view_monitor._EntryWatcher()
    for number in range(10):
        (directory := tmp_path / str(number)).mkdir()
        watcher.watch_entries(str(tmp_path), {directory.name.encode()})
        watcher.watch_entries(str(directory), {b".git"})
        directory.rmdir()
        assert watcher.get_change_count() == number + 1
    watcher._watcher.close()
    assert not watcher._entries


async def test_file_tools_remember_a_limited_number_of_roots(tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "_MAX_CACHED_ROOTS", 3)
    file_tools = tools.FileTools(tmp_path / "staging")
    for number in range(10):
        (root := tmp_path / str(number)).mkdir()
        (root / "a").write_text("text")
        workdir = Workdir(key=IsolationKey("w"), root=root, home=tmp_path / "home")
        await file_tools._read_file(
            workdir, ReadFile(protocol_version=1, workspace_id="w", path="a")
        )
        assert len(file_tools._is_local_by_root) <= 3
    file_tools.close()

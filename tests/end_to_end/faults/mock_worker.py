"""A worker that sends the frames that a test specifies. It shares no code with the real one."""

import asyncio
import base64
import time
from collections import deque

import aiohttp
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import msgpack

from tests.harness.waiting import WAIT_TIMEOUT

OFFER = {
    "workspaces": [{"id": "repo", "name": "repo"}],
    "slots": 4,
    "detached_slots": 4,
    "writes": True,
    "commands": True,
    "sandbox": "none",
}
RESULT = {
    "protocolVersion": 1,
    "operation": "execute_command",
    "workspaceId": "repo",
    "exitCode": 0,
    "stdout": "valid output",
    "stderr": "",
    "truncated": False,
    "timedOut": False,
}


class MockLink:
    def __init__(self, socket):
        self.socket = socket
        self._frames = deque()

    async def send_frame(self, frame_type, **fields):
        await self.socket.send_bytes(msgpack.encode([{"type": frame_type, **fields}]))

    async def receive_frame(self):
        """Return the next frame that is not a ping, or None once the link has closed."""
        while not self._frames:
            message = await asyncio.wait_for(self.socket.receive(), WAIT_TIMEOUT)
            if message.type is not aiohttp.WSMsgType.BINARY:
                return None
            self._frames.extend(
                frame for frame in msgpack.decode(message.data) if frame["type"] != "Ping"
            )
        return self._frames.popleft()

    async def expect_frame(self, frame_type):
        """Return the next frame, and assert that its type is `frame_type`."""
        frame = await self.receive_frame()
        assert frame, f"the link closed before {frame_type}"
        assert frame["type"] == frame_type, frame
        return frame

    async def wait_until_closed(self):
        while await self.receive_frame():
            pass


class MockWorker:
    def __init__(self, http, gateway, worker_id):
        self._http, self._url, self._id = http, gateway.url, worker_id
        self._key = Ed25519PrivateKey.generate()
        code = gateway.admin.post("/bridge/pairings", {"workerId": worker_id}).expect_json()["code"]
        key = base64.b64encode(self._key.public_key().public_bytes_raw()).decode()
        body = {"workerId": worker_id, "code": code, "publicKey": key}
        gateway.api.post("/bridge/enrol", body).expect_json()

    async def open_link(self, held=()):
        """Return a new link and its unsent Hello fields. `held` lists running operations' ids."""
        link = MockLink(await self._http.ws_connect(f"{self._url}/bridge/link"))
        nonce = (await link.expect_frame("Challenge"))["nonce"]
        claim = [["repo", "", ""], "command"]
        return link, {
            "version": 1,
            "worker_id": self._id,
            "signature": self._key.sign(b"workbridge-link\0%b\0%b" % (self._id.encode(), nonce)),
            "incarnation": "only",
            "clock": time.monotonic(),
            "offer": OFFER,
            "held": [
                {"id": operation_id, "claim": claim, "started": True} for operation_id in held
            ],
        }

    async def connect(self, held=()):
        """Open a link and complete the handshake."""
        link, hello = await self.open_link(held)
        await link.send_frame("Hello", **hello)
        await link.expect_frame("Probe")
        await link.send_frame("Echo")
        await link.expect_frame("Welcome")
        return link

"""Reads a running command's output from its worker, which pauses the command for a slow reader."""

import os
import time
from collections.abc import AsyncGenerator
from copy import copy

from workbridge.client.errors import WorkbridgeError
from workbridge.client.session import GatewayCall, GatewaySession
from workbridge.protocol.link.command_io import MAX_WAIT_SECONDS, decode_records
from workbridge.protocol.output import OutputChunk

# A reader that is slow to consume a page requests the rest again, which shows its progress.
RENEW_SECONDS = 10.0
# The codes of a worker, and of a gateway, that lacks the route.
_UNSUPPORTED_CODES = ("WORKER_MISMATCH", "UNKNOWN_RESOURCE")


class LiveOutputReader:
    def __init__(self, session: GatewaySession, route: str) -> None:
        self.is_supported = True
        self._session = session
        self._route = route
        self._reader = os.urandom(12).hex()

    async def read_chunks(self, cursor: int) -> AsyncGenerator[OutputChunk]:
        """Yield the output from `cursor` until a request fails, as it does once the command ends.

        Nothing is retried here: the caller's next poll handles an outage.
        """
        session = copy(self._session)
        session.reconnect_timeout = 0
        while True:
            query = {
                "reader": self._reader,
                "cursor": cursor,
                "waitMs": int(MAX_WAIT_SECONDS * 1e3),
            }
            call = GatewayCall(route=self._route, query=query, server_wait=2 * MAX_WAIT_SECONDS)
            try:
                chunks = list(decode_records((await session.send(call)).body))
            except WorkbridgeError as error:
                self.is_supported = error.code not in _UNSUPPORTED_CODES
                return
            except ValueError:  # The response is not from a gateway, so the caller must poll.
                self.is_supported = False
                return
            renew_at = time.monotonic() + RENEW_SECONDS
            for chunk in chunks:
                yield chunk
                cursor = chunk.end
                if time.monotonic() > renew_at:
                    break

"""Sends a running command's input. Offsets make every request safe to repeat."""

from workbridge.client.session import GatewayCall, GatewaySession
from workbridge.protocol.link.command_io import MAX_INPUT_BYTES, MAX_WAIT_SECONDS, InputStatus


class InputWriter:
    """One sequence of input bytes. After an error or an interruption its offset is unknown."""

    def __init__(self, session: GatewaySession, route: str, operation_id: str, key: str) -> None:
        """Writers with the same `key` send the same sequence, of which each byte arrives once."""
        self._session = session
        self._route = route
        self._operation_id = operation_id
        self._key = key
        self._offset = 0

    async def write(self, data: bytes, *, end: bool = False) -> None:
        """Return once the worker has accepted all of `data`. `end` then closes stdin."""
        start, stop = self._offset, self._offset + len(data)
        while True:
            body = data[self._offset - start : self._offset - start + MAX_INPUT_BYTES]
            is_last = self._offset + len(body) == stop
            call = GatewayCall(
                method="POST",
                route=self._route,
                query={"writer": self._key, "offset": self._offset, "end": int(end and is_last)},
                headers={"Content-Type": "application/octet-stream"},
                body=body,
                server_wait=3 * MAX_WAIT_SECONDS,
                operation_id=self._operation_id,
            )
            status = await self._session.fetch(call, InputStatus)
            self._offset = min(status.offset, stop)
            if status.complete and is_last:
                return

"""Typed RPC calls to the gateway, on behalf of one operation."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec

from workbridge.protocol.link.rpc import AnyRpcCall, ReadUpload
from workbridge.protocol.tools import ImportSource


class RpcClient:
    """Encodes calls for `call_gateway`, which sends one payload and returns the response's."""

    def __init__(self, call_gateway: Callable[[bytes], Awaitable[bytes]]) -> None:
        self._call_gateway = call_gateway

    async def call(self, request: AnyRpcCall, response_type: Any = None) -> Any:
        """Wait for the response, even across reconnects. Raises a gateway error as `Failure`."""
        response = await self._call_gateway(msgspec.msgpack.encode(request))
        return msgspec.msgpack.decode(response, type=response_type)

    async def read_upload(self, source: ImportSource, size: int) -> AsyncIterator[bytes]:
        """Yield the `size` bytes of `source`, an upload that the gateway stores."""
        position = 0
        while position < size:
            chunk = await self.call(ReadUpload(source, position), bytes)
            position += len(chunk)
            yield chunk

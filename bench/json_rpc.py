"""Minimal JSON-RPC and MCP clients, so that the client uses little CPU."""

import asyncio
import subprocess
from contextlib import asynccontextmanager
from itertools import count

import msgspec


class JsonRpcClient:
    def __init__(self, process):
        self._process, self._ids, self._pending_responses = process, count(1), {}

    async def read_responses(self):
        async for line in self._process.stdout:
            message = msgspec.json.decode(line)
            if "method" not in message:
                self._pending_responses.pop(message["id"]).set_result(message)
        for future in self._pending_responses.values():
            future.set_exception(ConnectionError("the server exited before its response"))

    def send_message(self, method, **fields):
        message = {"jsonrpc": "2.0", "method": method} | fields
        self._process.stdin.write(msgspec.json.encode(message) + b"\n")

    async def call(self, method, **params):
        request_id = next(self._ids)
        future = self._pending_responses[request_id] = asyncio.Future()
        self.send_message(method, id=request_id, params=params)
        response = await future
        assert "result" in response, response
        return response["result"]


@asynccontextmanager
async def run_json_rpc_server(argv, client_class=JsonRpcClient, **options):
    """Run `argv` and yield a `client_class`. The process must exit at the end of its stdin."""
    process = await asyncio.create_subprocess_exec(
        *map(str, argv), stdin=subprocess.PIPE, stdout=subprocess.PIPE, limit=2**26, **options
    )
    client = client_class(process)
    reader_task = asyncio.create_task(client.read_responses())
    try:
        yield client
    finally:
        process.stdin.close()
        await process.wait()
        await reader_task


class McpTools:
    """The MCP requests of a client that has the method `call`."""

    async def call_tool(self, name, **arguments):
        """Return the text of the tool's result, which must not be an error."""
        result = await self.call("tools/call", name=name, arguments=arguments)
        assert not result.get("isError"), result
        return result["content"][0]["text"]


class McpStdioClient(McpTools, JsonRpcClient):
    pass


class McpHttpClient(McpTools):
    """A client of a stateless server. `session` is an `aiohttp.ClientSession` with credentials."""

    def __init__(self, session, url):
        self._session, self._url, self._ids = session, url, count(1)

    async def call(self, method, **params):
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        headers = {"Accept": "application/json, text/event-stream"}
        async with self._session.post(self._url, json=message, headers=headers) as response:
            body = await response.read()
        # The result is the whole body, or the last event of a stream.
        return msgspec.json.decode(body.rpartition(b"\ndata: ")[2])["result"]


@asynccontextmanager
async def run_mcp_server(argv, env):
    """Run the stdio server `argv`, and yield its initialized `McpStdioClient`."""
    async with run_json_rpc_server(
        argv, McpStdioClient, env=env, stderr=subprocess.DEVNULL
    ) as client:
        client_info = {"name": "bench", "version": "1"}
        await client.call(
            "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client_info
        )
        client.send_message("notifications/initialized")
        yield client

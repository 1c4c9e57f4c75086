"""A model API on loopback whose tool calls come from a script."""

import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class AnthropicApi:
    @staticmethod
    def list_tools(request):
        return [tool["name"] for tool in request.get("tools", ())]

    @staticmethod
    def list_results(request):
        return [
            block["content"]
            for message in request["messages"]
            for block in message["content"]
            if isinstance(block, dict) and block["type"] == "tool_result"
        ]

    @staticmethod
    def build_message(call):
        """Return the response to a request without `stream`."""
        start, block_start, *_, message_delta, _ = AnthropicApi.build_events(call)
        content = {"input": call[1]} if call else {"text": "Done."}
        blocks = [block_start["content_block"] | content]
        return start["message"] | message_delta["delta"] | {"content": blocks}

    @staticmethod
    def build_events(call):
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
        if call:
            block = {"type": "tool_use", "id": create_id(), "name": call[0], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": create_id(), "type": "message", "role": "assistant", "model": "mock"}
        stop = {"stop_reason": "tool_use" if call else "end_turn"}
        return [
            {"type": "message_start", "message": message | {"content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        ]


class OpenAiApi:
    """The Responses API. A tool in a namespace is named `NAMESPACE.TOOL` here."""

    @staticmethod
    def list_tools(request):
        names = []
        for source in (request, *request["input"]):  # `tool_search` returns more tools
            for tool in source.get("tools", ()):
                name = tool.get("name", tool["type"])
                names += [f"{name}.{child['name']}" for child in tool.get("tools", ())] or [name]
        return names

    @staticmethod
    def list_results(request):
        items = [item for item in request["input"] if item.get("type", "").endswith("_output")]
        return [item.get("output", "") for item in items]

    @staticmethod
    def build_events(call):
        content = [{"type": "output_text", "text": "Done."}]
        item = {"type": "message", "role": "assistant", "content": content}
        if call:
            namespace, _, name = call[0].rpartition(".")
            item = {"call_id": create_id(), "name": name, "namespace": namespace or None}
            if name == "tool_search":
                item |= {"type": "tool_search_call", "execution": "client", "arguments": call[1]}
            elif isinstance(call[1], str):
                item |= {"type": "custom_tool_call", "input": call[1]}
            else:
                item |= {"type": "function_call", "arguments": json.dumps(call[1])}
        response = {"id": create_id()}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        ]


class GeminiApi:
    @staticmethod
    def list_tools(request):
        groups = [group.get("functionDeclarations", ()) for group in request.get("tools", ())]
        return [tool["name"] for group in groups for tool in group]

    @staticmethod
    def list_results(request):
        parts = [part for content in request["contents"] for part in content["parts"]]
        return [part["functionResponse"] for part in parts if "functionResponse" in part]

    @staticmethod
    def build_events(call):
        part = {"functionCall": {"name": call[0], "args": call[1]}} if call else {"text": "Done."}
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        return [{"candidates": [candidate]}]


def create_id():
    return f"id_{secrets.token_hex(8)}"


class MockModel(ThreadingHTTPServer):
    """Serves `api`. `create_script(model)` is a generator that yields `(tool, arguments)`.

    It is sent each call's result as JSON text. `tools` has the names that the client last offered.
    """

    def __init__(self, api, create_script):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.api, self.tools = api, []
        self._script, self._call_count = create_script(self), 0
        self._is_finished, self._error = False, None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def get_next_call(self, request):
        tools = self.api.list_tools(request)
        if not tools:  # a request for a title or a summary
            return None
        self.tools = tools
        try:
            results = self.api.list_results(request)
            assert len(results) == self._call_count
            self._call_count += 1
            return self._script.send(json.dumps(results[-1]) if results else None)
        except StopIteration:
            self._is_finished = True
        except Exception as error:
            self._error = self._error or error
        return None

    def assert_finished(self):
        if self._error:
            raise self._error
        assert self._is_finished, f"the client stopped after {self._call_count} calls"

    def close(self):
        self.shutdown()
        self.server_close()


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.path.split("?")[0].endswith(("messages", "responses", "GenerateContent")):
            self.send_error(404)
            return
        api, request = self.server.api, json.loads(body)
        call = self.server.get_next_call(request)
        self.send_response(200)
        if api is AnthropicApi and not request.get("stream"):
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(api.build_message(call)).encode())
            return
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in api.build_events(call):
            name_line = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name_line}data: {json.dumps(event)}\n\n".encode())

"""Calls the file tools without a gateway, and validates every response as LibreChat does."""

import asyncio
import hashlib
import json
from dataclasses import replace

import msgspec
import pytest

from tests.harness.librechat_checker import check_error, check_result
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.errors import Failure
from workbridge.protocol.tools import ToolRequest
from workbridge.worker.files import FileTools
from workbridge.worker.workdir import Workdir


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


class FileToolsDriver:
    """Runs the tools in the workspace `root`, on an event loop of its own."""

    def __init__(self, root, staging):
        root.mkdir(exist_ok=True)
        self.root = root.resolve()
        self.workdir = Workdir(IsolationKey("w"), self.root, "home")
        self.tools = FileTools(staging)
        self.runner = asyncio.Runner()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.runner.close()
        self.tools.close()

    def update_workdir(self, **fields):
        self.workdir = replace(self.workdir, **fields)

    def create_files(self, contents):
        for path, content in contents.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_bytes(content.encode() if type(content) is str else content)

    def read_bytes(self, path):
        return (self.root / path).read_bytes()

    def list_entries(self):
        return sorted(str(path.relative_to(self.root)) for path in self.root.rglob("*"))

    async def send_request(self, operation, chunks=None, **fields):
        body = {"protocolVersion": 1, "workspaceId": "w", "operation": operation, **fields}
        request = msgspec.convert(body, ToolRequest)
        try:
            if chunks:
                result = await self.tools.import_file(self.workdir, request, chunks)
            else:
                result = await self.tools.run_tool(self.workdir, request)
        except Failure as failure:
            check_error(failure.spec.status, msgspec.json.encode(failure.to_body()))
            raise
        check_result(body, encoded := msgspec.json.encode(result))
        return json.loads(encoded)

    def call_tool(self, operation, **fields):
        return self.runner.run(self.send_request(operation, **fields))

    def read_file(self, path, **fields):
        return self.call_tool("read_file", path=path, **fields)

    def write_file(self, path, content="new", **fields):
        return self.call_tool("write_file", path=path, content=content, **fields)

    def edit_file(self, path, old="old", new="new", operation="edit_file", **fields):
        edit = {"oldText": old, "newText": new}
        if fields.pop("replaceAll", False):
            edit["replaceAll"] = True
        return self.call_tool(operation, path=path, edits=[edit], **fields)

    def preview_edit(self, path, old="old", new="new", **fields):
        return self.edit_file(path, old, new, "preview_edit", **fields)

    def import_file(self, path, content=b"new", chunks=None, **fields):
        async def generate_two_chunks():
            yield content[:2]
            yield content[2:]

        fields = {"bytes": len(content), "sha256": compute_sha256(content), **fields}
        source = {"storage_session_id": "s", "id": "i"}
        chunks = chunks or generate_two_chunks()
        return self.call_tool("import_file", chunks=chunks, path=path, source=source, **fields)

    def search_text(self, path=None, query="needle", **fields):
        fields |= {"path": path} if path else {}
        return self.call_tool("search_text", query=query, **fields)

    def find_paths(self, path=None, query="needle"):
        return [match["path"] for match in self.search_text(path, query, maxResults=200)["matches"]]

    def list_files(self, path=None, page_size=500):
        """Return the paths of all pages."""
        fields = {"maxResults": page_size} | ({"path": path} if path else {})
        paths = []
        while True:
            result = self.call_tool("list_files", **fields)
            paths += result["paths"]
            if not result["truncated"]:
                return paths
            fields["afterPath"] = result["nextAfterPath"]

    def read_all_pages(self, path, page_size=500):
        """Return the lines of all pages, joined with LF."""
        pages = [self.read_file(path, maxLines=page_size)]
        while pages[-1]["truncated"]:
            pages.append(
                self.read_file(path, maxLines=page_size, startLine=pages[-1]["nextStartLine"])
            )
        return "\n".join(page["content"] for page in pages)


def expect_error(code, tool, *arguments, **fields):
    """Assert that calling `tool` raises the error `code`, and return its message."""
    with pytest.raises(Failure) as exception_info:
        tool(*arguments, **fields)
    assert exception_info.value.code == code, exception_info.value.message
    return exception_info.value.to_body().error

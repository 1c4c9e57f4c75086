"""Requests that reach no handler, or that aiohttp treats before the middleware."""

import socket

from tests.harness.daemons import OWNER_TOKEN
from tests.harness.waiting import WAIT_TIMEOUT


def test_routing_errors_have_a_json_body(up):
    assert up.api.get("/missing").code == "UNKNOWN_RESOURCE"
    response = up.api.get("/workspace-tools/execute")
    assert (response.code, response.headers["Allow"]) == ("METHOD_NOT_ALLOWED", "POST")


def test_an_unknown_expect_header_has_a_json_error(up):
    assert up.api.call_command("true", {"Expect": "other"}).code == "BAD_REQUEST"


def test_an_error_after_100_continue_is_delivered(up):
    request_head = (
        "POST /v1/workspace-tools/execute HTTP/1.1\r\nHost: gateway\r\nExpect: 100-continue\r\n"
        f"Authorization: Bearer {OWNER_TOKEN}\r\nContent-Length: 2\r\nConnection: close\r\n\r\n"
    )
    with (
        socket.create_connection(("127.0.0.1", up.port), WAIT_TIMEOUT) as connection,
        connection.makefile("rb") as reader,
    ):
        connection.sendall(request_head.encode())
        assert reader.readline() + reader.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"{}")
        assert b'"code":"BAD_REQUEST"' in reader.read()

"""The GitHub relay's checks of git's protocol and of API requests. They open no connection."""

import json
from pathlib import Path

import msgspec

from tests.fuzzing.fuzzer import Target
from workbridge.worker.github.api.graphql import check_graphql_request
from workbridge.worker.github.api.rest import check_rest_body, check_rest_route
from workbridge.worker.github.api.search import check_search_query
from workbridge.worker.github.git import push
from workbridge.worker.github.git.pktline import FLUSH_PACKET, encode_packet
from workbridge.worker.github.git.relay import parse_git_route
from workbridge.worker.github.scope import Permission, TokenScope
from workbridge.worker.network.rejections import RequestRejectedError

SCOPE = TokenScope(frozenset({"acme/app"}), frozenset(Permission))
GH_REQUEST_FILE = Path(__file__).parents[2] / "worker/github/gh_requests.jsonl"
GH_REQUESTS = [json.loads(line) for line in GH_REQUEST_FILE.read_text().splitlines()]
REJECTED = (RequestRejectedError,)


async def read_push_request(body):
    """The header and the pack, which the relay forwards, must together equal `body`."""

    async def iterate_chunks():
        for offset in range(0, len(body), 100):
            yield body[offset : offset + 100]

    request = await push.read_push_request(iterate_chunks())
    assert request.header + b"".join([chunk async for chunk in request.pack_chunks]) == body
    push.build_rejection_report(request, {})


async def read_push_lines(lines):
    """Frames each line correctly, so that mutations reach the parser of the ref updates."""
    packets = (encode_packet(line[:65000]) for line in lines.split(b"\n"))
    await read_push_request(b"".join(packets) + FLUSH_PACKET)


def rewrite_advertisement(advertisement):
    push.add_no_thin_capability(advertisement)


def check_git_route(request_line):
    method, _, target = request_line.decode("latin-1").partition(" ")
    parse_git_route(method, target)


def check_rest_request(request):
    request_line, _, body = request.partition(b"\n")
    method, _, target = request_line.decode("latin-1").partition(" ")
    if (route := check_rest_route(method, target, SCOPE)).needs_body_check:
        check_rest_body(route, body, SCOPE)


def check_graphql_body(body):
    check_graphql_request(body, SCOPE)


def check_issue_search(query):
    check_search_query(query.decode(errors="replace"), SCOPE)


PUSH_LINES = [
    b"shallow " + b"c" * 40,
    b"%b %b refs/heads/main\0report-status side-band-64k" % (b"a" * 40, b"b" * 40),
    b"%b %b refs/tags/v1" % (b"0" * 64, b"b" * 64),
]
PUSH_BODIES = [
    b"".join(map(encode_packet, PUSH_LINES)) + b"0000PACK\0\0\0\2\0\0\0\0",
    encode_packet(PUSH_LINES[1] + b" push-options") + b"00000008skip0000",
]
ADVERTISEMENT = b"001f# service=git-receive-pack\n0000%b0000" % encode_packet(
    b"a" * 40 + b" refs/heads/main\0report-status delete-refs\n"
)
GIT_ROUTES = [
    b"GET /acme/app.git/info/refs?service=git-upload-pack",
    b"POST /acme/app/git-receive-pack",
]
REST_REQUESTS = [
    b"GET /repos/acme/app/contents/a%20b.md?ref=main",
    b"GET /search/issues?page=1&q=%28+crash+%29+repo%3Aacme%2Fapp+type%3Aissue",
    b'PATCH /repos/acme/app/git/refs/heads/main\n{"sha":"abc","force":true}',
    b'POST /repos/acme/app/issues\n{"assignee":"a","agent_assignment":{"target_repo":"acme/app"}}',
]
GRAPHQL_BODIES = [
    body
    for request in GH_REQUESTS
    if request["path"] == "/graphql" and len(body := msgspec.json.encode(request["body"])) < 400
]
SEARCHES = [b'("null pointer" OR label:bug,"a b") NOT x repo:acme/app -repo:acme/b is:open']

TARGETS = [
    Target(read_push_request, PUSH_BODIES, REJECTED, input_count=80),
    Target(read_push_lines, [b"\n".join(PUSH_LINES)], REJECTED, input_count=80),
    Target(rewrite_advertisement, [ADVERTISEMENT], (ValueError,)),
    Target(check_git_route, GIT_ROUTES, REJECTED),
    Target(check_rest_request, REST_REQUESTS, REJECTED),
    Target(check_graphql_body, GRAPHQL_BODIES, REJECTED, msgspec.json, input_count=100),
    Target(check_issue_search, SEARCHES, REJECTED),
]

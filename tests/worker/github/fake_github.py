"""A fake GitHub that requires the token: `git http-backend`, and a small part of the API."""

import base64
import gzip
import json
import os
import re
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

from tests.worker.github.fake_api import execute_query
from tests.worker.network.servers import (
    BaseHandler,
    UpstreamProxyHandler,
    create_certificate,
    run_server,
)
from tests.worker.sandbox_fixture import create_repository, run_git

HOSTS = ("hub.test", "github.com", "api.github.com")
TOKEN = "ghs_" + "s3cr3t" * 6
BASIC_CREDENTIALS = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()


class RecordedRequest(NamedTuple):
    method: str
    path: str
    authorization: str | None
    body: bytes


class FakeGitHub(BaseHandler):
    def do_GET(self):
        body = self.read_body()
        authorization = self.headers["Authorization"]
        self.server.seen.append(RecordedRequest(self.command, self.path, authorization, body))
        path = self.path.removeprefix("/api/v3").removeprefix("/api")
        is_public = path.startswith("/others/public") and "receive-pack" not in path
        if not is_public and authorization not in (f"Basic {BASIC_CREDENTIALS}", f"Bearer {TOKEN}"):
            self.send_reply(b"", 401, [("WWW-Authenticate", "Basic")])
        elif path == "/graphql":
            self.send_json({"data": execute_query(**json.loads(body))})
        elif match := re.match(r"/repos/(.+)/compare/(\w+)\.\.\.(\w+)", path):
            self.compare_commits(*match.groups())
        elif path.startswith(("/repos/", "/search/", "/user", "/meta")):
            self.serve_rest(path)
        else:
            self.serve_git(body)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def send_json(self, value, status=200, headers=()):
        headers = [("Content-Type", "application/json"), *headers]
        self.send_reply(json.dumps(value).encode(), status, headers)

    def compare_commits(self, repository_name, base_id, head_id):
        directory = self.server.root / repository_name
        if not self.server.is_compare_available:
            self.send_json({"message": "Unavailable"}, 503)
            return
        try:
            merge_base_id = run_git(directory, "merge-base", base_id, head_id)
        except subprocess.CalledProcessError:
            self.send_json({"message": "No common ancestor"}, 404)
            return
        status = {head_id: "behind", base_id: "ahead"}.get(merge_base_id, "diverged")
        self.send_json({"status": status})

    def serve_rest(self, path):
        base_url = f"https://{self.headers['Host']}{self.path.removesuffix(path)}"
        if path.endswith("/issues/9"):
            self.send_json({}, 301, [("Location", f"{base_url}/repos/acme/secret/issues/1")])
        elif "/issues?page=2" in path:
            self.send_json([{"number": 2}])
        elif re.search(r"/app/issues(\?|$)", path):
            link = f'<{base_url}/repositories/7/issues?page=2>; rel="next"'
            self.send_json([{"number": 1}], headers=[("Link", link)])
        else:
            self.send_json({"name": "README", "content": "", "login": "alice", "items": []})

    def serve_git(self, body):
        path, _, query_string = self.path.partition("?")
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        environment = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
            "REMOTE_USER": "app",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": re.sub(r"\.git/", "/", path),
            "QUERY_STRING": query_string,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
        }
        output = subprocess.run(
            ["git", "http-backend"], input=body, env=environment, stdout=subprocess.PIPE
        ).stdout
        header_block, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in header_block.decode().splitlines())
        self.send_reply(content, int(headers.pop("Status", "200")[:3]), headers.items())


@contextmanager
def run_fake_github(root):
    """Yield the server. Its `environment` routes a worker to it through an upstream proxy."""
    seed_directory = create_repository(root / "seed")
    for name in ("acme/app", "acme/secret", "others/public"):
        run_git(root, "clone", "-q", "--bare", seed_directory, name)
    tls_context, ca_path = create_certificate(root, *HOSTS)
    (root / "token").write_text(TOKEN + "\n")
    with (
        run_server(FakeGitHub, tls=tls_context, root=root, is_compare_available=True) as server,
        run_server(
            UpstreamProxyHandler, routes={f"{host}:443": server.port for host in HOSTS}
        ) as proxy,
    ):
        server.token_command = f"echo >> {root}/token_command_runs; cat {root}/token"
        server.environment = {
            "https_proxy": f"http://127.0.0.1:{proxy.port}",
            "SSL_CERT_FILE": str(ca_path),
        }
        yield server


def clone_app(server, parent_directory, origin_url):
    """Clone `acme/app` into `parent_directory`/app, with `origin_url` as its remote."""
    identity = ("-c", "user.name=T", "-c", "user.email=t@t")
    run_git(parent_directory, "clone", "-q", *identity, server.root / "acme/app")
    run_git(parent_directory / "app", "remote", "set-url", "origin", origin_url)
    return parent_directory / "app"

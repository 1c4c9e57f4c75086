"""A package server for pip and npm."""

import io
import json
import tarfile
import zipfile
from functools import cache
from importlib import metadata

from tests.worker.network.servers import BaseHandler

PYTEST_DISTRIBUTIONS = ("pytest", "pluggy", "iniconfig", "packaging", "pygments")


@cache
def build_wheel(name):
    """Return the file name and content of a wheel, rebuilt from the installed distribution."""
    installed = metadata.distribution(name)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for file in installed.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                archive.writestr(str(file), file.read_binary())
    return f"{name}-{installed.version}-py3-none-any.whl", buffer.getvalue()


def build_tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


class PackageIndex(BaseHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        manifest = {"name": "sample", "version": "1.0.0"}
        match self.path.strip("/").split("/"):
            case ["simple", name] if name in PYTEST_DISTRIBUTIONS:
                link = f'<a href="/wheels/{name}/{build_wheel(name)[0]}">wheel</a>'
                self.send_reply(link.encode(), headers=[("Content-Type", "text/html")])
            case ["wheels", name, _]:
                self.send_reply(build_wheel(name)[1])
            case ["sample"]:
                release = manifest | {"dist": {"tarball": f"http://{self.headers['Host']}/a.tgz"}}
                index_entry = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
                self.send_reply(json.dumps(manifest | index_entry).encode())
            case ["a.tgz"]:
                files = {"package.json": json.dumps(manifest), "index.js": "module.exports = 42"}
                self.send_reply(build_tarball(files))
            case _:
                self.send_reply(b"", 404)

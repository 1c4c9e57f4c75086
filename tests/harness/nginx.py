"""A real nginx in front of one or more gateways."""

import os
import shutil
import socket
import subprocess

from tests.harness.daemons import reserve_port
from tests.harness.waiting import wait_until

CONFIG = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    map $http_upgrade $connection_upgrade {{ default upgrade; '' close; }}
    upstream gateways {{ {servers} }}
    server {{
        listen 127.0.0.1:{port};
        client_max_body_size 0;
        location / {{
            proxy_pass http://gateways;
            proxy_http_version 1.1;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection $connection_upgrade;
            proxy_read_timeout {read_timeout_seconds}s;
        }}
    }}
}}
"""


def find_nginx():
    executable = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    assert executable, "nginx is not installed; scripts/test installs it"
    return executable


class Nginx:
    """A proxy for `gateway_ports` that aborts a response idle for `read_timeout_seconds`."""

    def __init__(self, directory, gateway_ports, read_timeout_seconds=60):
        self.port = reserve_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        directory.mkdir()
        servers = " ".join(f"server 127.0.0.1:{port} max_fails=0;" for port in gateway_ports)
        config = CONFIG.format(
            servers=servers, port=self.port, read_timeout_seconds=read_timeout_seconds
        )
        self.start(directory, config)

    def start(self, directory, config):
        (directory / "nginx.conf").write_text(config)
        self.process = subprocess.Popen(
            [find_nginx(), "-p", directory, "-c", "nginx.conf", "-e", "error.log"]
        )
        wait_until(self._is_listening, "nginx to listen")

    def _is_listening(self):
        assert self.process.poll() is None, "nginx exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def close(self):
        self.process.kill()
        self.process.wait()

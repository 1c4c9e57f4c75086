"""nginx with the project's `deploy/nginx.conf`. Only addresses and paths are changed."""

import re
import subprocess
from pathlib import Path

from tests.harness.daemons import reserve_port
from tests.harness.nginx import Nginx

DEPLOYED_CONFIG_PATH = Path(__file__).parents[2] / "deploy/nginx.conf"
MAIN_CONFIG = """
daemon off; master_process off; pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    include workbridge.conf;
}
"""
CREATE_CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost "
    "-addext subjectAltName=IP:127.0.0.1 -keyout privkey.pem -out fullchain.pem"
)


class DeployedNginx(Nginx):
    """A proxy for the gateways `replicas`. With `tls`, it serves a self-signed `certificate`."""

    def __init__(self, directory, replicas, tls=False):
        directory.mkdir()
        self.port = reserve_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/v1"
        self.certificate = directory / "fullchain.pem"
        config = DEPLOYED_CONFIG_PATH.read_text()
        for number, replica in enumerate(replicas, 1):
            config = config.replace(f"gateway-{number}:8750", f"127.0.0.1:{replica.port}")
        if tls:
            subprocess.run(
                CREATE_CERTIFICATE_COMMAND.split(), cwd=directory, check=True, capture_output=True
            )
            config = re.sub("# (listen|ssl_)", r"\1", config.replace("listen 8750;", ""))
            config = config.replace("/etc/nginx/tls", str(directory))
        config = re.sub(r"listen \d+", f"listen 127.0.0.1:{self.port}", config)
        (directory / "workbridge.conf").write_text(config)
        self.start(directory, MAIN_CONFIG)

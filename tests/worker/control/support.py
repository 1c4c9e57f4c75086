"""Runs the owner's commands against a started daemon."""

import json
from pathlib import Path

from tests.harness.daemons import OWNER_TOKEN
from tests.harness.waiting import wait_until
from workbridge.client.control import ControlClient
from workbridge.protocol.control import ApprovalRequestList, ChangeReport, Decide, ListRequests

UNSET_PROXY_VARIABLES = {
    name: None
    for scheme in ("http", "https", "all", "no")
    for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")
}


class Owner:
    """`run` starts the real command line. The other methods use the socket, which is faster."""

    def __init__(self, harness, daemon):
        self._harness, self._daemon = harness, daemon
        self.settings_file = Path(daemon.env["XDG_CONFIG_HOME"], "workbridge/settings.toml")
        (self.socket_path,) = daemon.state.glob("*/*/control.sock")
        self.client = ControlClient(self.socket_path.parent)

    def run(self, *arguments, status=0, **options):
        """Assert the exit `status`, and return stdout followed by stderr."""
        result = self._harness.run_cli(
            *arguments, state=self._daemon.state, env={"WORKBRIDGE_TOKEN": OWNER_TOKEN}, **options
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def run_for_json(self, *arguments):
        return json.loads(self.run(*arguments))

    def request_change(self, request):
        return " ".join(self.client.send_request(request, ChangeReport).messages)

    def allow(self, target, **fields):
        return self.request_change(Decide(target=str(target), is_allowed=True, **fields))

    def deny(self, target, **fields):
        return self.request_change(Decide(target=str(target), is_allowed=False, **fields))

    def list_requests(self, is_watching=False):
        request = ListRequests(is_watching=is_watching)
        return self.client.send_request(request, ApprovalRequestList).requests

    def wait_for_request(self, target, is_watching=False):
        def find_request():
            requests = self.list_requests(is_watching)
            return next((request for request in requests if request.target == target), None)

        return wait_until(find_request, f"a request for {target}")

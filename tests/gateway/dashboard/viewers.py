"""Helpers that create API tokens, and that block a command until a test releases it."""

import secrets


def create_token(harness, gateway, *flags):
    process = harness.run_cli("token", "create", *flags, state=gateway.state)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


class Gate:
    """`wait_command` is a shell command that exits once `open` has been called."""

    def __init__(self, root):
        self._file = root / f"gate-{secrets.token_hex(3)}"
        self.wait_command = f"until [ -e {self._file.name} ]; do sleep 0.03; done"

    def open(self):
        self._file.touch()

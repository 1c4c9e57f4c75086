"""Real sandboxes with the network and GitHub extensions, in the test's own process."""

import os
import subprocess
from contextlib import asynccontextmanager
from dataclasses import dataclass

from workbridge.protocol.claims import IsolationKey
from workbridge.worker.execution.command import run_to_exit
from workbridge.worker.github import GitHubExtension
from workbridge.worker.github.settings import GitHubSettings
from workbridge.worker.network import NetworkExtension
from workbridge.worker.network.host_environment import CA_VARIABLES
from workbridge.worker.network.settings import NetworkSettings
from workbridge.worker.sandbox import open_sandboxes
from workbridge.worker.sandbox.settings import SandboxSettings
from workbridge.worker.workdir import Workdir

# Pass as a daemon's `env` to unset the proxy variables.
UNSET_PROXY_VARIABLES = {name: None for name in os.environ if name.lower().endswith("_proxy")}


def run_git(directory, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.test", *arguments]
    return subprocess.check_output(command, cwd=directory, text=True).strip()


def create_repository(directory, origin=None):
    directory.mkdir(parents=True, exist_ok=True)
    run_git(directory, "init", "-q", "-b", "main")
    run_git(directory, "config", "user.name", "Test")
    run_git(directory, "config", "user.email", "test@example.test")
    (directory / "README").write_text("first\n")
    run_git(directory, "add", ".")
    run_git(directory, "commit", "-qm", "First")
    if origin:
        run_git(directory, "remote", "add", "origin", origin)
    return directory


def clear_network_variables(monkeypatch):
    for name in *UNSET_PROXY_VARIABLES, *CA_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@dataclass
class SandboxFixture:
    workdir: Workdir
    network: NetworkExtension
    github: GitHubExtension
    sandboxes: object
    github_settings: dict

    def update_network(self, **settings):
        """Replace all network settings, as a reload does."""
        self.network.prepare_update(NetworkSettings(**settings))()

    def update_github(self, **changed_settings):
        """Change some GitHub settings, as a reload does."""
        self.github_settings |= changed_settings
        self.github.prepare_update(GitHubSettings(**self.github_settings), [self.workdir])()

    async def run(self, command, workdir=None):
        return await run_to_exit(self.sandboxes, workdir or self.workdir, command, 120)

    async def get_output(self, command, workdir=None):
        result = await self.run(command, workdir)
        assert result.exit_code == 0, result.stdout + result.stderr
        return result.stdout.strip()

    async def get_failure_stderr(self, command, workdir=None):
        result = await self.run(command, workdir)
        assert result.exit_code != 0, result.stdout
        return result.stderr


@asynccontextmanager
async def open_sandbox_fixture(tmp_path, *, allow=None, github=None, **sandbox_settings):
    """Yield a fixture for `tmp_path`/app. `allow` and `github` are dicts of settings."""
    root = tmp_path / "app"
    root.mkdir(exist_ok=True)
    workdir = Workdir(IsolationKey("app"), root, "app", hidden=(tmp_path / "state",))
    settings = SandboxSettings(**sandbox_settings)
    is_private = (settings.sandbox, settings.network) == ("bubblewrap", "private")
    network_extension = NetworkExtension(NetworkSettings(**allow or {}), private=is_private)
    github_extension = GitHubExtension(GitHubSettings(), network_extension)
    sandboxes = open_sandboxes(
        settings,
        tmp_path / "state" / "sandboxes",
        [network_extension.configure_sandbox, github_extension.configure_sandbox],
    )
    try:
        fixture = SandboxFixture(workdir, network_extension, github_extension, sandboxes, {})
        fixture.update_github(**github or {})
        yield fixture
    finally:
        await sandboxes.close()

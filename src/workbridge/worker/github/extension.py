"""Configures a sandbox's `git` and `gh` to send their GitHub requests to the relays.

gh can send its requests, unencrypted, to a Unix socket. git cannot, so its GitHub URLs are
rewritten to `http://` with the relay as their proxy. Those URLs keep the host name, because gh
finds the current repository in `git remote -v`, which prints the rewritten URLs.
"""

import json
import socket
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from workbridge.worker.github.api.relay import ApiRelay
from workbridge.worker.github.git.authentication import require_secret
from workbridge.worker.github.git.relay import GitRelay
from workbridge.worker.github.git.spool import find_git_executable_directory
from workbridge.worker.github.origin import pin_origin, read_origin
from workbridge.worker.github.scope import TokenScope, select_repositories
from workbridge.worker.github.settings import GitHubSettings
from workbridge.worker.github.token import TokenSource
from workbridge.worker.github.upstream import GitHubUpstream
from workbridge.worker.network import NetworkExtension
from workbridge.worker.network.http_peer import serve_request
from workbridge.worker.network.rejections import RejectionLog, RequestRejectedError
from workbridge.worker.network.settings import GITHUB_PORT
from workbridge.worker.sandbox.interface import (
    ConnectionHandler,
    ListenerAddress,
    SandboxExtensionConfig,
)
from workbridge.worker.workdir import Workdir

_SOCKET_NAME = "github.sock"
# gh sends no request unless it has a token.
_PLACEHOLDER_TOKEN = "added-by-workbridge-outside-the-sandbox"


class GitHubExtension:
    def __init__(self, settings: GitHubSettings, network: NetworkExtension) -> None:
        self._network = network
        self._origin_repositories: dict[str, frozenset[str]] = {}
        self._git_directory: Path | None = None
        self.prepare_update(settings)()

    def prepare_update(
        self, settings: GitHubSettings, workspaces: Iterable[Workdir] = ()
    ) -> Callable[[], None]:
        """Change nothing, and return a function that applies `settings` and cannot fail.

        They then apply to every new request, including those of running sandboxes. `workspaces`
        are all the workspaces to be served. Raises ValueError if git is missing, or if the origin
        of a workspace is unreadable.
        """
        command = settings.github_token_command
        # Located only once, so that a reload cannot select an executable that a command created.
        git_directory = self._git_directory or (
            find_git_executable_directory() if command else None
        )
        origins = {}
        if git_directory and command and not settings.github_repo:
            for workdir in workspaces:
                origins[workdir.key.workspace] = read_origin(workdir.root, git_directory)

        def commit() -> None:
            self._settings = settings
            self._host = settings.github_host.lower()
            self._token_source = TokenSource(command) if command else None
            self._git_directory = git_directory
            for workspace_id, origin in origins.items():
                self._origin_repositories[workspace_id] = pin_origin(origin, self._host)

        return commit

    def configure_sandbox(self, workdir: Workdir, run_directory: Path) -> SandboxExtensionConfig:
        """Return the listeners, variables and configuration for a new sandbox of `workdir`."""
        if not self._token_source or not self._git_directory:
            return SandboxExtensionConfig(is_outdated=lambda: self._token_source is not None)
        host = self._host
        rejections = RejectionLog(workdir.key)
        get_upstream = partial(self._get_upstream, workdir.key.workspace)
        api_relay = ApiRelay(get_upstream, rejections)
        git_relay = GitRelay(get_upstream, rejections, self._git_directory)
        listeners: dict[ListenerAddress, ConnectionHandler] = {
            _SOCKET_NAME: partial(serve_request, handler=api_relay.handle_request)
        }
        http_url = f"http://{host}/"
        url_prefixes = (f"https://{host}/", f"git@{host}:", f"ssh://git@{host}/")
        git_config = [(f"url.{http_url}.insteadOf", prefix) for prefix in url_prefixes]
        if self._network.is_private:
            port = GITHUB_PORT
            listeners[port] = partial(serve_request, handler=git_relay.handle_request)
        else:
            listener = socket.create_server(("127.0.0.1", 0))
            port = listener.getsockname()[1]
            handler, header = require_secret(git_relay.handle_request)
            listeners[listener] = partial(serve_request, handler=handler)
            git_config.append((f"http.{http_url}.extraHeader", header))
        git_config.append((f"http.{http_url}.proxy", f"http://127.0.0.1:{port}"))
        # JSON is valid YAML. With `version`, gh does not try to migrate the read-only file.
        gh_config = {"version": "1", "http_unix_socket": str(run_directory / _SOCKET_NAME)}
        return SandboxExtensionConfig(
            listeners=listeners,
            files={"gh/config.yml": json.dumps(gh_config, ensure_ascii=False).encode()},
            environment={
                "GH_CONFIG_DIR": str(run_directory / "gh"),
                "GH_HOST": host,
                "GH_TOKEN": _PLACEHOLDER_TOKEN,
                "GH_ENTERPRISE_TOKEN": _PLACEHOLDER_TOKEN,
                "GH_NO_UPDATE_NOTIFIER": "1",
            },
            git_config=git_config,
            notes=rejections.get_messages_since,
            is_outdated=lambda: self._token_source is not None and self._host != host,
        )

    def _get_upstream(self, workspace_id: str) -> GitHubUpstream:
        if not self._token_source:
            raise RequestRejectedError("GitHub access was disabled (--github-token-command)")
        if grants := self._settings.github_repo:
            repositories = select_repositories(workspace_id, grants)
        else:
            repositories = self._origin_repositories.get(workspace_id, frozenset())
        scope = TokenScope(repositories, frozenset(self._settings.github_allow))
        return GitHubUpstream(self._host, self._token_source, scope, self._network, workspace_id)

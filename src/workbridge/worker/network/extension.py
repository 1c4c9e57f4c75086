"""Adds the proxy to each sandbox, with the environment variables that make programs use it."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from workbridge.protocol.claims import IsolationKey
from workbridge.worker.approvals import ApprovalRegistry
from workbridge.worker.network import host_environment
from workbridge.worker.network.approval import NetworkApprovals
from workbridge.worker.network.dialer import Dialer
from workbridge.worker.network.policy import NetworkPolicy
from workbridge.worker.network.proxy import SandboxProxy
from workbridge.worker.network.rejections import RejectionLog
from workbridge.worker.network.settings import PROXY_PORT, NetworkSettings
from workbridge.worker.sandbox.interface import (
    ConnectionHandler,
    ListenerAddress,
    SandboxExtensionConfig,
)
from workbridge.worker.workdir import Workdir

_PROXY_URL = f"http://127.0.0.1:{PROXY_PORT}"
_LOOPBACK_HOSTS = "localhost,127.0.0.1,::1,0.0.0.0"
_JVM_OPTIONS = " ".join(
    f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={PROXY_PORT}"
    for scheme in ("http", "https")
)
_PROXY_VARIABLES = {
    **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), _PROXY_URL),
    **dict.fromkeys(("no_proxy", "NO_PROXY"), _LOOPBACK_HOSTS),
    # By default, Node.js, Yarn and the JVM ignore the variables above.
    "NODE_USE_ENV_PROXY": "1",
    "YARN_HTTP_PROXY": _PROXY_URL,
    "YARN_HTTPS_PROXY": _PROXY_URL,
    "JAVA_TOOL_OPTIONS": _JVM_OPTIONS,
    "GRADLE_OPTS": _JVM_OPTIONS,
    "MAVEN_OPTS": f"{_JVM_OPTIONS} -Daether.connector.http.useSystemProperties=true",
}


class NetworkExtension:
    """`private` is False if commands share the host network, where no policy is enforceable."""

    def __init__(
        self, settings: NetworkSettings, *, private: bool, approvals: ApprovalRegistry | None = None
    ) -> None:
        self.is_private = private
        self.dialer = Dialer()
        self._approvals = NetworkApprovals(approvals or ApprovalRegistry())
        self._default_policy = NetworkPolicy(settings)
        self._policies: dict[str, NetworkPolicy] = {}
        # Shared by the sandboxes of one key, since the newest serves the connections of all.
        self._rejection_logs: WeakValueDictionary[IsolationKey, RejectionLog] = (
            WeakValueDictionary()
        )

    def get_policy(self, workspace_id: str) -> NetworkPolicy:
        return self._policies.get(workspace_id, self._default_policy)

    def prepare_update(
        self, settings: NetworkSettings, by_workspace: Mapping[str, NetworkSettings] | None = None
    ) -> Callable[[], None]:
        """Change nothing, and return a function that applies `settings` and cannot fail.

        They then apply to every new connection, including those of running sandboxes.
        `by_workspace` replaces them for some workspace ids.
        """
        default_policy = NetworkPolicy(settings)
        policies = {name: NetworkPolicy(entry) for name, entry in (by_workspace or {}).items()}

        def commit() -> None:
            self._default_policy, self._policies = default_policy, policies
            self._approvals.close_decided_requests(self.get_policy)

        return commit

    def configure_sandbox(self, workdir: Workdir, run_directory: Path) -> SandboxExtensionConfig:
        """Return the listeners, variables and CA files for a new sandbox of `workdir`."""
        certificates = host_environment.get_certificate_paths()
        ca_paths = sorted({path for paths in certificates.values() for path in paths})
        ca_variables = {
            name: os.pathsep.join(map(str, paths)) for name, paths in certificates.items()
        }
        if not self.is_private:
            return SandboxExtensionConfig(
                environment=ca_variables | host_environment.get_proxy_variables(),
                read_only=ca_paths,
            )
        # With an empty allow-list the proxy still reports rejections, and a reload may add hosts.
        rejections = self._rejection_logs.setdefault(workdir.key, RejectionLog(workdir.key))
        workspace_id = workdir.key.workspace
        get_policy = partial(self.get_policy, workspace_id)
        request_approval = partial(self._approvals.request_approval, workspace_id)
        proxy = SandboxProxy(get_policy, self.dialer, rejections, request_approval)
        handlers: dict[ListenerAddress, ConnectionHandler] = {
            port: partial(proxy.serve_host_port, port) for port in get_policy().host_ports
        }
        handlers[PROXY_PORT] = proxy.serve_http
        return SandboxExtensionConfig(
            listeners=handlers,
            environment=ca_variables | _PROXY_VARIABLES,
            read_only=ca_paths,
            notes=rejections.get_messages_since,
            on_refused_port=partial(self._approvals.record_refused_port, workspace_id),
            is_outdated=lambda: not get_policy().host_ports <= handlers.keys(),
        )

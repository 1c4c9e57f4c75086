"""Selects the worker's proxy and CA certificate variables that commands inherit."""

import os
from collections.abc import Mapping
from pathlib import Path

CA_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "GIT_SSL_CAPATH",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "NIX_SSL_CERT_FILE",
    "DENO_CERT",
)


def get_proxy_variables() -> dict[str, str]:
    """Return the proxy variables for the host network, except those that hold credentials."""
    names = [f"{kind}_proxy" for kind in ("http", "https", "all", "no")]
    names += [name.upper() for name in names]
    return {name: value for name in names if (value := os.environ.get(name)) and "@" not in value}


def get_certificate_paths() -> Mapping[str, list[Path]]:
    """Map each of `CA_VARIABLES` that names existing paths to those paths, resolved."""
    paths_by_variable = {}
    for name in CA_VARIABLES:
        paths = [Path(part) for part in os.environ.get(name, "").split(os.pathsep) if part]
        if existing := [path.resolve() for path in paths if os.path.exists(path)]:
            paths_by_variable[name] = existing
    return paths_by_variable

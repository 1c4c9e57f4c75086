"""Translates a libpq connection URL for asyncpg, which sends unknown keys as server settings."""

import math
import os
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode

from workbridge.state import SetupError

# These only tune libpq's sockets, or apply to a method that asyncpg never uses.
_IGNORED_KEYS = frozenset(
    {
        "keepalives",
        "keepalives_count",
        "keepalives_idle",
        "keepalives_interval",
        "tcp_user_timeout",
        "sslcompression",
        "sslsni",
        "load_balance_hosts",
        "gssdelegation",
    }
)
# Protections that asyncpg lacks, each with the values that do not demand it.
_OPTIONAL_VALUES = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    "require_auth": (),
    "requirepeer": (),
    "sslcrldir": (),
}


class ConnectionOptions(NamedTuple):
    """The arguments of `asyncpg.connect`."""

    dsn: str
    timeout: float


def translate_url(url: str, default_timeout: float) -> ConnectionOptions:
    """Raise `SetupError` if `url` demands what asyncpg cannot do, or `ValueError` if malformed."""
    base, _, query = url.partition("?")
    # libpq, unlike an HTML form, does not read `+` as a space.
    parameters = dict(parse_qsl(query.replace("+", "%2B"), strict_parsing=True))
    for key, optional_values in _OPTIONAL_VALUES.items():
        if (value := parameters.pop(key, None)) and value not in optional_values:
            raise SetupError(
                f"--database-url has {key}={value}, which the PostgreSQL driver cannot enforce. "
                "Remove it, and authenticate the server with sslmode=verify-full."
            )
    if application_name := parameters.pop("fallback_application_name", None):
        parameters.setdefault("application_name", application_name)
    if addresses := parameters.pop("hostaddr", None):
        if parameters.get("sslmode", os.environ.get("PGSSLMODE")) == "verify-full":
            raise SetupError(
                "--database-url cannot have both hostaddr and sslmode=verify-full: the PostgreSQL "
                "driver verifies the name to which it connects. Remove hostaddr."
            )
        base = _move_hosts_to_parameters(base, addresses, parameters)
    if "PGTARGETSESSIONATTRS" not in os.environ:
        parameters.setdefault("target_session_attrs", "read-write")
    timeout = float(parameters.pop("connect_timeout", default_timeout))
    kept = {key: value for key, value in parameters.items() if key not in _IGNORED_KEYS}
    # For libpq, a timeout that is not positive means none.
    return ConnectionOptions(
        f"{base}?{urlencode(kept, quote_via=quote)}", timeout if timeout > 0 else math.inf
    )


def _move_hosts_to_parameters(base: str, addresses: str, parameters: dict[str, str]) -> str:
    """Return `base` without hosts, and add `addresses` with the hosts' ports to `parameters`."""
    scheme, _, remainder = base.partition("://")
    authority, slash, database = remainder.partition("/")
    user, at_sign, hosts = authority.rpartition("@")
    ports = [unquote(host.rpartition("]")[2].partition(":")[2]) for host in hosts.split(",")]
    if any(ports):
        parameters.setdefault("port", ",".join(port or "5432" for port in ports))
    parameters["host"] = ",".join(
        f"[{address}]" if ":" in address else address for address in addresses.split(",")
    )
    return f"{scheme}://{user}{at_sign}{slash}{database}"

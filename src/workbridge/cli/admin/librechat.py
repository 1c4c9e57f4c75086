"""`workbridge librechat-config`: what to paste into LibreChat."""

import base64
import json
import os
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlsplit

import click

from workbridge import state
from workbridge.cli.admin import librechat_keys
from workbridge.cli.admin.librechat_keys import SigningKey
from workbridge.cli.admin.tokens import worker_id_option
from workbridge.cli.client_options import print_json
from workbridge.cli.messages import print_notice
from workbridge.cli.options import report_setup_errors
from workbridge.cli.variable_option import VariableOption
from workbridge.client.address import get_default_url, normalize_url, validate_header_value
from workbridge.gateway.settings import (
    LIBRECHAT_MAX_TIMEOUT_MS,
    GatewaySettings,
    JwtSettings,
    LibreChatLevel,
)
from workbridge.gateway.store.credentials import generate_secret
from workbridge.settings import list_settings, load_settings, read_section
from workbridge.state import SetupError
from workbridge.text_input import read_token_file

TOKEN_VARIABLE = "CODE_BRIDGE_ADMIN_TOKEN"
# Both sides must agree on these, which an operator may have changed in LibreChat.
SHARED_CLAIMS = ("jwt_issuer", "jwt_audience", "jwt_single_tenant_id")
NEWEST_LEVEL = "0.8.9"
PLAIN_HTTP_HOSTS = ("localhost", "127.0.0.1", "::1")

# `capabilities` replaces LibreChat's defaults, so the block repeats them. Without `permissions`,
# LibreChat offers no approval mode but a confirmation of every call.
YAML = """\
endpoints:
  agents:
    capabilities: [
      stateful_code_sessions, run_in_background, programmatic_tools,
      actions, artifacts, ask_user_question, chain, context, deferred_tools, execute_code,
      file_search, memory, ocr, skills, subagents, tools, web_search ]
    statefulCodeSessions:
      allowedEnvironments: [user, agent-user, conversation]
      environments:
        - id: workbridge
          name: Workbridge
          type: attached
          baseURL: {url}
          default: true
          pairing:
            workerId: {worker_id}
            allowPrincipalWorkers: true
            tokenEnv: {token_variable}
          configSchema:
            permissions:
              fileWrite: {{allowed: [allow, ask, deny], default: ask}}
              commandExecution: {{allowed: [allow, ask, deny], default: ask}}
            limits: {{maxCommandTimeoutMs: {timeout_ms}}}
"""
LATE_YAML = "            admission: {durableRequests: true}\n"

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(
    "librechat-config",
    epilog="""\b
Examples:
  workbridge librechat-config --url https://code.example.com/v1
  workbridge librechat-config --key-file public.pem --kid lc-codeapi-2026-05""",
)
@click.option(
    "--url",
    metavar="URL",
    cls=VariableOption,
    envvar="WORKBRIDGE_URL",
    help="The gateway, as LibreChat and the workers reach it. Default: the local one.",
)
@worker_id_option("The operator's machine, which becomes the default worker. Default: local.")
@click.option(
    "--key-file",
    type=_EXISTING_FILE,
    help="The key that LibreChat already signs with: public or private, PEM or JWK. "
    "LibreChat's CODEAPI_JWT_PRIVATE_KEY* variables work too.",
)
@click.option("--kid", metavar="ID", help="That key's id. Default: CODEAPI_JWT_KID.")
@click.option(
    "--admin-token-file",
    type=_EXISTING_FILE,
    help="An admin token that you already have. CODEAPI_BRIDGE_TOKEN works too.",
)
@click.option("--rotate", is_flag=True, help="Make a new key; the old ones stay trusted.")
@click.option(
    "--librechat-features",
    type=click.Choice(get_args(LibreChatLevel)),
    help="Your LibreChat version; `stable` means 0.8.8 and `late` 0.8.9. "
    f"Default: the stored one, or {NEWEST_LEVEL} on the first run.",
)
@click.option("--json", "as_json", is_flag=True, help='Print {"yaml": …, "env": {…}}.')
@report_setup_errors()
def librechat_config(
    url: str | None,
    worker_id: str | None,
    key_file: Path | None,
    kid: str | None,
    admin_token_file: Path | None,
    rotate: bool,
    librechat_features: str | None,
    as_json: bool,
) -> None:
    """Set the gateway up for LibreChat, and print what to paste there.

    Run it on the gateway's machine. Running it again keeps the keys and the admin token.
    """
    if rotate and key_file:
        raise click.UsageError("--rotate makes a key, so it cannot take --key-file.")
    url = _validate_base_url(url)
    path = state.get_librechat_settings_file()
    previous_values = read_section(path, "gateway", GatewaySettings) if path.exists() else {}
    is_level_defaulted = not (librechat_features or path.exists())
    flag_values = {
        "default_worker_id": worker_id,
        "jwt_kid": kid,
        "admin_token": admin_token_file and read_token_file(admin_token_file),
        "librechat_features": NEWEST_LEVEL if is_level_defaulted else librechat_features,
    }
    settings = load_settings(
        GatewaySettings,
        previous_values,
        {name: value for name, value in flag_values.items() if value is not None},
    )
    admin_token = validate_header_value(
        "The admin token", settings.admin_token or generate_secret()
    )
    key = librechat_keys.select_signing_key(key_file, kid, previous_values.get("jwt_kid"), rotate)
    claims = {
        name: value
        for name in SHARED_CLAIMS
        if (value := getattr(settings.jwt, name)) != getattr(JwtSettings(), name)
        or name in previous_values
    }
    new_values = previous_values | {
        **claims,
        "admin_token": admin_token,
        "default_worker_id": settings.default_worker_id,
        "librechat_features": settings.librechat_features,
        "jwt_kid": key.kid,
        "jwt_public_keys_dir": str(librechat_keys.get_trusted_keys_directory()),
    }
    _write_settings(new_values)
    yaml, env = _format_yaml(url, settings), _build_environment(key, claims, admin_token)
    if as_json:
        print_json({"yaml": yaml, "env": env})
    else:
        lines = "".join(f"{name}={value}\n" for name, value in env.items())
        click.echo(f"# librechat.yaml\n{yaml}\n# LibreChat's .env\n{lines}", nl=False)
    if is_level_defaulted:
        print_notice(
            f"This is for LibreChat v{NEWEST_LEVEL} or later. For v0.8.8, which rejects it, run "
            "the command again with --librechat-features 0.8.8."
        )
    _print_remaining_steps(previous_values, new_values, key)
    if (settings.store.database_url or "").startswith("postgres"):
        print_notice(
            "This configured only this replica. On each other one, run it with "
            f"--key-file, --kid {key.kid} and --admin-token-file; see docs/guides/deploy.md."
        )


def _validate_base_url(requested_url: str | None) -> str:
    url = normalize_url(requested_url or get_default_url())
    parts = urlsplit(url)
    if parts.scheme == "http" and parts.hostname not in PLAIN_HTTP_HOSTS:
        raise SetupError("LibreChat needs an https:// --url, unless the host is localhost.")
    return url


def _write_settings(values: dict[str, Any]) -> None:
    settings_by_name = list_settings(GatewaySettings)
    # A JSON string, number or boolean is TOML too.
    lines = (
        f"{settings_by_name[name].key} = {json.dumps(value, ensure_ascii=False)}\n"
        for name, value in values.items()
    )
    state.write_private_file(state.get_librechat_settings_file(), f"[gateway]\n{''.join(lines)}")


def _format_yaml(url: str, settings: GatewaySettings) -> str:
    block = YAML.format(
        url=json.dumps(url),
        worker_id=json.dumps(settings.default_worker_id),
        token_variable=TOKEN_VARIABLE,
        timeout_ms=LIBRECHAT_MAX_TIMEOUT_MS,
    )
    return block + (LATE_YAML if settings.has_late_features else "")


def _build_environment(key: SigningKey, claims: dict[str, str], admin_token: str) -> dict[str, str]:
    env = {
        "CODEAPI_AUTH_PROVIDER": "librechat-jwt",
        "CODEAPI_JWT_ALGORITHM": key.algorithm,
        "CODEAPI_JWT_KID": key.kid,
        **{f"CODEAPI_{name.upper()}": value for name, value in claims.items()},
    }
    if key.private_pem:
        env["CODEAPI_JWT_PRIVATE_KEY_BASE64"] = base64.b64encode(key.private_pem.encode()).decode()
    return env | {TOKEN_VARIABLE: admin_token}


def _print_remaining_steps(
    previous_values: dict[str, Any], new_values: dict[str, Any], key: SigningKey
) -> None:
    if previous_values.get("admin_token") not in (None, new_values["admin_token"]):
        print_notice("The admin token was replaced by the one that you gave.")
    if not key.private_pem:
        print_notice("LibreChat keeps signing with the private key that it has.")
    if other_key_files := librechat_keys.list_other_trusted_files(key):
        print_notice(
            f"These keys stay trusted until you delete them: {', '.join(map(str, other_key_files))}"
        )
    if os.environ.get("CODEAPI_JWT_PUBLIC_KEYS_DIR"):
        print_notice("Unset CODEAPI_JWT_PUBLIC_KEYS_DIR for the gateway: it hides these keys.")
    # The gateway finds a new key by itself.
    if previous_values | {"jwt_kid": key.kid} != new_values:
        file = state.get_librechat_settings_file()
        print_notice(f"Wrote {file}. Start or restart `workbridge up` or `workbridge serve`.")

"""`workbridge librechat-config`."""

import base64
import json
import os
import stat

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.harness.daemons import get_clean_environment
from tests.harness.jwts import SIGNER, Signer
from tests.harness.waiting import wait_until
from workbridge.cli.admin.librechat import librechat_config


@pytest.fixture
def state_directory(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def configure(state_directory):
    def configure(*arguments, **env):
        unset = dict.fromkeys(os.environ.keys() - get_clean_environment().keys())
        env = unset | {"WORKBRIDGE_STATE_DIR": str(state_directory)} | env
        arguments = ["--json", *map(str, arguments)]
        return CliRunner().invoke(librechat_config, arguments, env=env, catch_exceptions=False)

    return configure


def get_printed_env(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["env"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_running_it_again_changes_nothing_and_only_the_owner_reads_the_secrets(
    configure, state_directory
):
    first = configure("--worker-id", "my-vm", "--librechat-features", "late")
    stored_files, second = read_files(state_directory), configure()
    assert (second.stdout, second.stderr, read_files(state_directory)) == (
        first.stdout,
        "",
        stored_files,
    )
    assert {stat.S_IMODE(path.stat().st_mode) for path in stored_files} == {0o600}


def test_a_running_gateway_reloads_rotated_keys(harness, configure, state_directory):
    def is_accepted(signer):
        return signer.create_user_api(gateway).get("/workspace-tools/capabilities").status == 200

    before = get_printed_env(configure())
    gateway = harness.start_gateway(state=state_directory)
    rotation = configure("--rotate")
    old, new = (
        Signer.from_librechat_env(before),
        Signer.from_librechat_env(get_printed_env(rotation)),
    )
    assert get_printed_env(rotation)["CODE_BRIDGE_ADMIN_TOKEN"] == before["CODE_BRIDGE_ADMIN_TOKEN"]
    wait_until(lambda: is_accepted(new))
    assert is_accepted(old)
    os.remove(rotation.stderr.split()[-1])
    wait_until(lambda: not is_accepted(old))
    assert is_accepted(new)


def test_an_existing_key_and_token_are_imported_without_storing_the_private_key(
    configure, state_directory, tmp_path
):
    signer = Signer(rsa.generate_private_key(65537, 2048), "lc-codeapi-2026-05")
    key_format = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    private = signer.key.private_bytes(serialization.Encoding.PEM, *key_format)
    (tmp_path / "token").write_text('the"token\r\n', encoding="utf-8-sig")
    (tmp_path / "key").write_text(signer.public_pem)
    encoded = base64.b64encode(private).decode()
    expected = {
        "CODEAPI_AUTH_PROVIDER": "librechat-jwt",
        "CODEAPI_JWT_ALGORITHM": "RS256",
        "CODEAPI_JWT_KID": signer.kid,
        "CODEAPI_JWT_ISSUER": "our-chat",
        "CODE_BRIDGE_ADMIN_TOKEN": 'the"token',
    }
    token_flags = ("--admin-token-file", tmp_path / "token")
    librechat_env = {"CODEAPI_JWT_PRIVATE_KEY_BASE64": encoded, "CODEAPI_JWT_ISSUER": "our-chat"}
    assert get_printed_env(configure(*token_flags, **librechat_env)) == expected
    assert (
        get_printed_env(configure("--key-file", tmp_path / "key"))
        == get_printed_env(configure())
        == expected
    )
    assert signer.public_pem.encode() in read_files(state_directory).values()
    assert not any(b"PRIVATE" in data for data in read_files(state_directory).values())
    assert "replaced" in configure(CODEAPI_BRIDGE_TOKEN="another").stderr


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["--url", "http://code.example.com/v1"], {}, "https://"),
        (["--worker-id", "my vm"], {}, "--worker-id"),
        (["--kid", "../outside"], {}, "key's id"),
        (["--kid", "taken", "--rotate"], {}, "Another key has the id"),
        (["--kid", "taken"], {"CODEAPI_JWT_PUBLIC_KEY": SIGNER.public_pem}, "Another key has"),
        (["--key-file", __file__], {}, "PEM or JWK"),
        ([], {"CODEAPI_JWT_PRIVATE_KEY_BASE64": "a"}, "base64"),
    ],
    ids=range(7),
)
def test_bad_input_reports_its_cause_and_changes_nothing(
    configure, state_directory, arguments, env, cause
):
    configure("--kid", "taken")
    stored_files, result = read_files(state_directory), configure(*arguments, **env)
    assert result.exit_code != 0
    assert cause in result.stderr
    assert read_files(state_directory) == stored_files

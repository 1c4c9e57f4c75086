"""Tokens, keys, settings and variables work as people save them, or the cause is named."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from workbridge.cli.daemon.commands import _load_or_create_token
from workbridge.client.address import resolve_address
from workbridge.gateway.auth.keys import read_key
from workbridge.gateway.settings import GatewaySettings, JwtSettings
from workbridge.settings import load_settings, read_section
from workbridge.state import SetupError
from workbridge.text_input import read_token_file

PUBLIC_KEY = Ed25519PrivateKey.from_private_bytes(bytes(32)).public_key()
PEM = PUBLIC_KEY.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
TOKEN = "abcdefghijklmnopqrstuvwxyz_ABCDEFGH=="


@pytest.mark.parametrize("template", ["\ufeff{}\r\n", '"{}"\n', " '{}' \n\n"])
def test_the_gateway_and_the_client_read_the_same_stored_token(tmp_path, monkeypatch, template):
    monkeypatch.setenv("WORKBRIDGE_STATE_DIR", str(tmp_path))
    for name in ("WORKBRIDGE_URL", "WORKBRIDGE_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "token").write_text(template.format(TOKEN))
    (tmp_path / "url").write_text(template.format("http://gateway.invalid"))
    assert _load_or_create_token() == resolve_address(None, None).token == TOKEN


@pytest.mark.parametrize(
    "text", ["export CODEAPI_BRIDGE_TOKEN=secret", 'MY_TOKEN = "secret"', "# comment\nsecret"]
)
def test_a_token_file_with_other_text_is_rejected_without_showing_it(tmp_path, text):
    (path := tmp_path / "token").write_text(text)
    with pytest.raises(SetupError, match="must contain only the token") as exception_info:
        read_token_file(path)
    assert "secret" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("read_file", "text", "expected"),
    [
        (read_token_file, "abc\n", "abc"),
        (lambda path: read_key(path).public, PEM, PUBLIC_KEY),
        (
            lambda path: read_section(path, "gateway", GatewaySettings),
            "[gateway]\nport = 1\n",
            {"port": 1},
        ),
    ],
    ids=["token", "key", "settings"],
)
def test_a_bom_and_crlf_are_accepted_and_other_encodings_are_named(
    tmp_path, read_file, text, expected
):
    (path := tmp_path / "file").write_text(text, "utf-8-sig", newline="\r\n")
    assert read_file(path) == expected
    for encoding in ("utf-16", "utf-16-le", "utf-16-be"):
        path.write_text(text, encoding)
        with pytest.raises(SetupError, match="may be UTF-16"):
            read_file(path)


@pytest.mark.parametrize("template", ["{}\r", '"{}"', "'{}'\r", "{} "])
def test_a_variable_loses_the_quotes_and_the_cr_of_an_env_file(monkeypatch, template):
    values = {
        "WORKBRIDGE_TOKEN": TOKEN,
        "CODEAPI_BRIDGE_TOKEN": f"admin{TOKEN}",
        "CODEAPI_JWT_KID": "kid",
        "WORKBRIDGE_URL": "http://gateway.invalid/v1",
    }
    for name, value in values.items():
        monkeypatch.setenv(name, template.format(value))
    settings = load_settings(GatewaySettings, {}, {})
    assert (settings.token, settings.admin_token) == (TOKEN, f"admin{TOKEN}")
    assert load_settings(JwtSettings, {}, {}).jwt_kid == "kid"
    assert resolve_address(None, None) == (values["WORKBRIDGE_URL"], TOKEN)

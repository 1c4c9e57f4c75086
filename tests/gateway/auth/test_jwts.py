"""The checks on a user's token, without a server."""

import hmac
import json
import subprocess
import sys
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.harness.jwts import SIGNER, Signer, encode_base64url
from workbridge.gateway.auth import jwts
from workbridge.gateway.auth.jwts import JwtVerifier
from workbridge.gateway.settings import JwtSettings
from workbridge.protocol.errors import Failure
from workbridge.state import SetupError

RSA = Signer(rsa.generate_private_key(65537, 2048), "rsa")
NOW = 1_800_000_000


def create_verifier(signer=SIGNER, **settings):
    fields = {"jwt_public_key": signer.public_pem, "jwt_kid": signer.kid} | settings
    return JwtVerifier(JwtSettings(**fields), "local")


def get_rejection(verifier, token, worker_id=None):
    with pytest.raises(Failure) as raised:
        verifier.identify_caller(token, worker_id)
    return raised.value.spec.status, raised.value.message


def build_jwk(signer):
    algorithm = jwt.get_algorithm_by_name(signer.algorithm)
    return algorithm.to_jwk(signer.key.public_key(), as_dict=True) | {"kid": signer.kid}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    current_time = [NOW]
    monkeypatch.setattr(time, "time", lambda: current_time[0])
    return current_time


@pytest.mark.parametrize("signer", [SIGNER, RSA], ids=["EdDSA", "RS256"])
def test_a_key_is_accepted_as_pem_jwk_or_jwk_set(signer):
    forms = [
        {},
        {"jwt_public_key": signer.public_pem.replace("\n", "\\n")},
        {"jwt_public_key": signer.public_pem.replace("\n", "\r\n")},
        {"jwt_public_key": json.dumps(build_jwk(signer))},
        {
            "jwt_public_key": None,
            "jwt_jwks_json": json.dumps({"keys": [build_jwk(SIGNER), build_jwk(RSA)]}),
        },
    ]
    for form in forms:
        caller = create_verifier(signer, **form).identify_caller(signer.mint(), None)
        assert caller.principal == "user:legacy:alice"


@pytest.mark.parametrize(
    "claims",
    [
        {"aud": ["other", "codeapi"]},
        {"tenant_id": None, "role": None},
        {"principal_source": "openid_reuse"},
        {"iat": NOW + 30, "nbf": NOW + 30, "exp": NOW + 330},
        {"iat": NOW - 329, "nbf": NOW - 329, "exp": NOW - 29},
        {"jti": "j" * 256, "exp": NOW + 0.5},
    ],
    ids=str,
)
def test_valid_claim_variants_are_accepted(claims):
    caller = create_verifier().identify_caller(SIGNER.mint(**claims), None)
    assert caller.principal == "user:legacy:alice"


REQUIRED_CLAIMS = (
    "iss",
    "aud",
    "sub",
    "iat",
    "nbf",
    "exp",
    "jti",
    "principal_source",
    "auth_context_hash",
)


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        *(({name: None}, name) for name in REQUIRED_CLAIMS),
        ({"iss": "other"}, "issuer"),
        ({"aud": "codeapi2"}, "audience"),
        ({"aud": []}, "audience"),
        ({"iat": NOW - 330, "nbf": NOW - 330, "exp": NOW - 30}, "expired"),
        ({"nbf": NOW + 31}, "not valid yet"),
        ({"iat": NOW + 31}, "not valid yet"),
        ({"exp": NOW + 301}, "within 300"),
        ({"exp": NOW}, "within 300"),
        ({"exp": float("nan")}, "malformed"),
        ({"exp": str(NOW + 60)}, "exp"),
        ({"sub": " "}, "sub"),
        ({"sub": 7}, "sub"),
        ({"sub": "\ud800"}, "malformed"),
        ({"jti": "j" * 257}, "jti"),
        ({"tenant_id": ""}, "tenant_id"),
        ({"principal_source": "api_key"}, "principal_source"),
        ({"code_worker_id": "../x"}, "code_worker_id"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_claim_is_401_and_is_named(claims, cause):
    status, message = get_rejection(create_verifier(), SIGNER.mint(**claims))
    assert status == 401
    assert cause in message


def test_only_the_named_key_with_its_own_algorithm_is_trusted():
    def sign_with_public_key_as_secret(text):
        return hmac.digest(SIGNER.public_pem.encode(), text, "sha256")

    header, _, signature = SIGNER.mint().split(".")
    tokens = [
        Signer(kid=SIGNER.kid).mint(),
        Signer(kid="unknown").mint(),
        RSA.mint(header={"kid": SIGNER.kid}),
        SIGNER.mint(header={"alg": "none"}, sign=lambda text: b""),
        SIGNER.mint(header={"alg": "HS256"}, sign=sign_with_public_key_as_secret),
        *(SIGNER.mint(header={"alg": alg}) for alg in ("RS256", None, ["EdDSA"])),
        *(SIGNER.mint(header={"kid": kid}) for kid in (None, 7, ["tests"])),
        SIGNER.mint(header={"crit": ["unheard-of"]}),
        f"{header}.{SIGNER.mint('mallory').split('.')[1]}.{signature}",
        *(
            "..",
            "a.b.c",
            "\udcff.é.",
            f"{encode_base64url(b'[' * 5000)}..",
            f"{encode_base64url(b'[]')}..",
        ),
    ]
    assert {get_rejection(create_verifier(), token)[0] for token in tokens} == {401}
    assert (
        "ALLOWED_ALGS"
        in get_rejection(create_verifier(RSA, jwt_allowed_algs="EdDSA"), RSA.mint())[1]
    )


def test_the_claim_selects_the_worker_and_a_header_must_agree():
    verifier, named, plain = create_verifier(), SIGNER.mint(code_worker_id="vm"), SIGNER.mint()
    assert (
        verifier.identify_caller(named, None).worker_id
        == verifier.identify_caller(named, "vm").worker_id
        == "vm"
    )
    assert verifier.identify_caller(plain, None).worker_id == "local"
    assert (
        get_rejection(verifier, named, "local")[0] == get_rejection(verifier, plain, "vm")[0] == 403
    )


def test_no_two_users_share_a_principal():
    users = [("a:b", "c"), ("a", "b:c"), ("a%3Ab", "c"), ("a", "b\0")]
    callers = [
        create_verifier().identify_caller(SIGNER.mint(sub, tenant_id=tenant), None)
        for tenant, sub in users
    ]
    assert len({caller.principal for caller in callers}) == len(users)
    assert all(caller.principal.isprintable() for caller in callers)


def test_a_reused_token_is_verified_once_and_still_expires(monkeypatch, clock):
    verified_tokens, decode = [], jwt.api_jws.decode
    monkeypatch.setattr(
        jwt.api_jws, "decode", lambda *args: verified_tokens.append(args[0]) or decode(*args)
    )
    monkeypatch.setattr(jwts, "MAX_CACHED_TOKENS", 2)
    verifier, (first, second, third) = create_verifier(), (SIGNER.mint() for _ in range(3))
    for token in (first, first, second, first, third, second, first):
        verifier.identify_caller(token, None)
    assert verified_tokens == [first, second, third, first]
    clock[0] += 330
    assert "expired" in get_rejection(verifier, first)[1]


def test_key_directory_changes_apply_without_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr("workbridge.gateway.auth.keys.RESCAN_SECONDS", -1)
    old, new = Signer(kid="old"), Signer(kid="2027.01")
    (tmp_path / "old.pem").write_text(old.public_pem, encoding="utf-8-sig")
    (tmp_path / "README").write_text("Not a key.")
    verifier, token = create_verifier(jwt_public_keys_dir=str(tmp_path)), old.mint()
    assert verifier.identify_caller(token, None)
    assert get_rejection(verifier, new.mint())[0] == 401
    (tmp_path / "2027.01.json").write_text(json.dumps(build_jwk(new)))
    assert verifier.identify_caller(new.mint(), None) == verifier.identify_caller(token, None)
    (tmp_path / "old.pem").write_text(new.public_pem)
    assert get_rejection(verifier, token)[0] == 401


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"jwt_public_key": "secret"}, "--jwt-public-key"),
        ({"jwt_public_key": '{"kty": "OKP"}'}, "--jwt-public-key"),
        ({"jwt_public_key": '{"kty": "oct", "k": "c2VjcmV0"}'}, "must be an Ed25519"),
        ({"jwt_public_key": Signer(ec.generate_private_key(ec.SECP256R1())).public_pem}, "Ed25519"),
        ({"jwt_public_key": Signer(rsa.generate_private_key(65537, 1024)).public_pem}, "2048"),
        ({"jwt_jwks_json": "[]"}, "--jwt-jwks-json"),
        ({"jwt_public_keys_dir": "/no/such/directory"}, "--jwt-public-keys-dir"),
        ({"jwt_allowed_algs": "HS256"}, "--jwt-allowed-algs"),
    ],
    ids=range(8),
)
def test_an_unusable_setting_stops_the_start_and_is_named(settings, flag):
    with pytest.raises(SetupError, match=flag):
        create_verifier(**settings)


def test_a_gateway_without_a_key_does_not_load_the_jwt_library():
    program = """if True:
        import sys
        from workbridge.gateway.auth import Authenticator, GatewaySettings
        Authenticator(GatewaySettings(), None)
        sys.exit("jwt" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

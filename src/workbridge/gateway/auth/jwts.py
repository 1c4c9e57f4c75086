"""Verifies the JWTs that LibreChat issues for its users.

LibreChat reuses a token for half a minute, so the result of its signature check is cached. The time
and the set of trusted keys can change meanwhile, and are checked on every use.
"""

import time
from collections import OrderedDict
from typing import Annotated, Literal, NamedTuple
from urllib.parse import quote

import jwt
import msgspec
from msgspec import Meta

from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.auth.keys import KeyRing, VerificationKey
from workbridge.gateway.settings import JwtSettings
from workbridge.protocol.errors import Failure
from workbridge.protocol.fields import WorkerId
from workbridge.state import SetupError

ALGORITHMS = {"EdDSA", "RS256"}
MAX_CACHED_TOKENS = 4096

ClaimText = Annotated[str, Meta(min_length=1, max_length=256, pattern=r"\S")]


class JwtClaims(msgspec.Struct):
    iss: str
    aud: str | list[str]
    sub: ClaimText
    iat: float
    nbf: float
    exp: float
    jti: ClaimText
    principal_source: Literal["librechat_jwt", "openid_reuse"]
    auth_context_hash: Annotated[str, Meta(min_length=1)]
    tenant_id: ClaimText | None = None
    code_worker_id: WorkerId | None = None


class VerifiedToken(NamedTuple):
    kid: str
    key: VerificationKey
    claims: JwtClaims
    caller: Caller


_claims_decoder = msgspec.json.Decoder(JwtClaims)


def _build_jwt_failure(cause: str) -> Failure:
    return Failure("UNAUTHENTICATED", f"The JWT {cause}.")


class JwtVerifier:
    def __init__(self, settings: JwtSettings, default_worker_id: str) -> None:
        self._settings = settings
        self._default_worker_id = default_worker_id
        self._algorithms = set(settings.jwt_allowed_algs.replace(",", " ").split())
        if not self._algorithms or not self._algorithms <= ALGORITHMS:
            raise SetupError("--jwt-allowed-algs must be EdDSA, RS256 or both")
        self._keys = KeyRing(settings)
        self._cache: OrderedDict[str, VerifiedToken] = OrderedDict()

    def identify_caller(self, token: str, worker_id: str | None) -> Caller:
        """Return the caller that `token` identifies, or raise a `Failure`.

        `worker_id` is the worker that the request names, if any. It must be the token's.
        """
        verified = self._cache.get(token)
        if verified is None or self._keys.get_key(verified.kid) != verified.key:
            verified = self._cache[token] = self._verify_token(token)
            if len(self._cache) > MAX_CACHED_TOKENS:
                self._cache.popitem(last=False)
        self._check_time(verified.claims)
        if worker_id not in (None, verified.claims.code_worker_id):
            raise Failure(
                "WORKER_UNAUTHORIZED", f"The JWT's `code_worker_id` does not name {worker_id}."
            )
        return verified.caller

    def _verify_token(self, token: str) -> VerifiedToken:
        try:
            kid = jwt.get_unverified_header(token).get("kid", "")
            if (key := self._keys.get_key(kid)) is None:
                raise _build_jwt_failure(
                    "names no key that the gateway has; compare CODEAPI_JWT_KID"
                )
            if key.algorithm not in self._algorithms:
                raise _build_jwt_failure(
                    "names a key whose algorithm is not in CODEAPI_JWT_ALLOWED_ALGS"
                )
            public_key = jwt.Key.load(key.public, key.algorithm)
            claims = _claims_decoder.decode(jwt.api_jws.decode(token, public_key, [key.algorithm]))
        except jwt.InvalidAlgorithmError:
            raise _build_jwt_failure("has an algorithm that is not its key's") from None
        except jwt.InvalidSignatureError:
            raise _build_jwt_failure("is not signed by the key that it names") from None
        except msgspec.ValidationError as error:
            raise _build_jwt_failure(f"has a missing or malformed claim: {error}") from None
        except jwt.PyJWTError, msgspec.DecodeError, UnicodeError, RecursionError:
            raise _build_jwt_failure("is malformed") from None
        self._check_claims(claims)
        tenant = claims.tenant_id or self._settings.jwt_single_tenant_id
        principal = f"user:{quote(tenant, safe='')}:{quote(claims.sub, safe='')}"
        worker_id = claims.code_worker_id or self._default_worker_id
        caller = Caller(principal, worker_id, tenant=tenant)
        return VerifiedToken(kid, key, claims, caller)

    def _check_claims(self, claims: JwtClaims) -> None:
        settings = self._settings
        if claims.iss != settings.jwt_issuer:
            raise _build_jwt_failure("is from another issuer; compare CODEAPI_JWT_ISSUER")
        audiences = [claims.aud] if isinstance(claims.aud, str) else claims.aud
        if settings.jwt_audience not in audiences:
            raise _build_jwt_failure("is for another audience; compare CODEAPI_JWT_AUDIENCE")
        if not 0 < claims.exp - claims.iat <= settings.jwt_max_ttl_seconds:
            raise _build_jwt_failure(
                f"must expire within {settings.jwt_max_ttl_seconds} s after `iat`"
            )

    def _check_time(self, claims: JwtClaims) -> None:
        now, skew = time.time(), self._settings.jwt_clock_skew_seconds
        if claims.exp <= now - skew:
            raise _build_jwt_failure("has expired; if it is new, compare the two machines' clocks")
        if max(claims.iat, claims.nbf) > now + skew:
            raise _build_jwt_failure("is not valid yet; compare the two machines' clocks")

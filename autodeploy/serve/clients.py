"""Tells clients apart by their credentials, so that the caches can keep them apart."""

import hmac
import json
import re
import secrets
from typing import NamedTuple

from starlette.requests import HTTPConnection

from autodeploy.core.speculative import PooledSalt

_BEARER = re.compile(r"^bearer( |$)", re.IGNORECASE)


def _credentials(request: HTTPConnection) -> set[str]:
    """Its `x-api-key`, and its bearer token or else its whole `Authorization`."""
    authorizations = (_BEARER.sub("", value) for value in request.headers.getlist("authorization"))
    return {value.strip() for value in (*authorizations, *request.headers.getlist("x-api-key"))} - {""}


def _digest(key: bytes, facts: object) -> bytes:
    return hmac.digest(key, json.dumps(facts).encode(), "sha256")


class Client(NamedTuple):
    digest: bytes
    has_pool: bool  # Whether its requests may draft from its earlier ones.

    def salt(self, cache_salt: str | None) -> str:
        """What the engine's caches are keyed by. No choice of `cache_salt` gives another client's."""
        salt = _digest(self.digest, cache_salt).hex()
        return PooledSalt(salt) if self.has_pool else salt


class Clients:
    """Digests are keyed with a secret of this server's own, so that none can be checked against a guess."""

    def __init__(self, *, pool_per_credential: bool) -> None:
        self._secret = secrets.token_bytes(32)
        self._pool_per_credential = pool_per_credential

    def of(self, request: HTTPConnection) -> Client:
        """All its credentials count, since a proxy may check one and add another. Without any, its address does."""
        credentials = _credentials(request)
        address = request.client.host if request.client and not credentials else None
        digest = _digest(self._secret, [sorted(credentials), address])
        return Client(digest, has_pool=self._pool_per_credential and bool(credentials))

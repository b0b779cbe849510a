"""The signing keys of an OIDC issuer. `jwt.PyJWKClient` would drop them when it is unreachable."""

import asyncio
import time
import urllib.request
from http.client import HTTPException
from typing import Any

import jwt
import msgspec

from histvault.errors import Outage
from histvault.runtime.logs import log

_FRESH_SECONDS = 600
# How long a key that the issuer may have withdrawn is still believed, while it cannot be asked.
_STALE_SECONDS = 24 * 3600
# Keys rotate, but made-up key ids must not make us hammer the issuer.
_PAUSE_SECONDS = 10
_BAD_REPLY = (ValueError, KeyError, TypeError, msgspec.DecodeError, jwt.PyJWTError)


class Issuer:
    """An OIDC issuer, with the keys that it published when it was last reached."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched_at = self._tried_at = -float("inf")
        self._failure: object = None
        self._fetching: asyncio.Task[None] | None = None

    async def key(self, key_id: object) -> jwt.PyJWK:
        """Raises InvalidTokenError if the issuer has no such key, and Outage if nobody can tell."""
        if not isinstance(key_id, str | None):
            raise jwt.InvalidTokenError("its key id is not text")
        age = time.monotonic() - self._fetched_at
        if key_id not in self._keys or age > _STALE_SECONDS:
            await self.refresh()
        elif age > _FRESH_SECONDS:
            fetching = self._fetch_soon()
            # An issuer that is known to hang must not slow every request down.
            if not self._failure:
                await asyncio.shield(fetching)
        if key_id not in self._keys:
            raise jwt.InvalidTokenError("the issuer has no such key")
        return self._keys[key_id]

    async def refresh(self) -> None:
        """Raises Outage."""
        await asyncio.shield(self._fetch_soon())
        if self._failure:
            raise Outage(f"The OIDC issuer {self._url}", self._failure)

    def _fetch_soon(self) -> asyncio.Task[None]:
        is_due = time.monotonic() - self._tried_at >= _PAUSE_SECONDS
        if not self._fetching or (self._fetching.done() and is_due):
            self._fetching = asyncio.create_task(self._fetch())
        return self._fetching

    async def _fetch(self) -> None:
        try:
            keys = await asyncio.to_thread(self._published_keys)
        except (OSError, HTTPException, *_BAD_REPLY) as error:
            self._failure = error
            if self._keys:
                log.warning("cannot renew the OIDC issuer's keys", cause=str(error))
        else:
            self._keys = {key.key_id: key for key in keys}
            self._fetched_at, self._failure = time.monotonic(), None
        self._tried_at = time.monotonic()

    def _published_keys(self) -> list[jwt.PyJWK]:
        def get(url: str) -> Any:
            with urllib.request.urlopen(url, timeout=10) as reply:
                return msgspec.json.decode(reply.read())

        discovery = get(f"{self._url.rstrip('/')}/.well-known/openid-configuration")
        return jwt.PyJWKSet.from_dict(get(discovery["jwks_uri"])).keys

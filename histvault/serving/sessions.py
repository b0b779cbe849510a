"""The web page's sessions, so that a browser never holds a token."""

import secrets
import time
from typing import NamedTuple

from histvault.serving.auth import Authenticator

_LIFETIME_SECONDS = 12 * 3600
_MAX_SESSIONS = 10_000


class _Session(NamedTuple):
    who: str
    # It is checked again at each request, so a session ends when its token does.
    authorization: str
    ends_at: float


class Sessions:
    """Those of one server process, oldest first."""

    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator
        self._by_id: dict[str, _Session] = {}

    async def sign_in(self, authorization: str) -> str:
        """Returns the new session's id. Raises Unauthenticated."""
        caller = await self._authenticator.admit(authorization, "web", "/login")
        self._authenticator.audit.record(caller.name, "web", "sign in", "allowed")
        if len(self._by_id) >= _MAX_SESSIONS:
            del self._by_id[next(iter(self._by_id))]
        session = secrets.token_urlsafe(32)
        self._by_id[session] = _Session(
            caller.name, authorization, time.monotonic() + _LIFETIME_SECONDS
        )
        return session

    def sign_out(self, session: str) -> None:
        if ended := self._by_id.pop(session, None):
            self._authenticator.audit.record(ended.who, "web", "sign out", "allowed")

    def authorization_of(self, session: str) -> str | None:
        found = self._by_id.get(session)
        return found.authorization if found and time.monotonic() < found.ends_at else None

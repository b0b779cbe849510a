"""Who is asking, and the one rule for what they may do."""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import jwt

from histvault.errors import BadInput, Forbidden, Unauthenticated
from histvault.model.times import now, parse_time
from histvault.retrieval.archive import Authorizer
from histvault.runtime.audit import AuditLog, local_user
from histvault.serving.issuer import Issuer
from histvault.serving.peers import Address, is_own_account
from histvault.settings import Settings

# As in Temporal, a permission on this namespace holds for all of them.
_EVERY_NAMESPACE = "temporal-system"
_ROLES_THAT_MAY = {
    "read": ("read", "write", "admin"),
    "write": ("write", "admin"),
    "administer": ("admin",),
    "work": ("worker", "write", "admin"),
}
_ROLES = ("read", "write", "worker", "admin")
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "ES256", "ES384", "EdDSA"]
_MIN_TOKEN_CHARACTERS = 16


@dataclass
class Caller(Authorizer):
    """An authenticated reader, with the permissions that they hold."""

    name: str
    permissions: frozenset[tuple[str, str]]
    via: str
    audit: AuditLog
    authorization: str | None = None

    def narrow(
        self,
        action: str,
        namespaces: Collection[str] | None,
        *,
        barred: Collection[str] = (),
        need: str = "read",
        **what: Any,
    ) -> Collection[str] | None:
        granted = {name for name, role in self.permissions if role in _ROLES_THAT_MAY[need]}
        if _EVERY_NAMESPACE not in granted:
            granted.difference_update(barred)
            refused = sorted(set(namespaces or ()) - granted)
            if refused or not granted:
                self.audit.record(
                    self.name, self.via, action, "refused", namespaces=namespaces, **what
                )
                where = f"namespace {refused[0]!r}" if refused else "any namespace"
                why = " Its runs are of an earlier namespace of that name." * any(
                    name in barred for name in refused[:1]
                )
                raise Forbidden(f"{self.name} has no permission to {need} in {where}.{why}")
            namespaces = sorted(granted) if namespaces is None else namespaces
        self.audit.record(self.name, self.via, action, "allowed", namespaces=namespaces, **what)
        return namespaces


def _permissions(claims: Iterable[object]) -> frozenset[tuple[str, str]]:
    split = (claim.rpartition(":") for claim in claims if isinstance(claim, str))
    return frozenset((namespace, role.lower()) for namespace, _, role in split)


def _sha256(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Authenticator:
    """The check of a request's token, which tells who its caller is."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.audit = AuditLog(settings)
        self.is_open = not (settings.tokens or settings.oidc_issuer)
        # By hash, so that a look-up's timing tells nothing of a token.
        self._tokens = {}
        for token in settings.tokens:
            if (
                bool(token.token) == bool(token.sha256)
                or 0 < len(token.token) < _MIN_TOKEN_CHARACTERS
            ):
                raise BadInput(
                    f"The token {token.name!r} needs either `sha256`, or a `token` of at least "
                    f"{_MIN_TOKEN_CHARACTERS} characters."
                )
            if not all(name and role in _ROLES for name, role in _permissions(token.permissions)):
                raise BadInput(
                    f"The permissions of the token {token.name!r} must be like 'shop:read', "
                    f"with one of the roles {', '.join(_ROLES)}."
                )
            expires = parse_time(str(token.expires)) if token.expires else None
            self._tokens[token.sha256.lower() or _sha256(token.token)] = token, expires
        if bool(settings.oidc_issuer) != bool(settings.oidc_audience):
            raise BadInput("OIDC needs both oidc_issuer and oidc_audience.")
        self.issuer = Issuer(settings.oidc_issuer)

    async def start(self) -> None:
        if self._settings.oidc_issuer:
            await self.issuer.refresh()

    def local_caller(self, via: str) -> Caller:
        return Caller(local_user(), frozenset({(_EVERY_NAMESPACE, "admin")}), via, self.audit)

    def require_own_account(self, peer: Address, server: Address, via: str) -> None:
        """Without tokens, the server would open an owner's store to everyone on the machine."""
        if (
            self.is_open
            and not self._settings.allow_other_accounts
            and not is_own_account(peer, server)
        ):
            self.audit.record("anonymous", via, "connect", "refused", reason="another account")
            raise Forbidden(
                "This server answers only the account that started it. For others, configure "
                "[[tokens]]."
            )

    async def admit(self, authorization: str | None, via: str, target: str) -> Caller:
        """Raises Unauthenticated."""

        def refuse(reason: str, who: str = "anonymous") -> NoReturn:
            self.audit.record(who, via, "authenticate", "refused", target=target, reason=reason)
            raise Unauthenticated(reason)

        if self.is_open:
            everything = frozenset({(_EVERY_NAMESPACE, "admin")})
            return Caller("anonymous", everything, via, self.audit, authorization)
        scheme, _, secret = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer" or not (secret := secret.strip()):
            refuse("This needs a token, sent as `Authorization: Bearer <token>`.")
        if known := self._tokens.get(_sha256(secret)):
            token, expires = known
            if expires and expires <= now():
                refuse("The token has expired.", token.name)
            return Caller(
                token.name, _permissions(token.permissions), via, self.audit, authorization
            )
        if not self._settings.oidc_issuer:
            refuse("The token is not known.")
        try:
            claims = await self._verified_claims(secret)
        except jwt.PyJWTError as error:
            refuse(f"The token is not valid: {error}.")
        granted = claims.get(self._settings.oidc_permissions_claim)
        permissions = _permissions(granted if isinstance(granted, list) else ())
        return Caller(str(claims["sub"]), permissions, via, self.audit, authorization)

    async def _verified_claims(self, token: str) -> dict[str, Any]:
        key = await self.issuer.key(jwt.get_unverified_header(token).get("kid"))
        return jwt.decode(
            token,
            key,
            _ALGORITHMS,
            options={"require": ["exp", "sub"]},
            audience=self._settings.oidc_audience,
            issuer=self._settings.oidc_issuer,
            leeway=10,
        )

"""What every HTTP request passes first: the Host and Origin checks, limits, and authentication."""

import asyncio
import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from histvault.errors import (
    BadInput,
    CatalogIncomplete,
    CatalogLost,
    Forbidden,
    HistvaultError,
    NotFound,
    ServiceError,
    Unauthenticated,
)
from histvault.runtime.requests import served_request
from histvault.runtime.tasks import run_until_first_ends
from histvault.serving.context import ServerContext

MAX_BODY_BYTES = 4 * 1024 * 1024
WRITE_SECONDS = 60
_WRITE_BYTES = 256 * 1024
SESSION_COOKIE = "histvault_session"
_STATUS_OF_ERROR = {
    BadInput: 400,
    Unauthenticated: 401,
    Forbidden: 403,
    NotFound: 404,
    ServiceError: 503,
    CatalogLost: 503,
    CatalogIncomplete: 503,
}
_SAFETY_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; style-src 'self'; img-src 'self' data:; "
        b"form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def interface_of(path: str) -> str:
    return "mcp" if path == "/mcp" else "http" if path.startswith("/api/") else "web"


def status_of(error: HistvaultError) -> int:
    return next(
        (status for kind, status in _STATUS_OF_ERROR.items() if isinstance(error, kind)), 500
    )


def error_as_json(_: Request, error: HistvaultError) -> Response:
    status = status_of(error)
    challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse({"error": str(error)}, status, challenge)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _nothing_more() -> Message:
    """For a request that is cancelled when its client leaves, and has no body to read."""
    return await asyncio.Future[Message]()


class SecurityMiddleware:
    """The checks before every HTTP request. They leave its caller in `request.state.caller`."""

    def __init__(
        self,
        app: ASGIApp,
        context: ServerContext,
        public_paths: tuple[str, ...],
        render_error: Callable[[Request, HistvaultError], Response],
    ) -> None:
        self._app, self._context = app, context
        self._public_paths, self._render_error = public_paths, render_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, received = Request(scope), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise BadInput(f"The request is over the limit of {MAX_BODY_BYTES:,} bytes.")
            return message

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), *_SAFETY_HEADERS]
            # In parts, or the server would buffer all that a stalled reader has left unread.
            body = message.get("body", b"")
            for start in range(0, len(body) or 1, _WRITE_BYTES):
                end = start + _WRITE_BYTES
                is_more = end < len(body) or message.get("more_body", False)
                async with asyncio.timeout(WRITE_SECONDS):
                    await send({**message, "body": body[start:end], "more_body": is_more})

        try:
            await self._admit(request)
        except HistvaultError as error:
            await self._render_error(request, error)(scope, receive, send_safely)
            return
        async with served_request():
            if request.method == "GET" and interface_of(scope["path"]) != "mcp":
                await run_until_first_ends(
                    self._app(scope, _nothing_more, send_safely), _disconnect(receive_within_limit)
                )
            else:
                await self._app(scope, receive_within_limit, send_safely)

    async def _admit(self, request: Request) -> None:
        authenticator, path, headers = (
            self._context.authenticator,
            request.scope["path"],
            request.headers,
        )
        via = interface_of(path)
        host, origin = headers.get("host", ""), headers.get("origin")
        # Probes come to the pod's own address, and learn nothing.
        is_misdirected = not self._is_our_host(host) and path not in ("/healthz", "/readyz")
        if is_misdirected or (origin and origin.partition("://")[2] != host):
            authenticator.audit.record(
                "anonymous", via, "connect", "refused", host=host, origin=origin
            )
            raise Forbidden(
                "This request is for another host, or from another site. See allowed_hosts."
            )
        if path not in self._public_paths:
            authenticator.require_own_account(request.scope["client"], request.scope["server"], via)
            session = request.cookies.get(SESSION_COOKIE, "") if via == "web" else ""
            authorization = headers.get("authorization") or self._context.sessions.authorization_of(
                session
            )
            request.state.caller = await authenticator.admit(authorization, via, path)

    def _is_our_host(self, header: str) -> bool:
        """A page elsewhere can point its own name at 127.0.0.1, but cannot change this header."""
        settings = self._context.settings
        try:
            name = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            return False
        if is_loopback(name) or name in map(str.lower, settings.allowed_hosts):
            return True
        # Off loopback every request needs a token, and the server's names are not known.
        return not settings.allowed_hosts and not is_loopback(settings.host)

"""`histvault serve`: the HTTP and gRPC listeners around one open archive."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import grpc
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from mcp.server.transport_security import TransportSecuritySettings
from starlette.requests import ClientDisconnect

from histvault.errors import BadInput, HistvaultError, NotFound
from histvault.runtime.logs import log
from histvault.runtime.requests import MAX_REQUESTS, served_request
from histvault.serving import api
from histvault.serving.context import ServerContext
from histvault.serving.gateway.router import Router
from histvault.serving.mcp_tools import build_mcp
from histvault.serving.middleware import (
    WRITE_SECONDS,
    SecurityMiddleware,
    is_loopback,
)
from histvault.serving.peers import can_tell_accounts, family_of
from histvault.serving.web import pages
from histvault.serving.web.rendering import render_error
from histvault.settings import Settings
from histvault.temporal.connection import MAX_MESSAGE_BYTES

_PUBLIC_PATHS = ("/healthz", "/readyz", "/openapi.json", *pages.PUBLIC_PATHS)
_GRACE_SECONDS = 5


def build_app(context: ServerContext) -> FastAPI:
    mcp = build_mcp(context)
    # SecurityMiddleware has checked Host and Origin already, by this server's own settings.
    unchecked = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    mcp_app = mcp.streamable_http_app(
        stateless_http=True, json_response=True, transport_security=unchecked
    )
    # FastAPI's own documentation pages load their scripts from other hosts.
    app = FastAPI(
        title="histvault",
        version="1",
        docs_url=None,
        redoc_url=None,
        lifespan=lambda _: mcp.session_manager.run(),
    )
    app.state.context = context
    app.include_router(api.router)
    app.include_router(pages.router)
    app.router.routes += mcp_app.routes
    app.add_middleware(SecurityMiddleware, context, _PUBLIC_PATHS, render_error)
    app.add_exception_handler(HistvaultError, render_error)  # type: ignore[arg-type]

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(request: Request, error: RequestValidationError) -> Response:
        causes = "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
        return render_error(request, BadInput(causes))

    @app.exception_handler(404)
    async def no_such_path(request: Request, _: Exception) -> Response:
        return render_error(request, NotFound("There is nothing at this address."))

    @app.exception_handler(Exception)
    async def fault(request: Request, error: Exception) -> Response:
        if not isinstance(error, ClientDisconnect):
            log.error("a request failed", path=request.url.path, exc_info=error)
        return render_error(request, HistvaultError("histvault failed. Its log has the cause."))

    @app.get("/healthz", include_in_schema=False)
    @app.get("/readyz", include_in_schema=False)
    async def health(request: Request) -> Response:
        is_good = context.is_ready or request.url.path == "/healthz"
        return api.as_json({"ok": is_good}, 200 if is_good else 503)

    document = app.openapi()
    bearer = {"token": {"type": "http", "scheme": "bearer"}}
    document["components"] = {"schemas": api.schemas(), "securitySchemes": bearer}
    document["security"] = [] if context.authenticator.is_open else [{"token": []}]
    for operation in (each for path in document["paths"].values() for each in path.values()):
        operation["responses"].pop("422", None)
    return app


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command handles signals, for both listeners."""
        yield


class _Limited(grpc.GenericRpcHandler):
    def __init__(self, router: Router) -> None:
        self._router = router

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        async def handle(request: bytes, rpc: Any) -> Any:
            async with served_request():
                return await self._router.service(handler_call_details).unary_unary(request, rpc)

        return grpc.unary_unary_rpc_method_handler(handle)


def _host_and_port(settings: Settings, port: int) -> str:
    return f"[{settings.host}]:{port}" if ":" in settings.host else f"{settings.host}:{port}"


@asynccontextmanager
async def _http_listener(context: ServerContext) -> AsyncIterator[str]:
    settings = context.settings
    family = family_of(settings.host)
    try:
        listener = socket.create_server((settings.host, settings.http_port), family=family)
    except OSError as error:
        raise BadInput(
            f"Cannot listen on {_host_and_port(settings, settings.http_port)}: {error}"
        ) from None
    # Accepted connections inherit it. Without it a small reply can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing a connection waits for its last bytes to be read, so the kernel must end it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, WRITE_SECONDS * 1000)
    config = uvicorn.Config(
        build_app(context),
        limit_concurrency=MAX_REQUESTS,
        log_config=None,
        access_log=False,
        server_header=False,
        # Or a client could name another's connection as its own.
        proxy_headers=not context.authenticator.is_open,
        ssl_certfile=settings.serve_cert_file or None,
        ssl_keyfile=settings.serve_key_file or None,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        h11_max_incomplete_event_size=512 * 1024,
    )
    server = _Uvicorn(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        scheme = "https" if settings.serve_cert_file else "http"
        yield f"{scheme}://{_host_and_port(settings, listener.getsockname()[1])}"
    finally:
        server.should_exit = True
        await serving


@asynccontextmanager
async def _grpc_listener(context: ServerContext) -> AsyncIterator[str]:
    settings = context.settings
    async with AsyncExitStack() as resources:
        upstream = None
        if settings.upstream:
            upstream = await resources.enter_async_context(
                context.connection.anonymous(settings.upstream).open_channel()
            )
        options: list[tuple[str, Any]] = [("grpc.so_reuseport", 0)]
        options += [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)] if upstream else []
        server = grpc.aio.server(
            handlers=[_Limited(router := Router(context, upstream))],
            options=options,
            # Calls for an upstream include its workers' long polls.
            maximum_concurrent_rpcs=None if upstream else MAX_REQUESTS,
        )
        address = _host_and_port(settings, settings.grpc_port)
        try:
            if settings.serve_cert_file:
                pair = (
                    Path(settings.serve_key_file).read_bytes(),
                    Path(settings.serve_cert_file).read_bytes(),
                )
                port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                port = server.add_insecure_port(address)
        except RuntimeError:
            raise BadInput(f"Cannot listen on {address}. Is the port in use?") from None
        router.port = port
        await server.start()
        try:
            yield _host_and_port(settings, port)
        finally:
            await server.stop(_GRACE_SECONDS)


def check_settings(context: ServerContext) -> None:
    settings = context.settings
    if context.authenticator.is_open and not (
        is_loopback(settings.host) and not settings.allowed_hosts
    ):
        raise BadInput(
            "Other machines could read the archive, so it needs authentication. Configure "
            "[[tokens]] or oidc_issuer, or serve on 127.0.0.1 without allowed_hosts."
        )
    if context.authenticator.is_open and not (settings.allow_other_accounts or can_tell_accounts()):
        raise BadInput(
            "This system does not tell which account a connection comes from, so every account "
            "could read the archive. Configure [[tokens]], or set allow_other_accounts if that "
            "is fine."
        )
    if settings.serve_cert_file or settings.serve_key_file:
        try:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            tls.load_cert_chain(settings.serve_cert_file, settings.serve_key_file)
        except OSError as error:
            raise BadInput(f"Cannot use serve_cert_file and serve_key_file: {error}") from None


async def serve(context: ServerContext) -> None:
    """Until cancelled."""
    check_settings(context)
    async with (
        context.opening(),
        _http_listener(context) as http,
        _grpc_listener(context) as gateway,
    ):
        log.info(
            "serving", http=http, grpc=gateway, authentication=not context.authenticator.is_open
        )
        await asyncio.Future()

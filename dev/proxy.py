"""A gRPC proxy in front of the real Temporal, for adding TLS, delay and faults."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc

_UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


@dataclass
class Call:
    method: str
    request: bytes
    context: grpc.aio.ServicerContext[bytes, bytes]
    upstream: grpc.aio.Channel
    path: str

    async def forward(self) -> bytes:
        try:
            method: Any = self.upstream.unary_unary(self.path)
            reply: bytes = await method(self.request)
        except grpc.aio.AioRpcError as error:
            trailers: Any = tuple(error.trailing_metadata() or ())
            await self.context.abort(error.code(), error.details() or "", trailers)
        return reply


Intercept = Callable[[Call], Awaitable[bytes]]


@asynccontextmanager
async def temporal_proxy(
    address: str, intercept: Intercept = Call.forward, tls: grpc.ServerCredentials | None = None
) -> AsyncIterator[str]:
    """Gives the proxy's address."""
    async with grpc.aio.insecure_channel(address, _UNLIMITED) as upstream:

        class EveryMethod(grpc.GenericRpcHandler):
            def service(self, handler_call_details: Any) -> Any:
                path = handler_call_details.method

                async def handle(request: bytes, context: Any) -> bytes:
                    return await intercept(
                        Call(path.rpartition("/")[2], request, context, upstream, path)
                    )

                return grpc.unary_unary_rpc_method_handler(handle)

        server = grpc.aio.server(handlers=[EveryMethod()], options=_UNLIMITED)
        anywhere = "127.0.0.1:0"
        port = server.add_secure_port(anywhere, tls) if tls else server.add_insecure_port(anywhere)
        await server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            await server.stop(None)

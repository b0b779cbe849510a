"""A gRPC proxy in front of the real Temporal, for adding TLS, delay and faults."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from typing import Any, Self

import grpc

_UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


@dataclass
class Call:
    method: str
    request: bytes
    context: grpc.aio.ServicerContext[bytes, bytes]
    upstream: grpc.aio.Channel
    path: str

    async def forward(self, metadata: Any = None) -> bytes:
        try:
            method: Any = self.upstream.unary_unary(self.path)
            reply: bytes = await method(
                self.request, metadata=metadata, timeout=self.context.time_remaining()
            )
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


class Relay:
    """A TCP relay, whose connections can be cut as a network would cut them."""

    def __init__(self, target: str) -> None:
        self.target, self.is_open = target, True
        self._writers: set[asyncio.StreamWriter] = set()

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self.cut()

    def cut(self) -> None:
        while self._writers:
            self._writers.pop().transport.abort()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            with suppress(OSError), closing(sink):
                while data := await source.read(65536):
                    sink.write(data)
                    await sink.drain()

        with suppress(OSError), closing(writer):
            if self.is_open:
                host, _, port = self.target.rpartition(":")
                their_reader, their_writer = await asyncio.open_connection(host, int(port))
                self._writers |= {writer, their_writer}
                await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))

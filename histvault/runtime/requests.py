"""What one served request may take of memory and time. Outside a server nothing is bounded."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from histvault.errors import BadInput, Outage
from histvault.runtime.limits import WeightedSemaphore

MAX_REQUESTS = 1000
QUERY_SECONDS = 60
# For the histories that requests are holding. Small ones never wait for it.
HISTORY_BYTES, SMALL_HISTORY_BYTES = 128 * 1024 * 1024, 256 * 1024
_QUEUE_SECONDS = 30


@dataclass
class _Request:
    holding: AsyncExitStack
    held_bytes: int = SMALL_HISTORY_BYTES


_memory = WeightedSemaphore(HISTORY_BYTES)
_current: ContextVar[_Request | None] = ContextVar("request", default=None)


@asynccontextmanager
async def served_request() -> AsyncIterator[None]:
    async with AsyncExitStack() as holding:
        token = _current.set(_Request(holding))
        try:
            yield
        finally:
            _current.reset(token)


async def reserve_history(size_bytes: int) -> None:
    """Wait for room, which is held until the request ends."""
    if (request := _current.get()) and size_bytes > request.held_bytes:
        # Waiting while holding could deadlock, and a request reads one history at a time.
        await request.holding.aclose()
        try:
            async with asyncio.timeout(_QUEUE_SECONDS):
                await request.holding.enter_async_context(_memory.hold(size_bytes))
        except TimeoutError:
            raise Outage(
                "The server", "too many large histories are being read. Try again."
            ) from None
        request.held_bytes = size_bytes


@asynccontextmanager
async def served_query() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(QUERY_SECONDS if _current.get() else None):
            yield
    except TimeoutError:
        raise BadInput(
            f"The query took over the limit of {QUERY_SECONDS} seconds. Narrow it by time or "
            "namespace, or use the command line, which has no limit."
        ) from None

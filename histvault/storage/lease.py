"""A lease on a folder or bucket, so that one process at a time writes to it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from histvault.errors import HistvaultError
from histvault.runtime.tasks import cancel_all
from histvault.storage.stores import Store

T = TypeVar("T")
_RENEW_SECONDS = 5
# One that nobody has renewed for this long belongs to a process that has died.
_ABANDONED_SECONDS = 30


async def holding_lease(store: Store, name: str, work: Callable[[], Awaitable[T]]) -> T:
    """Waits for its turn. The work is cancelled if the lease is lost."""
    holder = secrets.token_hex(8).encode()
    await _acquire(store, name, holder)
    working = asyncio.ensure_future(work())
    try:
        while not (await asyncio.wait([working], timeout=_RENEW_SECONDS))[0]:
            if not await _is_held(store, name, holder):
                raise HistvaultError(
                    f"Another process has taken over {store.location}. Run this again."
                )
            await store.put(name, b"%b %d" % (holder, time.monotonic_ns()))
        return working.result()
    finally:
        await cancel_all([working])
        if await _is_held(store, name, holder):
            await store.delete(name)


async def _is_held(store: Store, name: str, holder: bytes) -> bool:
    return (await store.get_if_there(name) or b"").startswith(holder)


async def _acquire(store: Store, name: str, holder: bytes) -> None:
    """It watches for renewals, and so needs no clock that agrees with the holder's."""
    seen, since = None, time.monotonic()
    while not (await store.put_new(name, holder) or await _is_held(store, name, holder)):
        if seen != (seen := await store.get_if_there(name)):
            since = time.monotonic()
        elif time.monotonic() - since > _ABANDONED_SECONDS:
            await store.delete(name)
        await asyncio.sleep(0.25)

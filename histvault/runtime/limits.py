"""Limits on request rates and on what is held in memory."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class RateLimiter:
    """A limit on requests per second, which is lowered for a while after the server throttles."""

    _RECOVERY_SECONDS = 20
    _LONGEST_GAP_SECONDS = 1.0
    _MAX_BURST_SECONDS = 0.01

    def __init__(self, per_second: float) -> None:
        """A rate of 0 is no limit."""
        self.per_second = per_second
        self._next_turn = 0.0
        self._throttled_at = -float("inf")
        self._throttled_gap = 0.0
        self._queue = asyncio.Lock()

    def _gap(self, now: float) -> float:
        unrecovered = max(0.0, 1 - (now - self._throttled_at) / self._RECOVERY_SECONDS)
        return max(self._throttled_gap * unrecovered, self.per_second and 1 / self.per_second)

    async def acquire(self) -> None:
        if not self._gap(time.monotonic()):
            return
        async with self._queue:
            if (early := self._next_turn - time.monotonic()) > 0:
                await asyncio.sleep(early)
            # As it is now, not as it was when this caller began to queue.
            gap = self._gap(time.monotonic())
            # At high rates a sleep overshoots the gap, so a little lateness is made up for.
            slack = self._MAX_BURST_SECONDS if gap < self._MAX_BURST_SECONDS else 0
            self._next_turn = max(self._next_turn, time.monotonic() - slack) + gap

    def throttled(self) -> None:
        now = time.monotonic()
        # Requests in flight are refused together, which counts as one refusal.
        if now - self._throttled_at > 0.25:
            self._throttled_gap = min(self._LONGEST_GAP_SECONDS, max(2 * self._gap(now), 0.004))
            self._throttled_at = now


class WeightedSemaphore:
    """A first-come semaphore whose holders have weights. One too heavy for it goes alone."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self._free = capacity
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()

    @asynccontextmanager
    async def hold(self, weight: int) -> AsyncIterator[None]:
        weight = min(weight, self.capacity)
        granted = asyncio.get_running_loop().create_future()
        self._waiters.append((weight, granted))
        self._grant()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._free += weight
            self._grant()

    def _grant(self) -> None:
        while self._waiters:
            weight, granted = self._waiters[0]
            if not granted.cancelled():
                if weight > self._free:
                    return
                self._free -= weight
                granted.set_result(None)
            self._waiters.popleft()

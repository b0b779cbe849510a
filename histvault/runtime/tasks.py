"""Running many coroutines in one process."""

import asyncio
import gc
import os
import signal
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_SECONDS_TO_STOP = 28
_SHARE_OF_CPU_FOR_GARBAGE = 0.004


async def run_all(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like a task group, but the first failure is raised as itself."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def run_until_first_ends(*awaitables: Awaitable[Any]) -> None:
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Returns once they have all cleaned up."""
    tasks = list(tasks)
    for task in tasks:
        # A second cancellation would interrupt the clean-up that the first began.
        if not (isinstance(task, asyncio.Task) and task.cancelling()):
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def read_ahead(
    items: Iterable[T],
    read: Callable[[T], Awaitable[R]],
    count: int,
    share_of_memory: Callable[[T], float] = lambda _: 0,
) -> AsyncIterator[tuple[T, R]]:
    """Each item in order, with what was read for it, while up to `count` more are being read."""
    ahead: deque[tuple[T, asyncio.Future[R]]] = deque()
    try:
        for item in items:
            ahead.append((item, asyncio.ensure_future(read(item))))
            while len(ahead) > count or sum(share_of_memory(each) for each, _ in ahead) > 1:
                yield ahead[0][0], await ahead[0][1]
                ahead.popleft()
        while ahead:
            yield ahead[0][0], await ahead[0][1]
            ahead.popleft()
    finally:
        await cancel_all(reading for _, reading in ahead)


async def off_the_loop(work: Callable[[], T], size_bytes: int) -> T:
    """In a thread if the data is large enough to keep others waiting; a hop costs 0.1 ms."""
    return await asyncio.to_thread(work) if size_bytes > 512 * 1024 else work()


@cache
def tune_for_bulk_work() -> None:
    """For a process that handles runs in bulk, once its imports are done."""
    # By default the collector scans the batches in flight over and over, for a sixth of the CPU.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    _keep_collecting_garbage()


def _keep_collecting_garbage(due_at_cpu: float = 0) -> None:
    """The threshold counts objects, and the few that an HTTP request leaves hold its whole body."""
    if time.process_time() >= due_at_cpu:
        began = time.thread_time()
        gc.collect()
        due_at_cpu = time.process_time() + (time.thread_time() - began) / _SHARE_OF_CPU_FOR_GARBAGE
    asyncio.get_running_loop().call_later(3, _keep_collecting_garbage, due_at_cpu)


def stop_on_signals() -> None:
    """SIGTERM and SIGINT cancel the command, which lets it drain."""
    task = asyncio.current_task()
    assert task

    def stop() -> None:
        task.cancel()
        # A thread that waits for a hanging server cannot be cancelled. A crash loses nothing.
        last_resort = threading.Timer(_SECONDS_TO_STOP, os._exit, [1])
        last_resort.daemon = True
        last_resort.start()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)

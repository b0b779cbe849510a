"""Waiting out an outage. Readers and start-up fail at once; pipelines set a retry budget."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeVar

from histvault.errors import InColdStorage, Outage, Refusal, ServiceError

T = TypeVar("T")
FOREVER = math.inf
# How long a command that is meant to end waits for a service to come back.
JOB_RETRY_SECONDS = 60
_SILENCE_SECONDS = 20

_budget_seconds: ContextVar[float] = ContextVar("retry_budget", default=0)
# How many calls are waiting for each service.
waiting_for: Counter[str] = Counter()
# What a service has denied and not allowed since, with the monotonic time until which it counts.
denied: dict[str, float] = {}
# The requests that are under way, each with its service and its monotonic start.
_requests: dict[object, tuple[str, float]] = {}


@contextmanager
def retry_budget(seconds: float) -> Iterator[None]:
    """How long calls made within, and by tasks started within, wait for a service to return."""
    token = _budget_seconds.set(seconds)
    try:
        yield
    finally:
        _budget_seconds.reset(token)


@contextmanager
def awaiting_answer(service: str) -> Iterator[None]:
    """Around a request, since a server that hangs is an outage long before the request fails."""
    _requests[key := object()] = service, time.monotonic()
    timer = asyncio.get_running_loop().call_later(_SILENCE_SECONDS, _report_silence, key, service)
    try:
        yield
    finally:
        timer.cancel()
        del _requests[key]


def _report_silence(key: object, service: str) -> None:
    """Only of the service's oldest request, or a hang would be logged by each that waits."""
    from histvault.runtime.logs import log

    oldest = next(each for each, (name, _) in list(_requests.items()) if name == service)
    # A reader has no log.
    if key is oldest and log.hasHandlers():
        log.warning("waiting for an answer", service=service, seconds=_SILENCE_SECONDS)


def silent_services() -> set[str]:
    long_ago = time.monotonic() - _SILENCE_SECONDS
    return {service for service, began in list(_requests.values()) if began <= long_ago}


async def retry_outages(
    call: Callable[[], Awaitable[T]], writes_to: Literal["store", "catalog"] | None = None
) -> T:
    """Make a call that is safe to repeat. Raises Outage once the retry budget is spent.

    A Refusal is raised at once, except in a service, which waits for its operator to mend it.
    """
    budget = _budget_seconds.get()

    def is_worth_waiting(error: BaseException) -> bool:
        is_mendable = isinstance(error, ServiceError) and not isinstance(error, InColdStorage)
        return isinstance(error, Outage) or (is_mendable and budget == FOREVER)

    try:
        return await call()
    except ServiceError as error:
        seconds = max(budget, error.min_retry_seconds if isinstance(error, Outage) else 0)
        if not (seconds and is_worth_waiting(error)):
            raise
        first = error

    # Imported late, so that short commands do not pay for what only an outage needs.
    import tenacity

    from histvault.runtime import metrics
    from histvault.runtime.logs import log

    def report(error: object) -> None:
        if writes_to:
            in_store = writes_to == "store"
            (metrics.STORAGE_WRITE_ERRORS if in_store else metrics.INDEX_WRITE_ERRORS).inc()
        if isinstance(error, Refusal):
            metrics.REFUSED.labels(error.service).inc()
        # A reader only sits out a moment's trouble, and has no log.
        if budget and waiting_for[first.service] == 1:
            log.warning("waiting for an outage to end", cause=str(error))

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(is_worth_waiting),
        wait=tenacity.wait_random_exponential(multiplier=0.2, max=5),
        stop=tenacity.stop_after_delay(seconds),
        before_sleep=lambda attempt: report(attempt.outcome and attempt.outcome.exception()),
        reraise=True,
    )

    async def attempt() -> T:
        return await call()

    waiting_for[first.service] += 1
    try:
        report(first)
        return await retrying(attempt)
    finally:
        waiting_for[first.service] -= 1

"""One call to Temporal: its rate limit, its retries, and whose fault a failure is."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cache
from typing import NamedTuple

import grpc
from google.protobuf.message import Message
from grpc import StatusCode

from histvault.errors import HistvaultError, NamespaceError, Outage
from histvault.runtime import metrics
from histvault.runtime.limits import RateLimiter
from histvault.runtime.retries import retry_outages
from histvault.temporal.connection import Connection

WORKFLOW_SERVICE = "/temporal.api.workflowservice.v1.WorkflowService/"
OPERATOR_SERVICE = "/temporal.api.operatorservice.v1.OperatorService/"
_DEADLINE_SECONDS = 60
_STRIKES = 3
_NAMESPACE_CODES = (StatusCode.PERMISSION_DENIED, StatusCode.FAILED_PRECONDITION)


class RunGone(HistvaultError):
    """A run that Temporal does not have."""


class Refused(HistvaultError):
    """A request that Temporal will not answer, though it is up."""


class TooSlow(Refused):
    """A request that got no answer in time, while others did."""


class _NoAnswer(Outage):
    pass


class RunCall(NamedTuple):
    """What a request about one run is subject to."""

    slots: asyncio.Semaphore
    deadline_seconds: float
    others_are_answered: Callable[[], Awaitable[bool]]


class _Throttled(Outage):
    min_retry_seconds = 30


class Rpc:
    """A gRPC channel to Temporal, which retries calls and classifies their failures."""

    def __init__(self, connection: Connection) -> None:
        self.name = f"Temporal at {connection.address}"
        self._metadata = connection.metadata
        self._channel = connection.open_channel()
        self._method = cache(self._channel.unary_unary)

    async def close(self) -> None:
        await self._channel.close(None)

    async def call(
        self,
        method: str,
        request: Message,
        limiter: RateLimiter | None = None,
        run: RunCall | None = None,
    ) -> bytes:
        """Waits out throttling and outages.

        Temporal reports a busy workflow, a dead shard and some faults of a single run as outages.
        A request that keeps failing or hangs while others are answered is therefore Refused, so
        that it cannot hold up everything else.
        """
        strikes = 0

        async def attempt() -> bytes:
            nonlocal strikes
            if limiter:
                await limiter.acquire()
            try:
                if not run:
                    return await self.call_once(method, request)
                async with run.slots:
                    return await self.call_once(method, request, run.deadline_seconds)
            except _Throttled:
                metrics.THROTTLED.labels(getattr(request, "namespace", "")).inc()
                if limiter:
                    limiter.throttled()
                raise
            except Outage as outage:
                strikes = strikes + 1 if run and await run.others_are_answered() else 0
                if strikes and isinstance(outage, _NoAnswer):
                    raise TooSlow(str(outage)) from None
                if strikes == _STRIKES:
                    raise Refused(str(outage)) from None
                raise

        return await retry_outages(attempt)

    async def call_once(
        self, method: str, request: Message, deadline_seconds: float = _DEADLINE_SECONDS
    ) -> bytes:
        namespace: str = getattr(request, "namespace", "")
        metadata = self._metadata
        if metadata and namespace and namespace.isascii():
            # Temporal Cloud routes requests that carry an API key by this header.
            metadata = (*metadata, ("temporal-namespace", namespace))
        try:
            reply: bytes = await self._method(method)(
                request.SerializeToString(), timeout=deadline_seconds, metadata=metadata or None
            )
        except grpc.aio.AioRpcError as error:
            raise self._classify(error, namespace) from None
        return reply

    def _classify(self, error: grpc.aio.AioRpcError, namespace: str) -> HistvaultError:
        code, details = error.code(), error.details() or ""
        cause = f"{code.name}: {details[:500]}"
        trailers = dict(tuple(error.trailing_metadata() or ()))
        if b"NamespaceNotFoundFailure" in trailers.get("grpc-status-details-bin", b""):
            return NamespaceError(f"{self.name} has no namespace {namespace!r}.")
        if code in _NAMESPACE_CODES:
            return NamespaceError(f"{self.name} refused namespace {namespace!r}: {cause}")
        if code == StatusCode.NOT_FOUND:
            return RunGone(f"{self.name}: {cause}")
        too_large = code == StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details
        if too_large or code in (StatusCode.INVALID_ARGUMENT, StatusCode.UNIMPLEMENTED):
            return Refused(f"{self.name}: {cause}")
        # One workflow's lock is no reason to slow its whole namespace down.
        if code == StatusCode.RESOURCE_EXHAUSTED and "workflow is busy" not in details.lower():
            return _Throttled(self.name, cause)
        return (_NoAnswer if code == StatusCode.DEADLINE_EXCEEDED else Outage)(self.name, cause)

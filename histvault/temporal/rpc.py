"""One call to Temporal: its rate limit, its retries, and whose fault a failure is."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cache
from typing import NamedTuple

import grpc
from google.protobuf.message import Message
from grpc import StatusCode

from histvault.errors import BriefOutage, HistvaultError, NamespaceError, Outage, Refusal
from histvault.runtime import metrics, retries
from histvault.runtime.limits import RateLimiter
from histvault.runtime.logs import log
from histvault.runtime.retries import retry_outages
from histvault.runtime.tasks import cancel_all
from histvault.temporal.connection import Connection

WORKFLOW_SERVICE = "/temporal.api.workflowservice.v1.WorkflowService/"
OPERATOR_SERVICE = "/temporal.api.operatorservice.v1.OperatorService/"
_DEADLINE_SECONDS = 60
_STRIKES = 3
# A denial that nothing has repeated for so long is no longer in the way.
_DENIAL_SECONDS = 300
_NAMESPACE_HEADER = "temporal-namespace"
_LIST = f"{WORKFLOW_SERVICE}ListWorkflowExecutions"
_DENIALS = (StatusCode.PERMISSION_DENIED, StatusCode.UNAUTHENTICATED)
# Archiving does without every other call.
_NEEDED = (
    "DescribeNamespace",
    "ListWorkflowExecutions",
    "CountWorkflowExecutions",
    "DescribeWorkflowExecution",
    "GetWorkflowExecutionHistory",
)


class RunGone(HistvaultError):
    """A run that Temporal does not have."""


class Refused(HistvaultError):
    """A request that Temporal will not answer, though it is up."""


class TooSlow(Refused):
    """A request that got no answer in time, while others did."""


class ListFailed(HistvaultError):
    """A listing that keeps ending in INTERNAL, as when the server cannot decode one of its rows."""


class _NoAnswer(Outage):
    pass


class _Internal(BriefOutage):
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
        self._connection = connection
        self._channel = connection.open_channel()
        self._method = cache(self._channel.unary_unary)
        self._metadata = cache(self._metadata_for)
        self._closing: set[asyncio.Task[None]] = set()
        # By method and namespace, as `retries.denied` words them.
        self._denied: dict[tuple[str, str], str] = {}

    async def close(self) -> None:
        for what in self._denied.values():
            retries.denied.pop(what, None)
        await cancel_all(self._closing)
        await self._channel.close(None)

    def _metadata_for(self, namespace: str) -> tuple[tuple[str, str], ...]:
        """Temporal Cloud and proxies route by the namespace's header, so it goes exactly once."""
        headers = dict(self._connection.metadata)
        named = namespace or headers.get(_NAMESPACE_HEADER) or self._connection.namespace or ""
        headers.pop(_NAMESPACE_HEADER, None)
        if named and named.isascii() and named.isprintable():
            headers[_NAMESPACE_HEADER] = named
        return tuple(headers.items())

    def _renew(self) -> None:
        old, self._connection = self._connection, self._connection.renewed()
        if self._connection is old:
            return
        log.info("took up new credentials for Temporal")
        self._metadata.cache_clear()
        if self._connection.tls != old.tls:
            self._closing.add(task := asyncio.create_task(self._channel.close(_DEADLINE_SECONDS)))
            task.add_done_callback(self._closing.discard)
            self._channel = self._connection.open_channel()
            self._method = cache(self._channel.unary_unary)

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
            except _Internal as outage:
                if (strikes := strikes + 1) == _STRIKES:
                    raise ListFailed(str(outage)) from None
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
        used = self._connection
        try:
            reply: bytes = await self._method(method)(
                request.SerializeToString(),
                timeout=deadline_seconds,
                metadata=self._metadata(namespace),
            )
        except grpc.aio.AioRpcError as error:
            # An expired certificate shows only as a connection that fails.
            if error.code() in (*_DENIALS, StatusCode.UNAVAILABLE):
                self._renew()
                if self._connection is not used:
                    return await self.call_once(method, request, deadline_seconds)
            raise self._classify(error, method, namespace) from None
        if self._denied:
            retries.denied.pop(self._denied.pop((method, namespace), ""), None)
        return reply

    def _denial(self, code: StatusCode, method: str, namespace: str, cause: str) -> HistvaultError:
        name = method.rpartition("/")[2]
        action = f"{name} in namespace {namespace!r}" if namespace else name
        if code == StatusCode.UNAUTHENTICATED:
            return Refusal(self.name, f"it refused the credentials for {action}: {cause}")
        if code == StatusCode.PERMISSION_DENIED and name in _NEEDED:
            metrics.REFUSED.labels(self.name).inc()
            self._denied[method, namespace] = what = f"{self.name}: {action}"
            retries.denied[what] = time.monotonic() + _DENIAL_SECONDS
        return NamespaceError(f"{self.name} refused {action}: {cause}")

    def _classify(self, error: grpc.aio.AioRpcError, method: str, namespace: str) -> HistvaultError:
        code, details = error.code(), error.details() or ""
        cause = f"{code.name}: {details[:500]}"
        trailers = dict(tuple(error.trailing_metadata() or ()))
        if b"NamespaceNotFoundFailure" in trailers.get("grpc-status-details-bin", b""):
            return NamespaceError(f"{self.name} has no namespace {namespace!r}.")
        if code in (*_DENIALS, StatusCode.FAILED_PRECONDITION):
            return self._denial(code, method, namespace, cause)
        if code == StatusCode.INTERNAL and method == _LIST:
            return _Internal(self.name, cause)
        if code == StatusCode.NOT_FOUND:
            return RunGone(f"{self.name}: {cause}")
        too_large = code == StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details
        if too_large or code in (StatusCode.INVALID_ARGUMENT, StatusCode.UNIMPLEMENTED):
            return Refused(f"{self.name}: {cause}")
        # One workflow's lock is no reason to slow its whole namespace down.
        if code == StatusCode.RESOURCE_EXHAUSTED and "workflow is busy" not in details.lower():
            return _Throttled(self.name, cause)
        return (_NoAnswer if code == StatusCode.DEADLINE_EXCEEDED else Outage)(self.name, cause)

"""The few things that histvault asks Temporal."""

import asyncio
import time
import uuid
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

import temporalio.api.workflowservice.v1 as service
from google.protobuf.message import Message
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import NamespaceState
from temporalio.api.operatorservice.v1 import (
    ListSearchAttributesRequest,
    ListSearchAttributesResponse,
)
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from histvault.errors import HistvaultError, NamespaceError
from histvault.model.close_event import CloseEvent
from histvault.model.runs import DeclaredAttribute, Namespace, RunKey
from histvault.runtime.limits import RateLimiter
from histvault.settings import Settings
from histvault.temporal.connection import Connection
from histvault.temporal.enums import STATUS_OF_NUMBER, TYPE_OF_NUMBER
from histvault.temporal.facts import listed_in, pending_work
from histvault.temporal.rpc import (
    OPERATOR_SERVICE,
    WORKFLOW_SERVICE,
    Refused,
    Rpc,
    RunCall,
    RunGone,
    TooSlow,
)
from histvault.temporal.wire import parse, split_fields, to_datetime

PAGE_SIZE = 1000
# Temporal's own servers take as long to learn of a change to a namespace.
_DESCRIPTION_SECONDS = 2
_ATTRIBUTES_SECONDS = 60
# For an answer about a run, and for one that has been too slow before.
_USUAL_SECONDS, _PATIENT_SECONDS = 15.0, 90.0
_GET_HISTORY = f"{WORKFLOW_SERVICE}GetWorkflowExecutionHistory"
# Field numbers of GetWorkflowExecutionHistoryResponse, and of the DataBlob in its raw history.
_HISTORY, _RAW_HISTORY, _NEXT_PAGE_TOKEN, _BLOB_DATA = 1, 2, 3, 2


class _Described(NamedTuple):
    namespace: Namespace
    checked_at: float
    attributes_at: float


class Description(NamedTuple):
    """What histvault takes from Describe."""

    event: CloseEvent
    pending: bytes


class Temporal:
    """A client of Temporal. Its methods raise NamespaceError, Refused, Outage or RunGone.

    They take and give namespaces by their names in the archive.
    """

    def __init__(self, connection: Connection, settings: Settings) -> None:
        self.default_namespace = settings.archive_name(connection.namespace or "default")
        # Empty where the server will not say.
        self.cluster_id = ""
        self._settings = settings
        self._temporal_names = {name: own for own, name in settings.archive_as.items()}
        self._rpc = Rpc(connection)
        self._max_rps = self._history_rps = settings.max_rps
        self._history_limiters = defaultdict[str, RateLimiter](
            lambda: RateLimiter(self._history_rps)
        )
        self._visibility_limiters = defaultdict[str, RateLimiter](
            lambda: RateLimiter(settings.max_visibility_rps)
        )
        self._namespaces: dict[str, _Described] = {}
        self._namespace_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._server_version = ""
        # Twice what one namespace may use, so that its hanging requests leave room for others.
        self._slots = asyncio.Semaphore(2 * settings.concurrency)
        self._slow_runs = deque[RunKey](maxlen=100)

    async def __aenter__(self) -> Self:
        """Fails at once, with the cause, when the address or a credential is wrong."""
        try:
            request = service.GetSystemInfoRequest()
            reply = await self._rpc.call_once(f"{WORKFLOW_SERVICE}GetSystemInfo", request, 10)
        except HistvaultError:
            await self._rpc.close()
            raise
        self._server_version = service.GetSystemInfoResponse.FromString(reply).server_version
        with suppress(HistvaultError):
            method, asking = f"{WORKFLOW_SERVICE}GetClusterInfo", service.GetClusterInfoRequest()
            reply = await self._rpc.call_once(method, asking, 10)
            self.cluster_id = service.GetClusterInfoResponse.FromString(reply).cluster_id
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._rpc.close()

    def take_share(self, share: float) -> None:
        """Use only this part of `max_rps`, because other consumers use the rest."""
        self._history_rps = self._max_rps * share
        for limiter in self._history_limiters.values():
            limiter.per_second = self._history_rps

    async def namespace_names(self) -> list[str]:
        names: list[str] = []
        request = service.ListNamespacesRequest(page_size=100)
        while True:
            reply = await self._rpc.call(f"{WORKFLOW_SERVICE}ListNamespaces", request)
            page = service.ListNamespacesResponse.FromString(reply)
            names += [
                self._settings.archive_name(info.name)
                for info in (namespace.namespace_info for namespace in page.namespaces)
                if info.name != "temporal-system"
                and info.state != NamespaceState.NAMESPACE_STATE_DELETED
            ]
            if not page.next_page_token:
                return sorted(names)
            request.next_page_token = page.next_page_token

    def _named(self, name: str) -> str:
        if other := self._settings.archive_as.get(name):
            raise NamespaceError(
                f"This Temporal's namespace {name!r} is archived as {other!r}, so the archive's "
                f"{name!r} is another's."
            )
        return self._temporal_names.get(name, name)

    async def namespace(self, name: str) -> Namespace:
        """The very same object for a minute, unless its id or its retention changes."""
        async with self._namespace_locks[name]:
            known = self._namespaces.get(name)
            if not known or time.monotonic() - known.checked_at > _DESCRIPTION_SECONDS:
                known = self._namespaces[name] = await self._describe(name, known)
            return known.namespace

    async def _describe(self, name: str, known: _Described | None) -> _Described:
        own_name, asked_at = self._named(name), time.monotonic()
        request = service.DescribeNamespaceRequest(namespace=own_name)
        try:
            reply = await self._rpc.call(f"{WORKFLOW_SERVICE}DescribeNamespace", request)
        except (RunGone, Refused) as error:
            raise NamespaceError(f"Cannot describe namespace {own_name!r}: {error}") from None
        described = service.DescribeNamespaceResponse.FromString(reply)
        namespace_id = described.namespace_info.id
        retention = described.config.workflow_execution_retention_ttl.ToTimedelta() or None
        if (
            known
            and (known.namespace.id, known.namespace.retention) == (namespace_id, retention)
            and asked_at - known.attributes_at < _ATTRIBUTES_SECONDS
        ):
            return known._replace(checked_at=asked_at)
        attributes = await self._attributes(
            own_name, described.config.custom_search_attribute_aliases
        )
        namespace = Namespace(
            name,
            namespace_id,
            retention,
            self._server_version,
            attributes,
            self.cluster_id,
            "" if own_name == name else own_name,
        )
        return _Described(namespace, asked_at, asked_at)

    async def _attributes(
        self, namespace: str, aliases: Mapping[str, str]
    ) -> dict[str, DeclaredAttribute]:
        attributes = {}
        # Temporal Cloud refuses the operator service; untyped values are then judged by their form.
        with suppress(NamespaceError, Refused):
            listing = ListSearchAttributesRequest(namespace=namespace)
            reply = await self._rpc.call(f"{OPERATOR_SERVICE}ListSearchAttributes", listing)
            declared = ListSearchAttributesResponse.FromString(reply)
            attributes = {
                attribute: DeclaredAttribute(attribute, TYPE_OF_NUMBER[kind])
                for attribute, kind in {
                    **declared.system_attributes,
                    **declared.custom_attributes,
                }.items()
                if kind in TYPE_OF_NUMBER
            }
        for column, alias in aliases.items():
            if alias in attributes:
                attributes.setdefault(column, attributes[alias])
        return attributes

    async def list_runs(
        self, namespace: str, query: str, token: bytes = b""
    ) -> AsyncIterator[tuple[list[CloseEvent], bytes]]:
        """Pages of runs, newest first, each with the token of the next one."""
        request = service.ListWorkflowExecutionsRequest(
            namespace=self._named(namespace),
            query=query,
            page_size=PAGE_SIZE,
            next_page_token=token,
        )
        method, limiter = (
            f"{WORKFLOW_SERVICE}ListWorkflowExecutions",
            self._visibility_limiters[namespace],
        )
        while True:
            reply = await self._rpc.call(method, request, limiter)
            page = parse(service.ListWorkflowExecutionsResponse, reply)
            yield [_as_event(namespace, info) for info in page.executions], page.next_page_token
            if not page.next_page_token:
                return
            request.next_page_token = page.next_page_token

    async def count_runs(self, namespace: str, query: str) -> int:
        request = service.CountWorkflowExecutionsRequest(
            namespace=self._named(namespace), query=query
        )
        method = f"{WORKFLOW_SERVICE}CountWorkflowExecutions"
        reply = await self._rpc.call(method, request, self._visibility_limiters[namespace])
        return service.CountWorkflowExecutionsResponse.FromString(reply).count

    async def count_standalone_activities(self, namespace: str) -> int:
        """Those that have closed. A server without the feature has none."""
        request = service.CountActivityExecutionsRequest(
            namespace=self._named(namespace), query="ExecutionStatus != 'Running'"
        )
        method = f"{WORKFLOW_SERVICE}CountActivityExecutions"
        with suppress(Refused):
            reply = await self._rpc.call(method, request, self._visibility_limiters[namespace])
            return service.CountActivityExecutionsResponse.FromString(reply).count
        return 0

    async def describe(self, key: RunKey) -> CloseEvent:
        """The truth about a run, which has no status while open. No run id means the latest."""
        return (await self.description(key)).event

    async def description(self, key: RunKey) -> Description:
        request = service.DescribeWorkflowExecutionRequest(
            namespace=self._named(key.namespace), execution=_execution(key)
        )
        encoded = await self._ask_about(
            key, f"{WORKFLOW_SERVICE}DescribeWorkflowExecution", request
        )
        reply = parse(service.DescribeWorkflowExecutionResponse, encoded)
        event = _as_event(key.namespace, reply.workflow_execution_info)
        return Description(event, pending_work(reply))

    async def history(self, key: RunKey) -> bytes:
        """The server's own bytes of every page, joined into one History message."""
        request = self._history_request(key)
        parts: list[memoryview] = []
        while True:
            token = b""
            for field in split_fields(await self._ask_about(key, _GET_HISTORY, request)):
                if field.number == _HISTORY:
                    parts.append(field.content)
                elif field.number == _RAW_HISTORY:
                    blob = split_fields(field.content)
                    parts += [part.content for part in blob if part.number == _BLOB_DATA]
                elif field.number == _NEXT_PAGE_TOKEN:
                    token = bytes(field.content)
            if not token:
                return b"".join(parts)
            request.next_page_token = token

    def _history_request(self, key: RunKey) -> service.GetWorkflowExecutionHistoryRequest:
        return service.GetWorkflowExecutionHistoryRequest(
            namespace=self._named(key.namespace), execution=_execution(key), skip_archival=True
        )

    async def _ask_about(self, key: RunKey, method: str, request: Message) -> bytes:
        deadline = _PATIENT_SECONDS if key in self._slow_runs else _USUAL_SECONDS
        call = RunCall(self._slots, deadline, partial(self._others_are_answered, key))
        try:
            return await self._rpc.call(
                method, request, self._history_limiters[key.namespace], call
            )
        except TooSlow:
            self._slow_runs.append(key)
            raise

    async def _others_are_answered(self, key: RunKey) -> bool:
        """A made-up workflow lives on some other shard, and is cheap to miss."""
        request = self._history_request(
            RunKey(key.namespace, f"histvault-probe-{uuid.uuid4()}", str(uuid.uuid4()))
        )
        await self._history_limiters[key.namespace].acquire()
        try:
            await self._rpc.call_once(_GET_HISTORY, request, 10)
        except HistvaultError as error:
            return isinstance(error, RunGone)
        return True


def _execution(key: RunKey) -> WorkflowExecution:
    return WorkflowExecution(workflow_id=key.workflow_id, run_id=key.run_id)


def _as_event(namespace: str, info: WorkflowExecutionInfo) -> CloseEvent:
    execution, status = info.execution, STATUS_OF_NUMBER.get(info.status)
    return CloseEvent(
        namespace,
        execution.workflow_id,
        execution.run_id,
        info.type.name or None,
        status,
        to_datetime(info.close_time) if status else None,
        info.history_length or None,
        info.history_size_bytes or None,
        listed=listed_in(info),
    )

"""The calls that the archive answers. Each is a method named after its RPC."""

import temporalio.api.workflowservice.v1 as service
from google.protobuf.message import Message
from temporalio.api.enums.v1 import HistoryEventFilterType
from temporalio.api.operatorservice.v1 import (
    ListSearchAttributesRequest,
    ListSearchAttributesResponse,
)

from histvault.errors import BadInput, NotFound
from histvault.filters.fields import FIELDS, NEWEST_FIRST, STATUS, select
from histvault.filters.names import TEMPORALS
from histvault.filters.tree import Exists, Field, Not, all_of, is_in
from histvault.model.runs import Status
from histvault.retrieval.archive import Archive
from histvault.retrieval.searching import Search
from histvault.serving.gateway import messages
from histvault.serving.gateway.description import description
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.packs.pending import PendingWork
from histvault.temporal.enums import NUMBER_OF_TYPE
from histvault.temporal.wire import field_header

# Marks a page token as ours, so that paging never goes on at the live cluster.
TOKEN_PREFIX = b"histvault:"
# The UI chooses its features by this, and the answers here follow that release.
SERVER_VERSION = "1.31.0"
_EVENTS_PER_PAGE = 1000
# Below the 4 MiB that gRPC clients accept by default.
_BYTES_PER_PAGE = 3 * 1024 * 1024
_DIVISION = "TemporalNamespaceDivision"
_RESET_BASE = FIELDS["resetBaseRunId"]
_CLOSE_EVENT_ONLY = HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT
_HistoryRequest = (
    service.GetWorkflowExecutionHistoryRequest | service.GetWorkflowExecutionHistoryReverseRequest
)
_ListRequest = service.ListWorkflowExecutionsRequest | service.ListArchivedWorkflowExecutionsRequest


class NoSuchNamespace(NotFound):
    """A namespace that the archive does not have."""


def _token_text(token: bytes) -> str:
    if token and not (token.startswith(TOKEN_PREFIX) and token.isascii()):
        raise BadInput("The page token is not one of this server's.")
    return token.removeprefix(TOKEN_PREFIX).decode()


def _search(namespace: str, query: str) -> Search:
    # As in Temporal, its own system workflows are hidden unless the query asks for them.
    ordinary = None if _DIVISION in query else Not(Exists(Field(_DIVISION, "Keyword", True)))
    return Search(query, [namespace], also=ordinary)


class WorkflowService:
    """The part of Temporal's gRPC API that the archive answers, for one caller."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    async def GetSystemInfo(self, _: service.GetSystemInfoRequest) -> Message:
        reply = service.GetSystemInfoResponse(server_version=SERVER_VERSION)
        able = reply.capabilities
        able.count_group_by_execution_status = able.encoded_failure_attributes = True
        able.internal_error_differentiation = able.upsert_memo = able.sdk_metadata = True
        return reply

    async def GetClusterInfo(self, _: service.GetClusterInfoRequest) -> Message:
        return service.GetClusterInfoResponse(
            server_version=SERVER_VERSION,
            cluster_id="histvault",
            cluster_name="histvault",
            persistence_store="histvault",
            # The UI offers its full filter bar only for stores that it knows by name.
            visibility_store="elasticsearch",
        )

    async def ListNamespaces(self, _: service.ListNamespacesRequest) -> Message:
        known = await self._archive.namespaces()
        described = [messages.namespace_description(*each) for each in known.items()]
        return service.ListNamespacesResponse(namespaces=described)

    async def DescribeNamespace(self, request: service.DescribeNamespaceRequest) -> Message:
        known = await self._archive.namespaces([request.namespace] if request.namespace else None)
        for name, facts in known.items():
            if request.namespace or (request.id and facts.id == request.id):
                return messages.namespace_description(name, facts)
        raise NoSuchNamespace(f"Namespace {request.namespace or request.id} is not in the archive.")

    async def ListSearchAttributes(self, request: ListSearchAttributesRequest) -> Message:
        names = await self._archive.names([request.namespace] if request.namespace else None)
        reply = ListSearchAttributesResponse()
        for name, (field, *_) in names.all().items():
            is_system = name in TEMPORALS or name.startswith("Temporal")
            (reply.system_attributes if is_system else reply.custom_attributes)[name] = (
                NUMBER_OF_TYPE[field.type]
            )
        return reply

    async def ListWorkflowExecutions(
        self, request: service.ListWorkflowExecutionsRequest
    ) -> Message:
        return await self._list(request)

    async def ListArchivedWorkflowExecutions(
        self, request: service.ListArchivedWorkflowExecutionsRequest
    ) -> Message:
        return await self._list(request)

    async def _list(self, request: _ListRequest) -> Message:
        size = request.page_size if 0 < request.page_size < PAGE_SIZE else PAGE_SIZE
        search = _search(request.namespace, request.query)
        page = await self._archive.search(search, size, _token_text(request.next_page_token))
        # Both calls' replies have the same fields.
        reply = service.ListWorkflowExecutionsResponse()
        for record in page.runs:
            messages.fill_info(reply.executions.add(), record)
        if page.next_cursor:
            reply.next_page_token = TOKEN_PREFIX + page.next_cursor.encode()
        return reply

    async def CountWorkflowExecutions(
        self, request: service.CountWorkflowExecutionsRequest
    ) -> Message:
        counted = await self._archive.count(_search(request.namespace, request.query))
        reply = service.CountWorkflowExecutionsResponse(count=counted.count)
        for group in counted.groups or ():
            values = [
                Status(value).temporal_name if value and TEMPORALS.get(name) == STATUS else value
                for name, value in group.values.items()
            ]
            payloads = [messages.typed_payload(value, "Keyword") for value in values]
            reply.groups.add(group_values=payloads, count=group.count)
        return reply

    async def DescribeWorkflowExecution(
        self, request: service.DescribeWorkflowExecutionRequest
    ) -> Message:
        run = request.execution
        record, history = await self._archive.open_history(
            request.namespace, run.workflow_id, run.run_id
        )
        repo = self._archive.repo
        events = await history.compute(history.parsed)
        events.add_pending(await PendingWork(repo).of(record))
        # A run is often reset after it was archived, so only the new run can tell.
        where = all_of(
            select([record.namespace], record.workflow_id), is_in(_RESET_BASE, record.run_id)
        )
        resets = (await repo.catalog.search(where, NEWEST_FIRST, 1)).records
        reset_run_id = resets[0].run_id if resets else ""
        return await history.compute(lambda: description(record, events, reset_run_id))

    async def GetWorkflowExecutionHistory(
        self, request: service.GetWorkflowExecutionHistoryRequest
    ) -> bytes:
        return await self._history_page(
            request, only_last=request.history_event_filter_type == _CLOSE_EVENT_ONLY
        )

    async def GetWorkflowExecutionHistoryReverse(
        self, request: service.GetWorkflowExecutionHistoryReverseRequest
    ) -> bytes:
        return await self._history_page(request, backwards=True)

    async def _history_page(
        self, request: _HistoryRequest, *, only_last: bool = False, backwards: bool = False
    ) -> bytes:
        """Made of the stored bytes themselves."""
        # The token names its run, since "the latest run" can change between two pages.
        run_id, _, sent_text = _token_text(request.next_page_token).partition("/")
        if run_id and not (sent_text.isdecimal() and len(sent_text) < 10):
            raise BadInput("The page token is not one of this call's.")
        run, sent = request.execution, int(sent_text or 0)
        record, history = await self._archive.open_history(
            request.namespace, run.workflow_id, run_id or run.run_id
        )
        size = (
            request.maximum_page_size
            if 0 < request.maximum_page_size < _EVENTS_PER_PAGE
            else _EVENTS_PER_PAGE
        )
        is_small = (record.history_length or 0) <= size and len(history.data) <= _BYTES_PER_PAGE
        if is_small and not (sent or only_last or backwards):
            events = await history.compute(lambda: messages.with_valid_text(history.data))
            return field_header(1, len(events)) + events
        positions = await history.compute(lambda: history.select(last=1 if only_last else None))
        remaining = (positions[::-1] if backwards else positions)[sent:]
        page = next(history.chunks(remaining, size, _BYTES_PER_PAGE), range(0))
        events = await history.compute(lambda: messages.with_valid_text(history.encoded(page)))
        token = (
            f"{record.run_id}/{sent + len(page)}".encode() if len(page) < len(remaining) else b""
        )
        # In both calls' replies the history is field 1, and the token field 3.
        ending = field_header(3, len(TOKEN_PREFIX + token)) + TOKEN_PREFIX + token if token else b""
        return b"".join([field_header(1, len(events)), events, ending])

    async def DescribeTaskQueue(self, request: service.DescribeTaskQueueRequest) -> Message:
        """No worker polls an archive, but the UI loads no history until this succeeds."""
        self._archive.authorizer.narrow("task queue", [request.namespace])
        return service.DescribeTaskQueueResponse()

    async def ListSchedules(self, request: service.ListSchedulesRequest) -> Message:
        self._archive.authorizer.narrow("schedules", [request.namespace])
        return service.ListSchedulesResponse()

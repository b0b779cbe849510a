"""The archive laid under a live cluster: which of the two answers a call, or how both do."""

import copy
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import temporalio.api.workflowservice.v1 as service
from grpc import StatusCode
from grpc.aio import AioRpcError
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from histvault.errors import BadInput, Forbidden, HistvaultError, NotFound
from histvault.serving.gateway.workflow_service import TOKEN_PREFIX
from histvault.storage.catalogs.base import PAGE_SIZE

# Takes the name of a call and its request, and gives the encoded reply.
Ask = Callable[[str, Any], Awaitable[bytes]]
_Page = service.ListWorkflowExecutionsResponse
_Count = service.CountWorkflowExecutionsResponse
_LIST, _COUNT = "ListWorkflowExecutions", "CountWorkflowExecutions"
_READS_OF_A_RUN = (
    "DescribeWorkflowExecution",
    "GetWorkflowExecutionHistory",
    "GetWorkflowExecutionHistoryReverse",
)
# With archival reads enabled, a deleted run's history is INVALID_ARGUMENT, or the error of an
# archiver that does not have it.
_RUN_MAY_BE_ARCHIVED = (StatusCode.INVALID_ARGUMENT, StatusCode.INTERNAL, StatusCode.UNKNOWN)
# What the UI asks before it shows any page.
_FRAME_OF_THE_UI = (
    "GetSystemInfo",
    "GetClusterInfo",
    "ListNamespaces",
    "DescribeNamespace",
    "ListSearchAttributes",
    "DescribeTaskQueue",
)
_NEED_A_LIVE_RUN = ("ResetWorkflowExecution", "QueryWorkflow", "DeleteWorkflowExecution")
# The UI's queries for a link without a run id, and for its Relationships tab.
_BY_WORKFLOW_ID = re.compile(r'WorkflowId ?= ?"(?:[^"\\]|\\.)*"')
_RELATIVES = re.compile(r'(Parent|Root)WorkflowId = "(?:[^"\\]|\\.)*" AND \1RunId = "[\w-]+"')


class Overlay:
    """One caller's view of both. Whatever the cluster denies stays denied."""

    def __init__(self, live: Ask, archive: Ask) -> None:
        self._live, self._archive = live, archive

    async def call(self, name: str, request: Any, archive_can_answer: bool) -> bytes:
        is_our_page = getattr(request, "next_page_token", b"").startswith(TOKEN_PREFIX)
        is_for_relatives = name in (_LIST, _COUNT) and _RELATIVES.fullmatch(request.query)
        is_ours = is_our_page or name == "ListArchivedWorkflowExecutions"
        if archive_can_answer and is_ours and not is_for_relatives:
            return await self._archive(name, request)
        try:
            if is_for_relatives:
                return await (self._relatives if name == _LIST else self._count_relatives)(request)
            reply = await self._live(name, request)
        except AioRpcError as error:
            with suppress(NotFound, BadInput):
                if archive_can_answer and await self._may_stand_in(name, request, error):
                    return await self._archive(name, request)
            if name in _NEED_A_LIVE_RUN and error.code() == StatusCode.NOT_FOUND:
                await self._explain_if_archived(name, request)
            raise
        # The live cluster must stay usable whatever becomes of the archive.
        with suppress(HistvaultError):
            if name == "ListNamespaces":
                return await self._with_deleted_namespaces(request, reply)
            is_lookup = name == _LIST and _BY_WORKFLOW_ID.fullmatch(request.query)
            if is_lookup and not (request.next_page_token or _Page.FromString(reply).executions):
                return await self._archive(name, request)
        return reply

    async def _may_stand_in(self, name: str, request: Any, error: AioRpcError) -> bool:
        code = error.code()
        if name in _READS_OF_A_RUN:
            # Without a run id, only the cluster knows whether there is a later run.
            is_exact = bool(request.execution.run_id)
            may_be_archived = code in (*_RUN_MAY_BE_ARCHIVED, StatusCode.UNAVAILABLE)
            return code == StatusCode.NOT_FOUND or (is_exact and may_be_archived)
        if code == StatusCode.UNAVAILABLE:
            return name in _FRAME_OF_THE_UI
        if code == StatusCode.NOT_FOUND and name != "DescribeNamespace":
            # For these calls it is the namespace that is gone. This raises if we lack it too.
            describing = service.DescribeNamespaceRequest(
                namespace=getattr(request, "namespace", "")
            )
            await self._archive("DescribeNamespace", describing)
        return code == StatusCode.NOT_FOUND

    async def _explain_if_archived(self, name: str, request: Any) -> None:
        run = request.execution if name == "QueryWorkflow" else request.workflow_execution
        describing = service.DescribeWorkflowExecutionRequest(
            namespace=request.namespace, execution=run
        )
        try:
            await self._archive("DescribeWorkflowExecution", describing)
        except HistvaultError:
            return
        raise NotFound(
            f"Temporal has deleted this run of workflow {run.workflow_id!r}. It is only in the "
            f"archive, which is read-only and has no {name}."
        )

    async def _with_deleted_namespaces(self, request: Any, encoded: bytes) -> bytes:
        reply = service.ListNamespacesResponse.FromString(encoded)
        if reply.next_page_token:
            return encoded
        listed = {each.namespace_info.name for each in reply.namespaces}
        ours = await self._archive("ListNamespaces", service.ListNamespacesRequest())
        for each in service.ListNamespacesResponse.FromString(ours).namespaces:
            name = each.namespace_info.name
            if name not in listed and not (request.next_page_token and await self._is_live(name)):
                reply.namespaces.append(each)
        return reply.SerializeToString()

    async def _is_live(self, namespace: str) -> bool:
        try:
            describing = service.DescribeNamespaceRequest(namespace=namespace)
            await self._live("DescribeNamespace", describing)
        except AioRpcError as error:
            return error.code() != StatusCode.NOT_FOUND
        return True

    async def _relatives(self, request: service.ListWorkflowExecutionsRequest) -> bytes:
        """The cluster's pages, and then those of the runs that only the archive has."""
        reply, token = _Page(), request.next_page_token
        if not token.startswith(TOKEN_PREFIX):
            reply, token = _Page.FromString(await self._live(_LIST, request)), b""
        if not reply.next_page_token:
            rest = copy.copy(request)
            rest.next_page_token = token
            rest.page_size = (request.page_size or PAGE_SIZE) - len(reply.executions)
            if rest.page_size > 0:
                runs, reply.next_page_token = await self._deleted_runs(rest)
                reply.executions.extend(runs)
            else:
                reply.next_page_token = TOKEN_PREFIX
        return reply.SerializeToString()

    async def _count_relatives(self, request: service.CountWorkflowExecutionsRequest) -> bytes:
        reply = _Count.FromString(await self._live(_COUNT, request))
        listing = service.ListWorkflowExecutionsRequest(
            namespace=request.namespace, query=request.query, next_page_token=TOKEN_PREFIX
        )
        while listing.next_page_token:
            runs, listing.next_page_token = await self._deleted_runs(listing)
            reply.count += len(runs)
        return reply.SerializeToString()

    async def _deleted_runs(
        self, request: service.ListWorkflowExecutionsRequest
    ) -> tuple[list[WorkflowExecutionInfo], bytes]:
        """One page of the archive's, less the runs that the cluster lists itself."""
        page = _Page()
        with suppress(NotFound, Forbidden):
            page = _Page.FromString(await self._archive(_LIST, request))
        runs = {each.execution.run_id: each for each in page.executions}
        # An imported run's id could be any text, and then it is not the cluster's.
        ids = ", ".join(f"'{each}'" for each in runs if re.fullmatch(r"[\w-]+", each))
        asking = service.ListWorkflowExecutionsRequest(
            namespace=request.namespace, query=f"RunId IN ({ids})", page_size=PAGE_SIZE
        )
        while ids:
            live = _Page.FromString(await self._live(_LIST, asking))
            for each in live.executions:
                runs.pop(each.execution.run_id, None)
            if not live.next_page_token:
                break
            asking.next_page_token = live.next_page_token
        return list(runs.values()), page.next_page_token

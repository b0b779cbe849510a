"""Routing each gRPC call: to the archive, to the live cluster, or to the one and then the other."""

from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
import temporalio.api.operatorservice.v1 as operator_service
import temporalio.api.workflowservice.v1 as service
from google.protobuf import any_pb2
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode
from temporalio.api.common.v1 import GrpcStatus
from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure

from histvault import errors
from histvault.errors import BadInput, HistvaultError, NotFound
from histvault.serving.auth import Caller
from histvault.serving.context import ServerContext
from histvault.serving.gateway.messages import enable_archival
from histvault.serving.gateway.overlay import Overlay
from histvault.serving.gateway.workflow_service import (
    NoSuchNamespace,
    WorkflowService,
)
from histvault.serving.peers import Address
from histvault.temporal.rpc import OPERATOR_SERVICE, WORKFLOW_SERVICE

_MESSAGES_OF_SERVICE = {WORKFLOW_SERVICE: service, OPERATOR_SERVICE: operator_service}
_HEALTH_CHECK, _SERVING = "/grpc.health.v1.Health/Check", b"\x08\x01"
_CODE_OF_ERROR = {
    BadInput: StatusCode.INVALID_ARGUMENT,
    NotFound: StatusCode.NOT_FOUND,
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
    errors.Forbidden: StatusCode.PERMISSION_DENIED,
    errors.Damaged: StatusCode.DATA_LOSS,
    errors.CatalogIncomplete: StatusCode.UNAVAILABLE,
    errors.ServiceError: StatusCode.UNAVAILABLE,
    errors.CatalogLost: StatusCode.UNAVAILABLE,
}
_NEED_OF_VERB = dict.fromkeys(
    ("Get", "List", "Describe", "Count", "Query", "Scan", "Fetch"), "read"
)
_NEED_OF_VERB |= dict.fromkeys(("Poll", "Respond", "Record", "Shutdown"), "work")
_ABOUT_THE_SERVER = ("GetSystemInfo", "GetClusterInfo")


class Router(grpc.GenericRpcHandler):
    """The handler of every gRPC call, which passes it to the archive or to the live cluster."""

    def __init__(self, context: ServerContext, upstream: grpc.aio.Channel | None) -> None:
        self._context, self._upstream = context, upstream
        # Known once the server listens.
        self.port = 0

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        async def handle(request: bytes, rpc: Any) -> bytes:
            try:
                return await self._route(handler_call_details.method, request, rpc)
            except HistvaultError as error:
                kinds = (code for kind, code in _CODE_OF_ERROR.items() if isinstance(error, kind))
                code = next(kinds, StatusCode.FAILED_PRECONDITION)
                await rpc.abort(code, str(error)[:1000], _details(code, error))
            except grpc.aio.AioRpcError as error:
                await rpc.abort(
                    error.code(), error.details(), tuple(error.trailing_metadata() or ())
                )
            raise AssertionError("abort raises")

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _route(self, path: str, encoded: bytes, rpc: Any) -> bytes:
        if path == _HEALTH_CHECK:
            return _SERVING
        self._context.authenticator.require_own_account(*self._ends_of(rpc.peer()), "grpc")
        metadata = tuple(rpc.invocation_metadata())
        name = path.rpartition("/")[2]
        caller = await self._context.authenticator.admit(
            dict(metadata).get("authorization"), "grpc", name
        )
        request = _parse_request(path, encoded)
        is_answered_here = (
            request is not None and name[:1].isupper() and hasattr(WorkflowService, name)
        )
        answer = partial(self._answer, caller=caller)
        if self._upstream and request is None:
            return await self._forward(path, encoded, None, caller, rpc)
        if self._upstream and request is not None:

            async def forward(method: str, asked: Message) -> bytes:
                if asked is request:
                    return await self._forward(path, encoded, request, caller, rpc)
                encoding = asked.SerializeToString()
                return await self._forward(WORKFLOW_SERVICE + method, encoding, asked, caller, rpc)

            return await Overlay(forward, answer).call(name, request, is_answered_here)
        if not is_answered_here:
            # PERMISSION_DENIED would send the UI to its login page.
            await rpc.abort(
                StatusCode.UNIMPLEMENTED, f"The archive is read-only and has no {name}."
            )
        return await answer(name, request)

    def _ends_of(self, peer: str) -> tuple[Address, Address]:
        """From gRPC's name for a peer, such as ipv6:%5B::1%5D:50000."""
        host, _, port = unquote(peer).partition(":")[2].rpartition(":")
        host, own = host.strip("[]"), self._context.settings.host
        return (host, int(port)), (host if own.lower() == "localhost" else own, self.port)

    async def _answer(self, name: str, request: Message | None, caller: Caller) -> bytes:
        reply = await getattr(WorkflowService(self._context.archive_for(caller)), name)(request)
        return reply if isinstance(reply, bytes) else bytes(reply.SerializeToString())

    async def _forward(
        self, path: str, encoded: bytes, request: Message | None, caller: Caller, rpc: Any
    ) -> bytes:
        name, visible = path.rpartition("/")[2], None
        # The cluster judges the caller's credentials itself. This keeps one that does not safe.
        if not self._context.authenticator.is_open and name not in _ABOUT_THE_SERVER:
            need = next(
                (need for verb, need in _NEED_OF_VERB.items() if name.startswith(verb)), "write"
            )
            namespace = getattr(request, "namespace", "") or "temporal-system"
            if need != "read" and ("Operator" in path or name.endswith("Namespace")):
                need = "administer"
            visible = caller.narrow(
                f"upstream {name}",
                None if name == "ListNamespaces" else [namespace],
                need=need,
            )
        assert self._upstream
        own = ("user-agent", "grpc-", ":")
        metadata = tuple(pair for pair in rpc.invocation_metadata() if not pair[0].startswith(own))
        method: Any = self._upstream.unary_unary(path)
        reply: bytes = await method(encoded, metadata=metadata, timeout=rpc.time_remaining())
        if name == "DescribeNamespace":
            enable_archival(described := service.DescribeNamespaceResponse.FromString(reply))
            return described.SerializeToString()
        if name == "ListNamespaces":
            listed = service.ListNamespacesResponse.FromString(reply)
            shown = [
                each
                for each in listed.namespaces
                if visible is None or each.namespace_info.name in visible
            ]
            for each in shown:
                enable_archival(each)
            return type(listed)(
                namespaces=shown, next_page_token=listed.next_page_token
            ).SerializeToString()
        return reply


def _parse_request(path: str, encoded: bytes) -> Message | None:
    """None for a call that this release of Temporal's API does not have."""
    method = path.rpartition("/")[2]
    kind = getattr(_MESSAGES_OF_SERVICE.get(path.removesuffix(method)), f"{method}Request", None)
    try:
        request: Message | None = kind and kind.FromString(encoded)
    except DecodeError as error:
        raise BadInput(f"The request cannot be parsed: {error}") from None
    return request


def _details(code: StatusCode, error: HistvaultError) -> tuple[tuple[str, bytes], ...]:
    """Clients tell a missing namespace from a missing run by this detail."""
    if not isinstance(error, NoSuchNamespace):
        return ()
    detail = any_pb2.Any()
    detail.Pack(NamespaceNotFoundFailure())
    status = GrpcStatus(code=code.value[0], message=str(error)[:1000], details=[detail])
    return (("grpc-status-details-bin", status.SerializeToString()),)

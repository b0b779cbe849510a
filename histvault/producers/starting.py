"""The only requests with which histvault changes anything in Temporal: start, reset and import."""

from functools import cache
from typing import Any, Self

import temporalio.api.workflowservice.v1 as service
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from more_itertools import constrained_batches
from temporalio.api.common.v1 import DataBlob, WorkflowExecution
from temporalio.api.enums.v1 import EncodingType, WorkflowIdConflictPolicy, WorkflowIdReusePolicy
from temporalio.api.history.v1 import History, HistoryEvent

from histvault.enrich.resuming import CannotResume, batches_of
from histvault.errors import NamespaceError
from histvault.model.runs import RunKey
from histvault.temporal.connection import Connection
from histvault.temporal.rpc import WORKFLOW_SERVICE, Refused, Rpc

_IMPORT = "/temporal.server.api.adminservice.v1.AdminService/ImportWorkflowExecution"
_IMPORT_BYTES = 2 * 1024 * 1024
_COPIED = (
    "workflow_type",
    "input",
    "workflow_execution_timeout",
    "workflow_run_timeout",
    "workflow_task_timeout",
    "retry_policy",
    "memo",
    "header",
    "priority",
    "last_completion_result",
)
# Temporal and its SDKs set these themselves. They would be untrue of a new run.
_SYSTEM_ATTRIBUTES = ("BuildIds", "BinaryChecksums", "BatcherUser", "BatcherNamespace")


class Starter:
    """A client of Temporal that makes runs. Its keys have Temporal's own names of namespaces."""

    def __init__(self, connection: Connection) -> None:
        self._rpc = Rpc(connection)
        self._versions: dict[str, int] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._rpc.close()

    async def start(
        self,
        origin: RunKey,
        first: HistoryEvent,
        request_id: str,
        label: str,
        *,
        even_if_done: bool,
    ) -> str:
        """Returns the new run's id. Temporal refuses it if the workflow id is open."""
        started = first.workflow_execution_started_event_attributes
        request = service.StartWorkflowExecutionRequest(
            namespace=origin.namespace,
            workflow_id=origin.workflow_id,
            identity=label,
            request_id=request_id,
            workflow_id_conflict_policy=WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_FAIL,
            workflow_id_reuse_policy=WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE
            if even_if_done
            else WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE_FAILED_ONLY,
        )
        request.task_queue.name = started.task_queue.name
        for name in _COPIED:
            if started.HasField(name):  # type: ignore[arg-type]
                getattr(request, name).CopyFrom(getattr(started, name))
        for name, value in started.search_attributes.indexed_fields.items():
            if not (name.startswith("Temporal") or name in _SYSTEM_ATTRIBUTES):
                request.search_attributes.indexed_fields[name].CopyFrom(value)
        if first.HasField("user_metadata"):
            request.user_metadata.CopyFrom(first.user_metadata)
        link = request.links.add().workflow_event
        link.namespace, link.workflow_id, link.run_id = origin
        link.event_ref.event_id, link.event_ref.event_type = first.event_id, first.event_type
        reply = await self._rpc.call(f"{WORKFLOW_SERVICE}StartWorkflowExecution", request)
        return service.StartWorkflowExecutionResponse.FromString(reply).run_id

    async def reset(self, origin: RunKey, point: int, request_id: str, label: str) -> str:
        """For a run that Temporal still has."""
        request = service.ResetWorkflowExecutionRequest(
            namespace=origin.namespace,
            workflow_execution=_execution(origin),
            reason=label,
            workflow_task_finish_event_id=point,
            request_id=request_id,
        )
        reply = await self._rpc.call(f"{WORKFLOW_SERVICE}ResetWorkflowExecution", request)
        return service.ResetWorkflowExecutionResponse.FromString(reply).run_id

    async def require_import(self, key: RunKey) -> None:
        """Asks with no events, which a cluster that can import refuses as an invalid argument."""
        if key.namespace in self._versions:
            return
        try:
            await self._rpc.call(_IMPORT, _import_request(key))
        except (Refused, NamespaceError) as error:
            if "INVALID_ARGUMENT" not in str(error):
                raise CannotResume(
                    "Temporal has deleted it, and does not let histvault import it. That needs "
                    "the admin service of a self-hosted cluster with "
                    f"clusterMetadata.enableGlobalNamespace. {error}".removesuffix(".")
                ) from None
        asking = service.DescribeNamespaceRequest(namespace=key.namespace)
        reply = await self._rpc.call(f"{WORKFLOW_SERVICE}DescribeNamespace", asking)
        described = service.DescribeNamespaceResponse.FromString(reply)
        if len(described.replication_config.clusters) > 1:
            raise CannotResume("its namespace is replicated, and an imported run would not be")
        self._versions[key.namespace] = described.failover_version

    async def import_open_run(self, key: RunKey, events: list[HistoryEvent]) -> None:
        """Nothing shows in Temporal until the last call, which commits."""
        await self.require_import(key)
        version, token = self._versions[key.namespace], b""
        for event in events:
            event.version = version
        blobs = (
            DataBlob(
                encoding_type=EncodingType.ENCODING_TYPE_PROTO3,
                data=History(events=batch).SerializeToString(),
            ).SerializeToString()
            for batch in batches_of(events)
        )
        for some in (*constrained_batches(blobs, _IMPORT_BYTES, strict=False), ()):
            request = _import_request(key)
            request.history_batches.extend(some)
            request.version_history.items.add(event_id=len(events), version=version)
            request.token = token
            token = _admin_type("Reply").FromString(await self._rpc.call(_IMPORT, request)).token


def _execution(key: RunKey) -> WorkflowExecution:
    return WorkflowExecution(workflow_id=key.workflow_id, run_id=key.run_id)


def _import_request(key: RunKey) -> Any:
    execution = _execution(key).SerializeToString()
    # The server panics at a request without a version history.
    return _admin_type("Request")(namespace=key.namespace, execution=execution, version_history={})


@cache
def _admin_type(name: str) -> Any:
    """The SDK does not have the admin service's messages."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="admin.proto", syntax="proto3")
    item = file.message_type.add(name="Item").field
    item.add(name="event_id", number=1, type=field.TYPE_INT64)
    item.add(name="version", number=2, type=field.TYPE_INT64)
    versions = file.message_type.add(name="Versions").field
    versions.add(name="items", number=2, type_name=".Item", label=field.LABEL_REPEATED)
    request = file.message_type.add(name="Request").field
    request.add(name="namespace", number=1, type=field.TYPE_STRING)
    request.add(name="execution", number=2, type=field.TYPE_BYTES)
    request.add(name="history_batches", number=3, type=field.TYPE_BYTES, label=field.LABEL_REPEATED)
    request.add(name="version_history", number=4, type_name=".Versions")
    request.add(name="token", number=5, type=field.TYPE_BYTES)
    file.message_type.add(name="Reply").field.add(name="token", number=1, type=field.TYPE_BYTES)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))

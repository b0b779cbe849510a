"""Records and histories as the messages that Temporal would send."""

from contextlib import suppress
from typing import Any

import msgspec
import temporalio.api.workflowservice.v1 as service
from google.protobuf.message import DecodeError, EncodeError
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import ArchivalState, NamespaceState
from temporalio.api.history.v1 import History
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from histvault.model.record import Record
from histvault.storage.metadata import KnownNamespace
from histvault.temporal.enums import NUMBER_OF_STATUS
from histvault.temporal.wire import parse, set_time

_ARCHIVAL_URI = "histvault://archive"


def typed_payload(value: Any, kind: str) -> Payload:
    metadata = {"encoding": b"json/plain", "type": kind.encode()}
    return Payload(metadata=metadata, data=msgspec.json.encode(value))


def fill_info(info: WorkflowExecutionInfo, record: Record) -> None:
    """Everything but the memo, which is not in the catalog."""
    info.execution.workflow_id, info.execution.run_id = record.workflow_id, record.run_id
    info.type.name, info.task_queue = record.workflow_type or "", record.task_queue or ""
    if record.status:
        info.status = NUMBER_OF_STATUS[record.status]
    for name in ("start_time", "execution_time", "close_time"):
        if time := getattr(record, name):
            set_time(getattr(info, name), time)
    duration = info.execution_duration
    duration.seconds, duration.nanos = divmod(record.duration_nanos or 0, 1_000_000_000)
    info.history_length = record.history_length or 0
    info.history_size_bytes = record.history_size_bytes or 0
    for link, workflow_id, run_id in (
        (info.parent_execution, record.parent_workflow_id, record.parent_run_id),
        (info.root_execution, record.root_workflow_id, record.root_run_id),
    ):
        if workflow_id:
            link.workflow_id, link.run_id = workflow_id, run_id or ""
    info.first_run_id = record.first_run_id or ""
    for name, kind in record.search_attribute_types.items():
        info.search_attributes.indexed_fields[name].CopyFrom(
            typed_payload(record.search_attributes[name], kind)
        )


def with_valid_text(history: bytes) -> bytes:
    """Go's protobuf refuses text that is not UTF-8, which old servers stored, so it gets U+FFFD."""
    try:
        History.FromString(history)
    except DecodeError:
        with suppress(DecodeError, EncodeError):
            return parse(History, history).SerializeToString()
    return history


def namespace_description(name: str, known: KnownNamespace) -> service.DescribeNamespaceResponse:
    reply = service.DescribeNamespaceResponse()
    info = reply.namespace_info
    info.name, info.id, info.state = name, known.id, NamespaceState.NAMESPACE_STATE_REGISTERED
    info.description = "Archived by histvault; read-only."
    reply.config.workflow_execution_retention_ttl.FromSeconds(int(known.retention_seconds or 0))
    reply.replication_config.active_cluster_name = "histvault"
    reply.replication_config.clusters.add(cluster_name="histvault")
    enable_archival(reply)
    return reply


def enable_archival(namespace: service.DescribeNamespaceResponse) -> None:
    """The UI shows its Archival page only when both states are enabled."""
    config = namespace.config
    config.history_archival_state = config.visibility_archival_state = (
        ArchivalState.ARCHIVAL_STATE_ENABLED
    )
    config.history_archival_uri = config.history_archival_uri or _ARCHIVAL_URI
    config.visibility_archival_uri = config.visibility_archival_uri or _ARCHIVAL_URI

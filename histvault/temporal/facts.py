"""What Temporal knows of a closed run beside its history, and forgets at retention."""

import msgspec
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse

from histvault.model.close_event import MAX_MESSAGE_BYTES
from histvault.model.listing import LISTED_TYPES, Listed

MAX_PENDING_BYTES = 256 * 1024
# A reply that is not empty, and so can be told from one that was never asked for.
NOTHING_PENDING = DescribeWorkflowExecutionResponse(
    workflow_execution_info=WorkflowExecutionInfo()
).SerializeToString()
_decode_value = msgspec.json.Decoder(int | str | list[str]).decode


def listed_in(info: WorkflowExecutionInfo) -> Listed | None:
    """None if they would not fit into a close event, which Temporal's own limits rule out."""
    listed, size, fields = {}, 0, info.search_attributes.indexed_fields
    for name in fields:
        if name in LISTED_TYPES:
            size += len(data := fields[name].data)
            try:
                listed[name] = _decode_value(data)
            except (ValueError, msgspec.DecodeError):
                continue
    return listed if size <= MAX_MESSAGE_BYTES // 4 else None


def pending_work(reply: DescribeWorkflowExecutionResponse) -> bytes:
    """The reply with nothing but its pending work, or nothing if there is none."""
    kept = DescribeWorkflowExecutionResponse()
    kept.CopyFrom(reply)
    kept.DiscardUnknownFields()
    for field, _ in kept.ListFields():
        if not field.name.startswith("pending_"):
            kept.ClearField(field.name)  # type: ignore[arg-type]
    excess = kept.ByteSize() - MAX_PENDING_BYTES
    heartbeats = [activity.heartbeat_details for activity in kept.pending_activities]
    for details in sorted(heartbeats, key=lambda each: -each.ByteSize()):
        if excess <= 0 or (size := details.ByteSize()) < 200:
            break
        details.Clear()
        notice = msgspec.json.encode(f"[histvault left out {size:,} bytes of heartbeat details]")
        details.payloads.add(metadata={"encoding": b"json/plain"}, data=notice)
        excess -= size - details.ByteSize()
    return kept.SerializeToString()

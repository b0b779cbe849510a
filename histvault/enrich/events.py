"""A history's events, indexed by type, and the outline that says whether it is whole."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2
from google.protobuf.message import DecodeError
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import History, HistoryEvent

from histvault.model.runs import Status
from histvault.temporal.wire import parse, to_datetime

if TYPE_CHECKING:
    from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse


def event_type(name: str) -> int:
    return EventType.Value(f"EVENT_TYPE_{name}")


CLOSING_STATUS = {event_type(f"WORKFLOW_EXECUTION_{status}"): status for status in Status}
_ATTRIBUTES_OF_TYPE = {
    number: f"{name.removeprefix('EVENT_TYPE_').lower()}_event_attributes"
    for name, number in EventType.items()
}


_WORK = [
    (
        event_type(f"{kind}_SCHEDULED"),
        [event_type(f"{kind}_{end}") for end in ("COMPLETED", "FAILED", "TIMED_OUT", "CANCELED")],
    )
    for kind in ("ACTIVITY_TASK", "NEXUS_OPERATION")
]


class Outline(NamedTuple):
    """What can be told of a history without reading any event's attributes."""

    length: int = 0
    # Event ids run from 1 to `length` without a gap, and the last event closes the run.
    whole: bool = False
    status: Status | None = None
    last_event_time: datetime | None = None
    failover_version: int = 0


def _outline(events: Sequence[HistoryEvent]) -> Outline:
    if not events:
        return Outline()
    last = events[-1]
    status = CLOSING_STATUS.get(last.event_type)
    gapless = [event.event_id for event in events] == list(range(1, len(events) + 1))
    time = to_datetime(last.event_time)
    return Outline(len(events), gapless and status is not None, status, time, last.version)


class Events:
    """A parsed history. Making one raises DecodeError when the bytes are not a history."""

    def __init__(self, history: bytes) -> None:
        self.data = history
        self.all = list(parse(History, history).events)
        self.outline = _outline(self.all)
        self.by_type = by_type = defaultdict[int, list[HistoryEvent]](list)
        for event in self.all:
            by_type[event.event_type].append(event)
        # What Describe said of the work that was pending at the close, if that was kept.
        self.pending: DescribeWorkflowExecutionResponse | None = None

    def add_pending(self, pending: bytes) -> None:
        if pending:
            # It loads gRPC, which a reader of ordinary runs does without.
            from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse

            self.pending = parse(DescribeWorkflowExecutionResponse, pending)

    @property
    def may_have_pending_work(self) -> bool:
        """Of the kinds whose progress leaves no event: attempts of activities and other tasks."""
        return self.outline.status in (Status.TERMINATED, Status.TIMED_OUT) or self.has_open_work

    @property
    def has_open_work(self) -> bool:
        """An activity or a Nexus operation has no event that ends it."""
        count = self.by_type.get
        for opening, endings in _WORK:
            if (opened := count(opening)) and len(opened) > sum(len(count(e, ())) for e in endings):
                return True
        return False

    @property
    def has_start(self) -> bool:
        attributes = "workflow_execution_started_event_attributes"
        return bool(self.all) and self.all[0].WhichOneof("attributes") == attributes


def attributes_of(event: HistoryEvent) -> Any:
    """Those of its type, which are empty if a saved file left them out."""
    return getattr(event, _ATTRIBUTES_OF_TYPE.get(event.event_type, ""), None)


def nanos_of(event: HistoryEvent) -> int:
    time = event.event_time
    return time.seconds * 1_000_000_000 + time.nanos


def enum_name(enum: Any, number: int) -> str:
    """As the `temporal` CLI prints it: "MaximumAttemptsReached"."""
    values = enum.DESCRIPTOR.values_by_number
    if number not in values:
        return str(number)
    name: str = values[number].name.removeprefix(values[0].name.removesuffix("UNSPECIFIED"))
    return name.title().replace("_", "")


@cache
def type_name(number: int) -> str:
    """Of an event."""
    return enum_name(EventType, number)


def ids_and_types(history: bytes) -> tuple[Sequence[int], Sequence[int]]:
    events = list(_thin_history().FromString(history).events)
    return array("q", [e.event_id for e in events]), array("i", [e.event_type for e in events])


def read_outline(history: bytes) -> Outline:
    """Reads no event's attributes, so it works on a history that cannot be parsed."""
    try:
        return _outline(_thin_history().FromString(history).events)
    except (DecodeError, OverflowError):
        return Outline()


@cache
def _thin_history() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    file = descriptor_pb2.FileDescriptorProto(
        name="thin.proto", syntax="proto3", dependency=[timestamp_pb2.DESCRIPTOR.name]
    )
    event = file.message_type.add(name="Event").field
    event.add(name="event_id", number=1, type=field.TYPE_INT64)
    event.add(name="event_time", number=2, type_name=".google.protobuf.Timestamp")
    event.add(name="event_type", number=3, type=field.TYPE_INT32)
    event.add(name="version", number=4, type=field.TYPE_INT64)
    history = file.message_type.add(name="History").field
    history.add(name="events", number=1, type_name=".Event", label=field.LABEL_REPEATED)
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("History"))

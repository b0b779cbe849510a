"""The close event: a run's key and some hints. Anyone may publish one."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec

from histvault.errors import BadInput
from histvault.model.listing import Listed, listed_among
from histvault.model.record import Record
from histvault.model.runs import MAX_ID_CHARACTERS, Json, RunKey, Status, canonical_run_id

MAX_MESSAGE_BYTES = 64 * 1024

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_CHARACTERS)]
_Size = Annotated[int, msgspec.Meta(gt=0, lt=2**53)]
_PLAUSIBLE_YEARS = range(1971, 2200)


class CloseEvent(Json):
    """The message that a run has closed: its key, and optional hints about it."""

    namespace: _Name
    workflow_id: _Name
    run_id: str
    workflow_type: _Name | None = None
    status: Status | None = None
    close_time: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    history_length: _Size | None = None
    history_size_bytes: _Size | None = None
    # Set by the due sweep: the record's `dueAt` has come.
    due: bool = False
    # Archive now, whatever delay the policy asks for.
    immediate: bool = False
    # The attributes that only Temporal's index has. None where the sender has not seen them.
    listed: Listed | None = None

    @property
    def key(self) -> RunKey:
        return RunKey(self.namespace, self.workflow_id, self.run_id)

    @classmethod
    def due_for(cls, record: Record) -> "CloseEvent":
        return cls(*record.key, **hints_of(record), due=True)

    def renamed(self, archive_as: Mapping[str, str]) -> "CloseEvent":
        """For an event from outside, which has Temporal's name for its namespace."""
        name = archive_as.get(self.namespace)
        return msgspec.structs.replace(self, namespace=name) if name else self

    def differs_from(self, record: Record) -> bool:
        """Whether Temporal may hold a better history than the one that is archived."""
        if record.archival.incomplete or self.history_length not in (None, record.history_length):
            return True
        if not (self.close_time and record.close_time):
            return False
        # Publishers cut times to seconds, milliseconds or microseconds.
        return abs((self.close_time - record.close_time).total_seconds()) >= 1


def hints_of(run: CloseEvent | Record) -> dict[str, Any]:
    return {
        "workflow_type": run.workflow_type,
        "status": run.status,
        "close_time": run.close_time,
        "history_length": run.history_length,
        "history_size_bytes": run.history_size_bytes,
    }


_decoder = msgspec.json.Decoder(CloseEvent, strict=False)
_KEY_FIELDS = ("namespace", "workflowId", "runId")


def decode_close_event(message: bytes) -> CloseEvent:
    """Raises BadInput only when the run's key cannot be read. A bad hint is dropped."""
    if len(message) > MAX_MESSAGE_BYTES:
        raise BadInput(f"The close event is over the limit of {MAX_MESSAGE_BYTES} bytes.")
    try:
        text = message.decode("utf-8-sig")
        try:
            event = _decoder.decode(text)
        except msgspec.ValidationError:
            event = _without_bad_hints(msgspec.json.decode(text, type=dict[str, Any]))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"Not a close event: {error}") from None
    event.run_id = canonical_run_id(event.run_id)
    event.listed = event.listed and listed_among(event.listed)
    if event.close_time:
        plausible = event.close_time.year in _PLAUSIBLE_YEARS
        event.close_time = event.close_time.astimezone(UTC) if plausible else None
    return event


def _without_bad_hints(fields: dict[str, Any]) -> CloseEvent:
    with suppress(BadInput):
        fields["status"] = Status.parse(str(fields.get("status")))
    usable = {name: fields[name] for name in _KEY_FIELDS if name in fields}
    event = msgspec.convert(usable, CloseEvent)
    for name in fields.keys() & set(CloseEvent.__struct_encode_fields__):
        with suppress(msgspec.ValidationError):
            event = msgspec.convert(usable | {name: fields[name]}, CloseEvent, strict=False)
            usable[name] = fields[name]
    return event

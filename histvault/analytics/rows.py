"""The rows that one run adds to each table."""

from typing import Any

import msgspec
import pyarrow as pa
from temporalio.api.enums.v1 import TaskQueueKind, TimeoutType
from temporalio.api.failure.v1 import Failure

from histvault.analytics.schemas import RECORD_FIELDS, SCHEMAS
from histvault.enrich import failures
from histvault.enrich.actions import actions_by_event
from histvault.enrich.activities import activities_of
from histvault.enrich.events import Events, event_type, nanos_of, type_name
from histvault.enrich.explanation import explain_ending
from histvault.enrich.names import names_by_event
from histvault.enrich.rendering import event_json
from histvault.enrich.spans import kind_in_words, spans_of
from histvault.enrich.summary import last_reset
from histvault.model.record import Record

_Cells = tuple[Any, ...]
# Temporal's own workflows, behind schedules, batches and deployments, have this attribute.
_DIVISION = "TemporalNamespaceDivision"
_MAY_FAIL = failures.TROUBLE_EVENT_TYPES | failures.MAYBE_TROUBLE_EVENT_TYPES
_TASK_SCHEDULED, _TASK_STARTED, _TASK_COMPLETED, _TASK_TIMED_OUT = (
    event_type(f"WORKFLOW_TASK_{name}")
    for name in ("SCHEDULED", "STARTED", "COMPLETED", "TIMED_OUT")
)


class Rows:
    """A buffer of rows for each table."""

    def __init__(self, *, with_messages: bool, with_payloads: bool) -> None:
        self._with_messages, self._with_payloads = with_messages, with_payloads
        self.rows: dict[str, list[tuple[Any, ...]]] = {name: [] for name in SCHEMAS}

    def take(self, table: str) -> pa.Table:
        rows, self.rows[table] = self.rows[table], []
        schema = SCHEMAS[table]
        columns = zip(*rows, strict=True) if rows else [()] * len(schema)
        return pa.table(
            [pa.array(c, field.type) for c, field in zip(columns, schema, strict=True)],
            schema=schema,
        )

    def add(self, record: Record, events: Events | None) -> None:
        """A run whose history cannot be parsed gets its row in `runs` only."""
        figures: tuple[int | None, ...] = (None, None, None)
        ending: tuple[str | None, ...] = (None, None, None)
        is_system = _DIVISION in record.search_attributes
        if events and events.all:
            started = events.all[0].workflow_execution_started_event_attributes
            is_system |= _DIVISION in started.search_attributes.indexed_fields
            scope = record.close_time, is_system
            ending = self._ending(record, events) if record.archival.failure_reason else ending
            reset = last_reset(events)
            first_own = 0 if reset is None else reset.event_id
            run = record.workflow_id, record.run_id, record.workflow_type
            actions = actions_by_event(events)
            self._add_events(run, scope, events, first_own, actions)
            self._add_activities(run, scope, events, first_own)
            own_actions = sum(count for event_id, count in actions.items() if event_id >= first_own)
            figures = own_actions, *_sticky_tasks_and_misses(events, first_own)
        attributes = [
            (name, value if isinstance(value, str) else msgspec.json.encode(value).decode())
            for name, value in record.search_attributes.items()
        ]
        copied = (getattr(record, name) for name in RECORD_FIELDS)
        reason = record.archival.failure_reason
        self.rows["runs"].append((*copied, reason, attributes, *figures, is_system, *ending))

    def _ending(self, record: Record, events: Events) -> tuple[str | None, ...]:
        """The origin and the root cause, as `explain` finds them within this run."""
        run = explain_ending(record, events, spans_of(events))
        if not (origin := run.origin):
            return None, None, None
        # A pause is named by its reason, which is free text.
        name = "" if origin.kind == "pause" else origin.name
        root = run.causes[-1]
        message = root.message if self._with_messages else ""
        return f"{kind_in_words(origin.kind)} {name}".strip(), root.type, message or None

    def _root_cause(self, failure: Failure | None) -> tuple[str | None, str | None]:
        if not (chain := failures.causes_of(failure)):
            return None, None
        message = failures.message_of(chain[-1]) if self._with_messages else ""
        return failures.type_of(chain[-1]), message or None

    def _add_events(
        self, run: _Cells, scope: _Cells, events: Events, first_own: int, actions: dict[int, int]
    ) -> None:
        add, total, last_task_end = self.rows["events"].append, 0, None
        names = names_by_event(events)
        for event in events.all:
            event_id, kind, micros, size = (
                event.event_id,
                event.event_type,
                nanos_of(event) // 1000,
                event.ByteSize(),
            )
            total += size
            wait_ms = None
            if kind == _TASK_COMPLETED:
                last_task_end = micros
            elif kind == _TASK_STARTED and last_task_end is not None:
                wait_ms, last_task_end = max(0, micros - last_task_end) // 1000, None
            cause = (
                self._root_cause(failures.failure_in(event)) if kind in _MAY_FAIL else (None, None)
            )
            whole = msgspec.json.encode(event_json(event)) if self._with_payloads else None
            name = type_name(kind)
            facts = event_id, event_id < first_own, micros, name, size, total, wait_ms
            add(
                (*run, *facts, actions.get(event_id, 0), *cause, whole, names.get(event_id), *scope)
            )

    def _add_activities(self, run: _Cells, scope: _Cells, events: Events, first_own: int) -> None:
        for activity in activities_of(events):
            summary, first = activity.summary(), activity.scheduled
            asked = first.activity_task_scheduled_event_attributes
            policy: tuple[int | None, ...] = None, None
            if asked.HasField("retry_policy"):
                policy = (
                    asked.retry_policy.initial_interval.ToMilliseconds(),
                    asked.retry_policy.maximum_attempts,
                )
            closed = None if activity.closed is None else nanos_of(activity.closed) // 1000
            what = activity.id, activity.type, asked.task_queue.name or None, activity.local
            how = activity.status, activity.attempt, nanos_of(first) // 1000, closed
            durations = summary.duration_ms, summary.last_attempt_ms
            where = first.event_id, first.event_id < first_own
            self.rows["activities"].append(
                (
                    *run,
                    *where,
                    *what,
                    *how,
                    *durations,
                    *policy,
                    *self._root_cause(activity.failure),
                    activity.retries,
                    activity.failed_attempts,
                    *scope,
                )
            )


def _sticky_tasks_and_misses(events: Events, first_own: int) -> tuple[int, int]:
    sticky = {
        event.event_id
        for event in events.by_type[_TASK_SCHEDULED]
        if event.event_id >= first_own
        and event.workflow_task_scheduled_event_attributes.task_queue.kind
        == TaskQueueKind.TASK_QUEUE_KIND_STICKY
    }
    timeouts = (
        event.workflow_task_timed_out_event_attributes for event in events.by_type[_TASK_TIMED_OUT]
    )
    never_started = TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_START
    return len(sticky), sum(
        t.timeout_type == never_started and t.scheduled_event_id in sticky for t in timeouts
    )

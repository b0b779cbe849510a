"""The three tables' fixed schemas."""

import pyarrow as pa

SCHEMA_VERSION = 2
_TYPES = {
    "text": pa.string(),
    "int": pa.int64(),
    "bool": pa.bool_(),
    "time": pa.timestamp("us", "UTC"),
    "texts": pa.list_(pa.string()),
    "map": pa.map_(pa.string(), pa.string()),
}


def _schema(columns: str) -> pa.Schema:
    split = (column.partition(":") for column in columns.split())
    return pa.schema([(name, _TYPES[kind or "text"]) for name, _, kind in split])


_FROM_THE_RECORD = """workflow_id run_id workflow_type status task_queue start_time:time
    close_time:time duration_ms:int history_length:int history_size_bytes:int attempt:int
    first_run_id previous_run_id next_run_id reset_base_run_id parent_namespace parent_workflow_id
    parent_run_id root_workflow_id root_run_id sla_breached:bool root_cause failure_types:texts
    activity_count:int sdk_name sdk_version worker_versions:texts"""
_OF_A_RUN = "workflow_id run_id workflow_type"
# What a report chooses runs by, so that it needs no join.
_FOR_SCOPE = "run_close_time:time is_system:bool"
SCHEMAS = {
    "runs": _schema(f"""{_FROM_THE_RECORD} failure_reason search_attributes:map actions:int
        sticky_tasks:int sticky_misses:int is_system:bool origin cause_type cause_message"""),
    "activities": _schema(f"""{_OF_A_RUN} scheduled_event_id:int shared_with_base:bool activity_id
        activity_type task_queue is_local:bool status attempt:int scheduled_time:time
        close_time:time duration_ms:int last_attempt_ms:int initial_interval_ms:int
        maximum_attempts:int failure_type failure_message retries:int failed_attempts:int
        {_FOR_SCOPE}"""),
    "events": _schema(f"""{_OF_A_RUN} event_id:int shared_with_base:bool event_time:time event_type
        size_bytes:int history_bytes:int wait_ms:int actions:int failure_type failure_message
        event_json name {_FOR_SCOPE}"""),
}
RECORD_FIELDS = _schema(_FROM_THE_RECORD).names

"""The fields of a record that can be searched."""

from collections.abc import Collection
from datetime import UTC, date, datetime, time

from histvault.filters.tree import And, Compare, Field, In, Order, all_of, is_in
from histvault.model.record import State
from histvault.model.runs import AttributeType, canonical_run_id

_PATHS: dict[AttributeType, str] = {
    "Keyword": """namespace workflowId runId workflowType status taskQueue cronSchedule firstRunId
        previousRunId nextRunId resetBaseRunId parentNamespace parentWorkflowId parentRunId
        rootWorkflowId rootRunId sdkName sdkVersion rootCause archival.state archival.failureReason
        archival.storeId archival.storagePath archival.error""",
    "KeywordList": "activityTypes activityIds failedActivityTypes failureTypes workerVersions",
    "Text": "failureMessages",
    "Int": """durationMs durationNanos historyLength historySizeBytes attempt activityCount
        activityRetries maxActivityAttempt""",
    "Bool": "slaBreached payloadsEncoded failuresEncoded archival.incomplete archival.lost",
    "Datetime": "startTime executionTime closeTime archival.archivedAt archival.dueAt",
}
FIELDS = {path: Field(path, kind) for kind, paths in _PATHS.items() for path in paths.split()}

NAMESPACE = FIELDS["namespace"]
WORKFLOW_ID = FIELDS["workflowId"]
RUN_ID = FIELDS["runId"]
WORKFLOW_TYPE = FIELDS["workflowType"]
STATUS = FIELDS["status"]
CLOSE_TIME = FIELDS["closeTime"]
DURATION = FIELDS["durationNanos"]
STATE = FIELDS["archival.state"]
DUE_AT = FIELDS["archival.dueAt"]
ERROR = FIELDS["archival.error"]
LOST = FIELDS["archival.lost"]
STORE_ID = FIELDS["archival.storeId"]
STORAGE_PATH = FIELDS["archival.storagePath"]

IS_ARCHIVED = is_in(STATE, State.ARCHIVED)
IS_NOT_ERASED = is_in(STATE, *(state for state in State if state is not State.ERASED))
# Follows any order that is asked for. It is total, so paging has no gap and no repeat.
NEWEST_FIRST = tuple(Order(field, True) for field in (CLOSE_TIME, RUN_ID, WORKFLOW_ID, NAMESPACE))


def in_namespaces(names: Collection[str] | None) -> In | None:
    return None if names is None else is_in(NAMESPACE, *names)


def select(
    namespaces: Collection[str] | None, workflow_id: str | None = None, run_id: str | None = None
) -> And:
    return all_of(
        in_namespaces(namespaces),
        is_in(WORKFLOW_ID, workflow_id) if workflow_id else None,
        is_in(RUN_ID, canonical_run_id(run_id)) if run_id else None,
    )


def closed_on(day: date) -> And:
    first, last = (datetime.combine(day, moment, UTC) for moment in (time.min, time.max))
    return all_of(Compare(CLOSE_TIME, ">=", first), Compare(CLOSE_TIME, "<=", last))

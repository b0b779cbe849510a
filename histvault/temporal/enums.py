"""Temporal's enum numbers for histvault's names."""

from temporalio.api.enums.v1 import IndexedValueType, WorkflowExecutionStatus

from histvault.model.runs import ATTRIBUTE_TYPES, Status

NUMBER_OF_STATUS = {
    status: WorkflowExecutionStatus.Value(f"WORKFLOW_EXECUTION_STATUS_{status}")
    for status in Status
}
STATUS_OF_NUMBER = {number: status for status, number in NUMBER_OF_STATUS.items()}
NUMBER_OF_TYPE = {
    kind: number
    for label, number in IndexedValueType.items()
    for kind in ATTRIBUTE_TYPES
    if label.replace("_", "") == f"INDEXEDVALUETYPE{kind.upper()}"
}
TYPE_OF_NUMBER = {number: kind for kind, number in NUMBER_OF_TYPE.items()}

"""Comparing the gateway's Describe with the live server's."""

import temporalio.api.workflowservice.v1 as service
from google.protobuf.json_format import MessageToDict

from histvault.serving.gateway.workflow_service import WorkflowService

# As docs/record.md lists them.
NOT_KEPT = {
    "workflowExecutionInfo": ["stateTransitionCount", "autoResetPoints"],
    "workflowExtendedInfo": ["requestIdInfos"],
}
A_MOMENT_LATER_AFTER_A_RESET = {
    "workflowExecutionInfo": ["startTime", "executionTime", "executionDuration"],
    "workflowExtendedInfo": ["lastResetTime"],
}


def _comparable(reply, record):
    fields = MessageToDict(reply)
    for left_out in (NOT_KEPT, A_MOMENT_LATER_AFTER_A_RESET if record.reset_base_run_id else {}):
        for part, names in left_out.items():
            for name in names:
                fields[part].pop(name, None)
    # The server sometimes writes "never" as Go's zero time.
    extended = fields["workflowExtendedInfo"].items()
    fields["workflowExtendedInfo"] = {k: v for k, v in extended if v != "0001-01-01T00:00:00Z"}
    return fields


async def same_description(archive, client, record):
    request = service.DescribeWorkflowExecutionRequest(
        namespace=client.namespace,
        execution={"workflow_id": record.workflow_id, "run_id": record.run_id},
    )
    ours = _comparable(await WorkflowService(archive).DescribeWorkflowExecution(request), record)
    live = _comparable(await client.workflow_service.describe_workflow_execution(request), record)
    for part in sorted({*ours, *live}):
        assert ours.get(part) == live.get(part), (record.key, part)
    return ours

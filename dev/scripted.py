"""Runs made by sending commands to the real server, for histories that no SDK makes quickly."""

import os
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import grpc
import temporalio.api.workflowservice.v1 as service
from temporalio.api.command.v1 import Command
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import CommandType
from temporalio.api.failure.v1 import Failure
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.client import Client

from histvault.model.runs import RunKey

_RESPOND = "/temporal.api.workflowservice.v1.WorkflowService/RespondWorkflowTaskCompleted"
_LARGE = [("grpc.max_receive_message_length", -1)]


def complete() -> Command:
    command = Command(command_type=CommandType.COMMAND_TYPE_COMPLETE_WORKFLOW_EXECUTION)
    command.complete_workflow_execution_command_attributes.SetInParent()
    return command


def fail(failure: Failure) -> Command:
    command = Command(command_type=CommandType.COMMAND_TYPE_FAIL_WORKFLOW_EXECUTION)
    command.fail_workflow_execution_command_attributes.failure.CopyFrom(failure)
    return command


def marker(size: int = 0) -> Command:
    command = Command(command_type=CommandType.COMMAND_TYPE_RECORD_MARKER)
    attributes = command.record_marker_command_attributes
    attributes.marker_name = "SideEffect"
    if size:
        payload = Payload(metadata={"encoding": b"binary/plain"}, data=os.urandom(size))
        attributes.details["data"].payloads.append(payload)
    return command


async def scripted_run(
    client: Client,
    workflow_id: str,
    tasks: Iterable[Sequence[Command]],
    **start: object,
) -> RunKey:
    """Answers each workflow task with the next commands."""
    queue, namespace = TaskQueue(name=str(uuid.uuid4())), client.namespace
    request = service.StartWorkflowExecutionRequest(
        namespace=namespace,
        workflow_id=workflow_id,
        task_queue=queue,
        request_id=queue.name,
        request_eager_execution=True,
        **start,  # type: ignore[arg-type]
    )
    request.workflow_type.name = request.workflow_type.name or "Scripted"
    request.workflow_task_timeout.seconds = 60
    started = await client.workflow_service.start_workflow_execution(request)
    token = started.eager_workflow_task.task_token
    async with grpc.aio.insecure_channel(
        client.service_client.config.target_host, _LARGE
    ) as channel:
        for commands in tasks:
            answer = service.RespondWorkflowTaskCompletedRequest(
                namespace=namespace, task_token=token, return_new_workflow_task=True
            )
            for command in commands:
                answer.commands.add().CopyFrom(command)
            answer.force_create_new_workflow_task = commands[-1].HasField(
                "record_marker_command_attributes"
            )
            respond: Any = channel.unary_unary(_RESPOND)
            reply = await respond(answer.SerializeToString())
            token = service.RespondWorkflowTaskCompletedResponse.FromString(
                reply
            ).workflow_task.task_token
    return RunKey(namespace, workflow_id, started.run_id)


async def heavy_run(client: Client, workflow_id: str, size: int = 1_500_000) -> RunKey:
    """Thirty payloads that do not compress."""
    tasks = [*([marker(size)] for _ in range(30)), [complete()]]
    return await scripted_run(client, workflow_id, tasks)


async def long_run(client: Client, workflow_id: str) -> RunKey:
    """A little over 50,000 events."""
    return await scripted_run(client, workflow_id, [*[[marker(16)] * 5000] * 10, [complete()]])

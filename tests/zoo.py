"""One run of every kind, made on the real server."""

import asyncio
import dataclasses
import secrets
import uuid
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import temporalio.api.workflowservice.v1 as service
from google.protobuf import json_format
from temporalio.api.common.v1 import Payload, Payloads, SearchAttributes, WorkflowExecution
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.failure.v1 import Failure
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import (
    RetryPolicy,
    SearchAttributeKey,
    SearchAttributePair,
    TypedSearchAttributes,
)
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
)

from dev.processes import eventually
from dev.samples import create_namespace
from dev.scripted import complete, fail, scripted_run
from tests import workflows
from tests.workflows import QUEUE

AWKWARD_IDS = [
    *("inv/7", "inv%2F7", "a//b", "..", 'it\'s "x"', "a b", "a+b", "q#1?z", "請求-é-🙂"),
    "x" * 1000,
    "<b>\x1b[31mred</b>",
]
SECRET = "4111-1111-1111-1111"
EXACT_NUMBERS = b'{"big":9007199254740993123,"small":0.1234567890123456}'
ATTRIBUTES = {
    "Tier": "KEYWORD",
    "Count": "INT",
    "Flag": "BOOL",
    "Score": "DOUBLE",
    "Due": "DATETIME",
    "Born": "DATETIME",
    "Tags": "KEYWORD_LIST",
    "Notes": "TEXT",
}


@dataclasses.dataclass
class Zoo:
    client: Client
    other: Client

    @property
    def namespace(self):
        return self.client.namespace

    async def runs(self, client=None):
        return [
            run async for run in (client or self.client).list_workflows("CloseTime IS NOT NULL")
        ]


def scramble(data):
    return bytes(byte ^ 0x5A for byte in data)


class Scrambler(PayloadCodec):
    async def encode(self, payloads):
        metadata = {"encoding": b"binary/encrypted"}
        return [Payload(metadata=metadata, data=scramble(p.SerializeToString())) for p in payloads]

    async def decode(self, payloads):
        is_ours = {"encoding": b"binary/encrypted"}
        return [
            Payload.FromString(scramble(p.data)) if p.metadata == is_ours else p for p in payloads
        ]


async def decode_scrambled(request):
    decoded = await Scrambler().decode(json_format.Parse(await request.text(), Payloads()).payloads)
    return json_format.MessageToDict(Payloads(payloads=decoded))


def declared(attributes):
    return {
        name: IndexedValueType.Value(f"INDEXED_VALUE_TYPE_{kind}")
        for name, kind in attributes.items()
    }


def untyped(**values):
    fields = {
        name: Payload(metadata={"encoding": b"json/plain"}, data=data)
        for name, data in values.items()
    }
    return SearchAttributes(indexed_fields=fields)


async def finish(client, workflow, *arguments, id, queue=QUEUE, **options):
    handle = await client.start_workflow(
        workflow, args=arguments, id=id, task_queue=queue, **options
    )
    with suppress(WorkflowFailureError):
        await handle.result()
    return handle


async def reset(client, workflow_id, run_id):
    request = service.ResetWorkflowExecutionRequest(
        namespace=client.namespace,
        workflow_execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id),
        workflow_task_finish_event_id=4,
        request_id=str(uuid.uuid4()),
    )
    run_id = (await client.workflow_service.reset_workflow_execution(request)).run_id
    await client.get_workflow_handle(workflow_id, run_id=run_id).result()
    return run_id


async def _one_id_many_runs(client):
    retry = RetryPolicy(initial_interval=timedelta(milliseconds=10), maximum_attempts=2)
    await finish(client, "SecondTry", id="reused", retry_policy=retry)
    await finish(client, "Countdown", 2, id="reused")
    last = await finish(client, "Echo", "third use", id="reused")
    await reset(client, "reused", await reset(client, "reused", last.result_run_id))


async def _cron(client):
    await client.start_workflow("Echo", id="cron", task_queue=QUEUE, cron_schedule="@every 1s")

    async def ran_twice():
        query = "WorkflowId = 'cron' AND ExecutionStatus = 'Completed'"
        return (await client.count_workflows(query)).count >= 2

    await eventually(ran_twice)
    await client.get_workflow_handle("cron").terminate()


async def _stopped(client):
    await (await client.start_workflow("Wait", id="canceled", task_queue=QUEUE)).cancel()
    # No worker polls this queue.
    handle = await client.start_workflow("Wait", id="terminated", task_queue="nobody")
    await handle.terminate(reason="stopped by an operator")
    await finish(client, "Wait", id="timed-out", queue="nobody", run_timeout=timedelta(seconds=1))


async def _with_attributes(client, other):
    key = SearchAttributeKey
    pairs = [
        (key.for_keyword("Tier"), "silver"),
        (key.for_bool("Flag"), True),
        (key.for_float("Score"), -1.25),
        (key.for_datetime("Due"), datetime(9999, 12, 31, tzinfo=UTC)),
        (key.for_datetime("Born"), datetime(1, 1, 2, tzinfo=UTC)),
        (key.for_keyword_list("Tags"), ["red", "blue"]),
        (key.for_text("Notes"), '{"note": "holds JSON"}'),
    ]
    typed = TypedSearchAttributes([SearchAttributePair(*pair) for pair in pairs])
    await finish(client, "Upsert", id="upsert", search_attributes=typed)
    bare = untyped(Notes=b'"plain words"', Score=b"3", Due=b'"2026-03-01T12:00:00Z"')
    await scripted_run(client, "untyped", [[complete()]], search_attributes=bare)
    await scripted_run(other, "other-type", [[complete()]], search_attributes=untyped(Tier=b"3"))


async def _awkward_failures(client):
    await scripted_run(client, "nul", [[fail(Failure(message="a\0b"))]])
    await scripted_run(client, "long-message", [[fail(Failure(message="é" * 20_000))]])
    command = fail(Failure())
    failure = command.fail_workflow_execution_command_attributes.failure
    for depth in range(120):
        failure.message, failure = f"cause {depth}", failure.cause
    await scripted_run(client, "deep", [[command]])


async def _encrypted(client):
    converter = DataConverter(
        payload_codec=Scrambler(),
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    )
    secretive = Client(**client.config() | {"data_converter": converter})
    async with workflows.worker(secretive):
        await finish(secretive, "Pay", SECRET, id="encrypted", memo={"card": SECRET})


async def make_zoo(address):
    suffix = secrets.token_hex(4)
    client = await create_namespace(address, f"zoo-{suffix}", declared(ATTRIBUTES))
    other = await create_namespace(address, f"zoo.other-{suffix}", declared({"Tier": "INT"}))
    await _encrypted(client)
    async with workflows.worker(client):
        await asyncio.gather(
            *(finish(client, "Echo", name, id=name) for name in AWKWARD_IDS),
            finish(client, "Pay", "the card", id="failed"),
            finish(client, "Busy", id="busy"),
            finish(client, "Parent", 2, id="parent"),
            _one_id_many_runs(client),
            _cron(client),
            _stopped(client),
            _with_attributes(client, other),
            _awkward_failures(client),
        )
    exact = {"payloads": [Payload(metadata={"encoding": b"json/plain"}, data=EXACT_NUMBERS)]}
    await scripted_run(client, "numbers", [[complete()]], input=exact)

    async def all_listed():
        running = await client.count_workflows("ExecutionStatus = 'Running'")
        return not running.count and (await client.count_workflows("WorkflowId = 'numbers'")).count

    await eventually(all_listed)
    return Zoo(client, other)

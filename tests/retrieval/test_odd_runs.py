"""What is said of runs that are paused, woken, retried by old servers or only partly known."""

from datetime import timedelta

import pytest
import temporalio.api.workflowservice.v1 as service
from temporalio.api.common.v1 import Payload

from histvault.importing.conversion import Converter
from histvault.model.close_event import CloseEvent
from histvault.model.record import Archival, Record, State
from histvault.model.runs import Namespace, RunKey
from histvault.retrieval.archive import Archive
from histvault.serving.gateway.workflow_service import WorkflowService
from histvault.storage.packs.copies import fresh_copy
from histvault.storage.packs.indexing import Parsed
from histvault.storage.packs.packer import Packer
from tests.histories import (
    COMPLETED,
    FIRST_TASK,
    events_of,
    failed,
    failure,
    payload,
    run_id,
    store_events,
)
from tests.support import NOON, made_up_history, store_runs
from tests.zoo import Scrambler

TIMED_OUT = ("WorkflowExecutionTimedOut", {})
CHARGE = ("ActivityTaskScheduled", {"activityId": "1", "activityType": {"name": "Charge"}})


@pytest.fixture
async def archive(embedded):
    async with embedded.repo() as repo:
        yield Archive(repo)


async def told_of(archive, *steps, **start):
    await store_events(archive.repo, events_of("run", *steps, **start))
    return await archive.explain("shop", "run")


async def ids_of_failures(archive, workflow_id):
    _, history = await archive.open_history("shop", workflow_id)
    return [event.event_id for event in history.events(history.select(failures_only=True))]


def continued(to, **attributes):
    return "WorkflowExecutionContinuedAsNew", {"newExecutionRunId": run_id(to), **attributes}


async def test_every_failure_is_found_and_shown(site):
    drift = {"cause": "NonDeterministicError", "failure": failure("Drift", "a timer too many")}
    update = {"outcome": {"failure": failure("Coupon", "it has expired")}}
    retried = {"scheduledEventId": 5, "attempt": 2, "lastFailure": failure("Slow", "no answer")}
    marker = {"markerName": "LocalActivity", "failure": failure("Scale", "it is offline")}
    steps = {
        "Drift": [("WorkflowTaskFailed", drift)],
        "Coupon": [("WorkflowExecutionUpdateCompleted", update)],
        "Slow": [CHARGE, ("ActivityTaskStarted", retried)],
        "Scale": [("MarkerRecorded", marker)],
        "Kid": [("ChildWorkflowExecutionFailed", {"failure": failure("Kid", "it was caught")})],
    }
    async with site.repo() as repo:
        archive = Archive(repo)
        await store_events(
            repo, *(events_of(n, *FIRST_TASK, *s, COMPLETED) for n, s in steps.items())
        )
        for name, word in zip(
            steps, ("timer", "expired", "answer", "offline", "caught"), strict=True
        ):
            query = f"FailureType = '{name}' AND FailureMessage CONTAINS '{word}'"
            assert [run.workflow_id async for run in archive.runs(query)] == [name]
            assert await ids_of_failures(archive, name) == [4 + len(steps[name])]
            assert word in (await archive.explain("shop", name)).summary
        assert (await archive.count("FailureType = 'NonDeterministicError'")).count == 1


async def test_a_pause_is_named_with_its_reason(archive):
    pauses = [
        (f"WorkflowExecution{what}", {"reason": reason})
        for what, reason in (("Paused", "lunch"), ("Unpaused", ""), ("Paused", "stocktaking"))
    ]
    told = await told_of(archive, *FIRST_TASK, CHARGE, *pauses, TIMED_OUT)
    assert "timed out while it was paused: 'stocktaking' (event 8)" in told.summary
    assert told.runs[0].time_ms["pause"] == 2000
    request = service.DescribeWorkflowExecutionRequest(
        namespace="shop", execution={"workflow_id": "run"}
    )
    described = await WorkflowService(archive).DescribeWorkflowExecution(request)
    assert described.workflow_extended_info.pause_info.reason == "stocktaking"
    assert [each.activity_type.name for each in described.pending_activities] == ["Charge"]


async def test_without_describe_an_unfinished_activity_is_not_called_queued(archive):
    (run,) = (await told_of(archive, *FIRST_TASK, CHARGE, TIMED_OUT)).runs
    assert run.time_ms["activityUnknown"] == 1000 and "activityWait" not in run.time_ms
    assert run.origin.attempts is None


@pytest.mark.parametrize("initiator", ["CronSchedule", "Retry"])
async def test_an_old_servers_failed_run_is_not_explained_by_the_next(archive, initiator):
    ending = continued(2, initiator=initiator, failure=failure("Scale", "it is offline"))
    await store_events(
        archive.repo, events_of("run", ending), events_of("run", COMPLETED, number=2)
    )
    told = await archive.explain("shop", "run", run_id(1))
    assert len(told.runs) == 1 and told.summary.endswith("Scale: it is offline")


async def test_a_chain_has_this_run_first_and_its_end_by_name(archive):
    await store_events(
        archive.repo,
        events_of("run", *FIRST_TASK, continued(2)),
        events_of("run", continued(3), number=2),
        events_of("run", failed("Late", "too late"), number=3),
    )
    told = await archive.explain("shop", "run", run_id(1))
    assert [(run.run_id, run.relation, run.duration_ms) for run in told.runs] == [
        (run_id(1), None, 4000),
        (run_id(3), "continuation", 1000),
    ]
    assert f"Its later run {run_id(3)} failed (event 2). Root cause: Late" in told.summary


async def test_encoded_attributes_in_plain_json_need_no_codec(archive):
    text = payload({"message": "it is offline", "stack_trace": "at weigh"})
    told = await told_of(archive, failed("Scale", "Encoded failure", encodedAttributes=text))
    assert (told.root_cause.message, told.root_cause.stack_trace) == ("it is offline", "at weigh")
    record = await archive.describe("shop", "run")
    assert (record.root_cause, record.failures_encoded) == ("it is offline", False)


async def test_a_run_woken_before_its_delay_has_the_time_that_it_ran(archive):
    woken = [("WorkflowExecutionSignaled", {}), ("WorkflowTaskScheduled", {}), *FIRST_TASK[1:]]
    (run,) = (await told_of(archive, *woken, COMPLETED, firstWorkflowTaskBackoff="3600s")).runs
    assert run.duration_ms == sum(run.time_ms.values()) == 3000


async def test_a_later_run_and_missing_events_are_mentioned(archive):
    events = events_of("run", *FIRST_TASK, failed("Late", "too late"))
    await store_events(archive.repo, events[:2] + events[3:])
    later = Record(
        namespace="shop",
        workflow_id="run",
        run_id=run_id(2),
        close_time=NOON + timedelta(hours=1),
        archival=Archival(State.PENDING),
    )
    await archive.repo.catalog.update([later.key.digest], lambda *_: later)
    await archive.repo.catalog.refresh()
    incomplete, delayed = (await archive.explain("shop", "run")).notes
    assert "is incomplete" in incomplete and f"{run_id(2)}. It is PENDING" in delayed


async def test_the_gateway_mends_text_that_is_not_utf8(archive):
    key = RunKey("shop", "odd", run_id(1))
    history = made_up_history(key, workflow_type="a??b").replace(b"??", b"\xff\xfe")
    await store_runs(archive.repo, {key: history})
    for size in (0, 1):
        request = service.GetWorkflowExecutionHistoryRequest(
            namespace="shop", execution={"workflow_id": "odd"}, maximum_page_size=size
        )
        page = await WorkflowService(archive).GetWorkflowExecutionHistory(request)
        events = service.GetWorkflowExecutionHistoryResponse.FromString(page).history.events
        assert (
            events[0].workflow_execution_started_event_attributes.workflow_type.name
            == "a\ufffd\ufffdb"
        )
    assert (await archive.open_history(*key))[1].data == history


async def test_the_last_failure_of_pending_work_goes_through_the_codec(embedded, codec_server):
    reply = service.DescribeWorkflowExecutionResponse()
    last = reply.pending_activities.add(activity_id="1", attempt=5).last_failure
    text = Payload(metadata={"encoding": b"json/plain"}, data=b'{"message": "no funds"}')
    last.encoded_attributes.CopyFrom((await Scrambler().encode([text]))[0])
    history = Converter().history(events_of("run", *FIRST_TASK, CHARGE, TIMED_OUT))
    hints, parsed = CloseEvent("shop", "run", run_id(1)), Parsed(history.SerializeToString())
    async with embedded.repo(codec_endpoint=codec_server) as repo:
        async with Packer(repo) as packer:
            pending = reply.SerializeToString()
            await packer.add(
                fresh_copy(repo, Namespace("shop"), hints, parsed, None, pending=pending)
            )
        plain, decoded = [await Archive(repo).explain(*hints.key, decode=d) for d in (False, True)]
    assert "at attempt 5" in plain.summary and "a codec has encoded" in plain.summary
    assert decoded.summary.endswith("no funds")


async def test_status_says_that_older_records_need_a_rebuild(archive, embedded):
    await archive.repo.set_identity(record_version=1)
    assert "can be wrong. `histvault rebuild`" in (await embedded.run("status")).err

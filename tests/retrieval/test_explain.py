import pytest
from temporalio.api.failure.v1 import Failure
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from dev.scripted import fail, scripted_run
from histvault import Archive
from histvault.model.close_event import CloseEvent
from histvault.runtime.audit import AuditLog
from histvault.serving.auth import Caller
from tests import workflows
from tests.zoo import SECRET


@pytest.fixture
async def archive(zoo_site, codec_server):
    with zoo_site.environment():
        async with Archive.open(codec_endpoint=codec_server) as archive:
            yield archive


async def test_a_failure_is_followed_through_children_to_its_activity(zoo_site, zoo):
    told = await zoo_site.json("explain", "-n", zoo.namespace, "-w", "parent")
    assert [run["workflowId"] for run in told["runs"]] == [
        "parent",
        "parent/child",
        "parent/child/child",
    ]
    origin = told["runs"][-1]["origin"]
    assert (origin["kind"], origin["name"], origin["activityId"], origin["attempts"]) == (
        "activity",
        "charge",
        "pay-1",
        1,
    )
    events = (
        await zoo_site.json("show", "-n", zoo.namespace, "-w", "parent/child/child", "--failures")
    )["events"]
    assert (events[0]["eventId"], events[0]["eventType"]) == (
        str(origin["eventId"]),
        "EVENT_TYPE_ACTIVITY_TASK_FAILED",
    )
    text = (await zoo_site.run("explain", "-n", zoo.namespace, "-w", "parent")).out
    assert "Root cause: BankRefusal: the issuing bank said no to a child" in text.splitlines()[0]


async def test_retries_and_continuations_are_followed(archive, zoo):
    runs = [run async for run in archive.runs("WorkflowId = 'reused' ORDER BY CloseTime")]
    retried = await archive.explain(*runs[0].key)
    assert [(each.attempt, each.status) for each in retried.attempts] == [
        (1, "FAILED"),
        (2, "COMPLETED"),
    ]
    assert (await archive.explain(*runs[2].key)).runs[-1].run_id == runs[4].run_id


async def test_time_is_accounted_for(archive, zoo):
    (run,) = (await archive.explain(zoo.namespace, "busy")).runs
    assert run.origin is None and run.time_ms["activity"] >= 1500
    assert abs(sum(run.time_ms.values()) - run.duration_ms) <= 6
    # The server's timers tick once a second, so the retries of `flaky` may outlast the nap.
    durations = [span.duration_ms for span in run.longest]
    assert durations == sorted(durations, reverse=True)
    assert max(span.duration_ms for span in run.longest if span.name == "nap") >= 1500


async def test_a_stopped_run_is_explained_by_what_it_waited_for(archive, zoo):
    assert (
        "timed out while waiting for workflow task"
        in (await archive.explain(zoo.namespace, "timed-out")).summary
    )
    assert (
        await archive.explain(zoo.namespace, "terminated")
    ).root_cause.message == "stopped by an operator"
    assert (await archive.explain(zoo.namespace, "deep")).root_cause.message == "cause 119"


async def test_a_codec_decodes_only_for_the_reader_who_asks(archive, zoo):
    assert SECRET in (await archive.explain(zoo.namespace, "encrypted", decode=True)).summary
    assert SECRET in str((await archive.history(zoo.namespace, "encrypted", decode=True)).events[0])
    assert "a codec has encoded" in (await archive.explain(zoo.namespace, "encrypted")).summary
    assert SECRET not in str((await archive.history(zoo.namespace, "encrypted")).events)


async def test_histories_go_straight_into_the_replayer(archive, zoo):
    replayer = Replayer(workflows=[workflows.Busy], workflow_runner=UnsandboxedWorkflowRunner())
    assert (
        await replayer.replay_workflow(await archive.history(zoo.namespace, "busy"))
    ).replay_failure is None


async def test_a_nexus_operation_is_named(embedded, client):
    failure = Failure(message="operation failed", cause=Failure(message="no stock"))
    failure.nexus_operation_execution_failure_info.service = "stock"
    failure.nexus_operation_execution_failure_info.operation = "reserve"
    key = await scripted_run(client, "caller", [[fail(failure)]])
    async with embedded.archiver() as archiver:
        await archiver.archive([CloseEvent(*key)])
        assert (
            "because of Nexus operation stock/reserve"
            in (await Archive(archiver.repo).explain(*key)).summary
        )


async def test_a_child_in_another_namespace_is_linked_archived_or_not(embedded, client, zoo):
    # The server no longer starts such children by default, so the parent only reports one.
    child = await zoo.client.get_workflow_handle("failed").describe()
    failure = Failure(message="child failed")
    info = failure.child_workflow_execution_failure_info
    info.namespace, info.workflow_type.name = zoo.namespace, "Pay"
    info.workflow_execution.CopyFrom(child.raw_info.execution)
    key = await scripted_run(client, "parent", [[fail(failure)]])
    async with embedded.archiver() as archiver:
        archive = Archive(archiver.repo)
        await archiver.archive([CloseEvent(*key)])
        early = await archive.explain(*key)
        assert early.runs[0].origin.child.key == (zoo.namespace, "failed", child.run_id)
        assert "is not in the archive" in early.notes[0]

        await archiver.archive([CloseEvent(zoo.namespace, "failed", child.run_id)])
        assert (await archive.explain(*key)).root_cause.type == "BankRefusal"
        reader = Caller(
            "me", frozenset({(client.namespace, "read")}), "test", AuditLog(archiver.repo.settings)
        )
        limited = await archive.seen_by(reader).explain(*key)
        assert len(limited.runs) == 1 and "may not read" in limited.notes[0]

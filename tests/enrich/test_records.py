"""Records and histories of every kind of run, against what the real server says of them."""

import json
from datetime import UTC, timedelta
from unittest.mock import ANY

import msgspec
import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from histvault.model.runs import RunKey
from histvault.retrieval.archive import Archive
from tests import workflows
from tests.support import about, temporal_says
from tests.zoo import AWKWARD_IDS, SECRET


@pytest.fixture
async def describe(zoo_site, zoo):
    async with zoo_site.repo("read") as repo:
        yield lambda *ids, namespace=zoo.namespace: Archive(repo).describe(namespace, *ids)


async def test_every_record_agrees_with_describe(zoo, describe):
    statuses = set()
    for run in await zoo.runs():
        live = await zoo.client.get_workflow_handle(run.id, run_id=run.run_id).describe()
        info, record = live.raw_info, await describe(run.id, run.run_id)
        expected = {
            "workflow_type": info.type.name,
            "status": live.status.name,
            "task_queue": info.task_queue,
            "start_time": info.start_time.ToDatetime(UTC),
            "execution_time": info.execution_time.ToDatetime(UTC),
            "close_time": info.close_time.ToDatetime(UTC),
            "duration_ms": max(0, info.execution_duration.ToMilliseconds()),
            "history_length": info.history_length,
            "history_size_bytes": info.history_size_bytes,
            "parent_workflow_id": live.parent_id,
            "parent_run_id": live.parent_run_id,
            "root_workflow_id": live.root_id,
            "root_run_id": live.root_run_id,
            "first_run_id": info.first_run_id,
        }
        if record.reset_base_run_id:
            # The server notes a reset's start just before it writes the event that we go by.
            for name in ("start_time", "execution_time"):
                assert abs(getattr(record, name) - expected.pop(name)) < timedelta(seconds=1)
            assert abs(record.duration_ms - expected.pop("duration_ms")) < 1000
        assert {name: getattr(record, name) for name in expected} == expected, record.key
        attributes = {
            name: (payload.metadata["type"].decode(), json.loads(payload.data))
            for name, payload in info.search_attributes.indexed_fields.items()
        }
        types = record.search_attribute_types
        ours = {name: (types[name], value) for name, value in record.search_attributes.items()}
        assert ours == attributes, record.key
        assert not record.archival.minimal and not record.archival.incomplete
        statuses.add(record.status)
    assert len(statuses) == 6


async def test_show_prints_the_same_bytes_as_the_temporal_cli(zoo_site, zoo, stack):
    for name in (
        "busy",
        "parent",
        "upsert",
        "encrypted",
        "reused",
        "timed-out",
        "nul",
        "numbers",
        "deep",
    ):
        which = ("-n", zoo.namespace, "-w", name, "-o", "json")
        live = await temporal_says(stack.temporal.address, "workflow", "show", *which)
        assert (await zoo_site.run("show", *which)).out == live, name


async def test_shown_histories_pass_the_replayer(zoo_site, zoo):
    kinds = [workflows.Busy, workflows.Parent, workflows.Echo]
    replayer = Replayer(workflows=kinds, workflow_runner=UnsandboxedWorkflowRunner())
    for name in ("busy", "parent", "reused"):
        shown = await zoo_site.run("show", "-n", zoo.namespace, "-w", name, "-o", "json")
        result = await replayer.replay_workflow(WorkflowHistory.from_json(name, shown.out))
        assert result.replay_failure is None


async def test_awkward_ids_stay_distinct_and_open(zoo_site, zoo):
    listed = await zoo_site.json("list", "-n", zoo.namespace)
    assert set(AWKWARD_IDS) <= {record["workflowId"] for record in listed}
    for name in AWKWARD_IDS:
        events = (await zoo_site.json("show", "-n", zoo.namespace, "-w", name))["events"]
        assert events[0]["workflowExecutionStartedEventAttributes"]["workflowId"] == name


async def test_tables_keep_control_characters_from_the_terminal(zoo_site, zoo):
    table = (await zoo_site.run("list", "-n", zoo.namespace)).out
    assert "\x1b" not in table and r"<b>\x1b[31mred</b>" in table
    assert r"a\x00b" in (await zoo_site.run("describe", "-n", zoo.namespace, "-w", "nul")).out
    assert r"a\x00b" in (await zoo_site.run("show", "-n", zoo.namespace, "-w", "nul")).out


async def test_list_is_newest_first_and_count_agrees(zoo_site, zoo):
    runs = await zoo.runs()
    listed = await zoo_site.json("list", "-n", zoo.namespace)
    assert [record["runId"] for record in listed] == [run.run_id for run in runs]
    assert await zoo_site.json("count", "-n", zoo.namespace) == {"count": len(runs)}
    assert await zoo_site.json("count") == {"count": len(runs) + 1}
    lines = (await zoo_site.run("list", "-n", zoo.namespace, "--limit", 3, "-o", "jsonl")).out
    assert list(map(json.loads, lines.splitlines())) == listed[:3]


async def test_each_run_of_a_reused_id_is_its_own_record(zoo_site, zoo, describe):
    runs = (await zoo_site.json("list", "-n", zoo.namespace, "-w", "reused"))[::-1]
    assert [run["status"] for run in runs] == [
        *("FAILED", "COMPLETED"),
        *("CONTINUED_AS_NEW", "CONTINUED_AS_NEW", "COMPLETED"),
        *("COMPLETED", "COMPLETED", "COMPLETED"),
    ]
    ids = [run["runId"] for run in runs]
    assert [run.get("nextRunId") for run in runs[:5]] == [ids[1], None, ids[3], ids[4], None]
    assert [run.get("previousRunId") for run in runs[:5]] == [None, ids[0], None, ids[2], ids[3]]
    assert [run.get("resetBaseRunId") for run in runs[5:]] == [None, ids[5], ids[6]]
    assert runs[1]["attempt"] == 2
    assert (await describe("reused")).run_id == ids[-1]
    assert (await describe("reused", ids[0].upper())).run_id == ids[0]


async def test_failures_name_their_reason_and_root_cause(describe):
    failed, parent = await describe("failed"), await describe("parent")
    assert failed.archival.failure_reason == "ActivityTaskFailed: charge"
    assert failed.root_cause == "the issuing bank said no to the card"
    assert failed.failure_types == [
        "BankRefusal",
        "GatewayError",
        "PaymentError",
        "ActivityFailure",
    ]
    assert failed.failed_activity_types == ["charge"]
    assert parent.archival.failure_reason == "ChildWorkflowExecutionFailed: Parent"
    assert parent.root_cause == "the issuing bank said no to a child"
    assert parent.children[0].run_id == (await describe("parent/child")).run_id
    assert (await describe("terminated")).root_cause == "stopped by an operator"
    assert (await describe("timed-out")).archival.failure_reason == "WorkflowExecutionTimedOut"


async def test_activities_get_their_own_durations_and_attempts(zoo, describe):
    record = await describe("busy")
    slow, quick, flaky, local = record.activities
    assert (slow.activity_id, quick.activity_id) == ("slow", "quick")
    events = (await zoo.client.get_workflow_handle("busy").fetch_history()).events
    times = {event.event_id: event.event_time.ToMilliseconds() for event in events}
    took = {
        ending.scheduled_event_id: times[event.event_id] - times[ending.scheduled_event_id]
        for event in events
        if (ending := event.activity_task_completed_event_attributes).scheduled_event_id
    }
    assert [each.duration_ms for each in (slow, quick, flaky)] == pytest.approx(
        [took[scheduled] for scheduled in sorted(took)], abs=1
    )
    assert slow.last_attempt_ms >= 1500
    assert (flaky.attempt, flaky.status, record.activity_retries) == (3, "COMPLETED", 2)
    assert (local.activity_type, local.local) == ("nap", True)
    assert (record.sdk_name, record.failure_types, record.root_cause) == (
        "temporal-python",
        ["Busy"],
        None,
    )


async def test_awkward_failures_are_archived_and_summarised(describe):
    assert (await describe("deep")).root_cause == "cause 119"
    assert (await describe("nul")).root_cause == "a\0b"
    long = await describe("long-message")
    assert set(long.truncated) == {"failureMessages", "rootCause"}
    assert len(msgspec.json.encode(long)) < 16_000


async def test_search_attributes_keep_their_types(zoo, describe):
    upsert, bare = await describe("upsert"), await describe("untyped")
    assert upsert.search_attributes == {
        "BuildIds": ANY,
        "Tier": "gold",
        "Count": 2,
        "Score": -1.25,
        "Due": "9999-12-31T00:00:00+00:00",
        "Born": "0001-01-02T00:00:00+00:00",
        "Tags": ["red", "blue"],
        "Notes": '{"note": "holds JSON"}',
    }
    assert bare.search_attribute_types == {
        "BuildIds": "KeywordList",
        "Notes": "Text",
        "Score": "Double",
        "Due": "Datetime",
    }
    other = await describe("other-type", namespace=zoo.other.namespace)
    assert (other.search_attributes["Tier"], other.search_attribute_types["Tier"]) == (3, "Int")


async def test_encrypted_runs_are_kept_and_not_indexed(zoo_site, describe):
    record = await describe("encrypted")
    assert record.payloads_encoded and record.failures_encoded
    assert (record.failure_messages, record.root_cause) == ([], None)
    assert SECRET.encode() not in msgspec.json.encode(record)
    assert not (await describe("failed")).payloads_encoded


async def test_payloads_never_reach_the_catalog(zoo_site):
    records = msgspec.json.encode(await zoo_site.records())
    assert b"third use" not in records and b"9007199254740993123" not in records


async def test_settings_leave_attributes_and_messages_out(embedded, zoo):
    await embedded.archive(
        zoo.namespace, index_search_attributes=False, index_failure_messages=False
    )
    records = msgspec.json.encode(await embedded.records())
    assert b"ActivityTaskFailed: charge" in records
    for text in (b"gold", b"issuing bank", b"by an operator"):
        assert text not in records


async def test_a_rebuilt_catalog_has_the_same_records(site, zoo):
    site.configure('[[rules]]\nworkflow_type = "Busy"\nsla = "1s"')
    await site.archive(zoo.namespace)
    before = await site.records()
    assert [record.workflow_id for record in before if record.sla_breached] == ["busy"]
    await site.drop_catalog()
    del site.env["HISTVAULT_CONFIG"]
    assert "histvault rebuild" in (await site.run("list", code=1)).err
    await site.run("rebuild")
    assert await site.records() == before


async def test_unknown_runs_are_named(zoo_site, zoo):
    key = RunKey(zoo.namespace, "busy", "00000000-0000-0000-0000-000000000001")
    assert key.run_id in (await zoo_site.run("show", *about(key), code=1)).err
    assert "'nobody'" in (await zoo_site.run("describe", "-w", "nobody", code=1)).err
    assert "not a UUID" in (await zoo_site.run("show", "-w", "busy", "-r", "7", code=2)).err


async def test_status_tells_the_time_left(zoo_site, zoo):
    (status,) = await zoo_site.json("status", "-n", zoo.namespace)
    assert status["runs"]["ARCHIVED"] == len(await zoo.runs())
    assert (
        timedelta(days=29, hours=23) < timedelta(seconds=status["secondsLeft"]) < timedelta(days=30)
    )

"""What reports and SQL count, and what they say of the rest."""

import uuid
from datetime import timedelta

import pytest

from histvault.analytics.reports import ReportRequest, answer
from histvault.analytics.sql import Scope, Tables
from histvault.errors import BadInput
from tests.histories import COMPLETED, events_of, failed, failure, payload, store_events
from tests.support import NOON

RETRIED = [
    ("ActivityTaskScheduled", {"activityType": {"name": "Charge"}}),
    ("ActivityTaskStarted", {"scheduledEventId": 2, "attempt": 4}),
    ("ActivityTaskFailed", {"scheduledEventId": 2, "failure": failure("Busy", "later")}),
]


@pytest.fixture
async def repo(embedded):
    async with embedded.repo() as repo:
        yield repo


async def report(repo, name, **options):
    return await answer(Tables(repo), ReportRequest(name, **options), None)


async def test_a_report_says_how_many_rows_are_left(repo, embedded):
    runs = [events_of(f"r{n}", COMPLETED, workflowType={"name": f"T{n}"}) for n in range(60)]
    await store_events(repo, *runs)
    assert (await report(repo, "cost")).rows_left == 10
    whole = await report(repo, "cost", limit=60)
    assert (len(whole.rows), whole.rows_left, whole.notes) == (60, 0, ())
    assert "first 50 of 60 rows" in (await embedded.run("report", "cost", "-o", "csv")).err


async def test_a_period_is_exact_in_every_table(repo):
    times = [NOON + timedelta(hours=n) for n in range(4)]
    await store_events(repo, *(events_of(str(at), *RETRIED, COMPLETED, at=at) for at in times))
    period = {"since": "2026-03-01T14:00:04+01:00", "until": "2026-03-01T14:00:04Z"}
    counted = await report(repo, "workflow-types", **period)
    assert (counted.rows, counted.since) == ([("Delivery", 1, 0)], times[1] + timedelta(seconds=4))
    assert (await report(repo, "activity-types", **period)).rows == [("Charge", 1, 1, 3)]
    assert (await report(repo, "last-failures", **period)).rows[0][:2] == ("Charge", 4)
    with pytest.raises(BadInput, match="period is empty"):
        await report(repo, "cost", since="1d", until="7d")


async def test_temporals_own_workflows_are_left_out_and_mentioned(repo):
    division = {"indexedFields": {"TemporalNamespaceDivision": payload("TemporalScheduler")}}
    system = events_of("scheduler", *RETRIED, COMPLETED, searchAttributes=division)
    await store_events(repo, system, events_of("ours", COMPLETED))
    cost = await report(repo, "cost")
    assert cost.rows[0][1:3] == (1, 1) and "left out: 1." in cost.notes[0]
    assert (await report(repo, "activity-types")).rows == []
    assert (await report(repo, "cost", system=True)).rows[0][1:3] == (6, 2)


async def test_failures_are_grouped_with_ids_and_numbers_masked(repo):
    causes = [
        lambda n: f"card of cus_{n * 7919:x}Qz declined for {n * 37.5:,} EUR",
        lambda n: f"order {uuid.uuid5(uuid.NAMESPACE_URL, str(n))} is not in stock",
        lambda n: f"dial 10.0.{n}.1:443 for {'abc'[n % 3]}.b@example.org: refused",
        lambda n: f"余额不足{n}元",
    ]
    runs = [
        events_of(f"r{n}", failed("Error", causes[n % 4](n)), at=NOON + timedelta(minutes=n))
        for n in range(100)
    ]
    await store_events(repo, *runs, events_of("fine", COMPLETED))
    rows = (await report(repo, "failures")).as_objects()
    assert [(row["cause"], row["runs"], row["workflow_id"]) for row in rows] == [
        ("余额不足#元", 25, "r99"),
        ("dial # for #: refused", 25, "r98"),
        ("order # is not in stock", 25, "r97"),
        ("card of # declined for # EUR", 25, "r96"),
    ]
    assert rows[0]["last_seen"] - rows[0]["first_seen"] == timedelta(minutes=96)
    assert rows[0]["example"] == "余额不足99元"


async def test_sql_names_events_and_refuses_what_can_never_match(repo):
    steps = [
        ("WorkflowExecutionSignaled", {"signalName": "approve"}),
        ("WorkflowExecutionUpdateAccepted", {"acceptedRequest": {"input": {"name": "reprice"}}}),
        ("WorkflowExecutionUpdateCompleted", {"acceptedEventId": 3}),
        ("MarkerRecorded", {"markerName": "Version"}),
        ("ChildWorkflowExecutionStarted", {"workflowType": {"name": "Ship"}}),
    ]
    await store_events(repo, events_of("run", *steps, failed("Error", "no")))

    async def rows(statement):
        return (await Tables(repo).query(Scope(), statement)).rows

    assert await rows("SELECT list(name ORDER BY event_id) FROM events") == [
        ([None, "approve", "reprice", "reprice", "Version", "Ship", None],)
    ]
    for statement, advice in {
        "FROM runs WHERE status = 'Failed'": "Write 'FAILED'",
        "FROM runs r WHERE r.status NOT IN ('FAILED', 'TimedOut')": "Write 'TIMED_OUT'",
        "FROM events WHERE 'EVENT_TYPE_TIMER_FIRED' = event_type": "Write 'TimerFired'",
        "SELECT event_json FROM events": "--payloads",
    }.items():
        with pytest.raises(BadInput, match=advice):
            await rows(statement)
    own = "SELECT count(*) FROM (SELECT lower(status) AS status FROM runs) WHERE status = 'failed'"
    assert (
        await rows(own) == await rows("SELECT count(*) FROM runs WHERE status = 'FAILED'") == [(1,)]
    )

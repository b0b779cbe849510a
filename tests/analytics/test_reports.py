"""SQL and reports, on workloads whose answers follow from how they were made."""

import asyncio
import csv
import io

import httpx
import pytest
import temporalio

from histvault.analytics.reports import REPORTS, ReportRequest, answer
from histvault.analytics.sql import Tables
from tests import workflows
from tests.support import wait_until_listed
from tests.zoo import finish


async def test_sql_sees_shared_events_once_and_csv_is_safe_in_a_spreadsheet(zoo_site, zoo):
    query = """SELECT count(*) FILTER (NOT shared_with_base) AS own, count(*) AS all_starts FROM events
        WHERE workflow_id = 'reused' AND event_type = 'WorkflowExecutionStarted'"""
    assert await zoo_site.json("sql", query) == [{"own": 6, "all_starts": 8}]
    query = "SELECT search_attributes['Tier'] AS tier, namespace FROM runs WHERE workflow_id = 'other-type'"
    assert await zoo_site.json("sql", query) == [{"tier": "3", "namespace": zoo.other.namespace}]
    printed = (
        await zoo_site.run("sql", "SELECT '=1+1' AS a, -1 AS b, 'x,\"y' AS c", "-o", "csv")
    ).out
    assert list(csv.reader(io.StringIO(printed)))[1] == ["'=1+1", "-1", 'x,"y']
    assert "nope" in (await zoo_site.run("sql", "SELECT nope FROM runs", code=2)).err
    assert "Did you mean 'cost'" in (await zoo_site.run("report", "costs", code=2)).err


async def test_sql_answers_what_people_first_type(zoo_site):
    tables = await zoo_site.json("sql", "-- What is there?\nSHOW TABLES;")
    assert [table["name"] for table in tables] == ["activities", "events", "runs"]
    joined = """SELECT r.status, a.status FROM runs r JOIN activities a USING (run_id)
        WHERE r.workflow_id = 'busy' LIMIT 1"""
    assert await zoo_site.json("sql", joined) == [{"status": "COMPLETED", "status_1": "COMPLETED"}]
    waits = "SELECT to_minutes(n) AS wait, n FROM range(90, 92) t(n) ORDER BY n DESC"
    assert await zoo_site.json("sql", "-", stdin=waits.encode("utf-8-sig")) == [
        {"wait": "01:31:00", "n": 91},
        {"wait": "01:30:00", "n": 90},
    ]
    assert "'t'" in (await zoo_site.run("sql", "SELECT 'infinity'::TIMESTAMP AS t", code=2)).err


async def test_a_reports_values_work_as_typed_or_are_refused(zoo_site):
    assert await zoo_site.json("report", "eviction", "--threshold", "1,000") == (
        await zoo_site.json("report", "eviction", "--threshold", "1000")
    )
    assert "500,000" in (await zoo_site.run("report", "cost", "--threshold", "1,5", code=2)).err
    assert "price" in (await zoo_site.run("report", "cost", "--price", "nan", code=2)).err
    assert await zoo_site.json("report", "cost", "--until", "0001-01-01") == []
    assert "is empty" in (await zoo_site.run("export", "", code=2)).err


async def test_each_report_on_a_hundred_checkouts(embedded, shop):
    """Each has four activities, but for ten whose second one fails."""
    await embedded.archive(shop.namespace)
    records = await embedded.records()
    durations = sorted(record.duration_ms for record in records)
    async with embedded.repo() as repo:
        tables = Tables(repo)
        rows = {name: (await answer(tables, ReportRequest(name), None)).rows for name in REPORTS}
        for name in REPORTS:
            assert (await answer(tables, ReportRequest(name), None, trend=True)).rows, name
            assert (await answer(tables, ReportRequest(name, until="2020-01-01"), None)).rows == []
    assert rows["workflow-types"] == [("Checkout", 100, 10)]
    assert rows["activity-types"] == [
        ("Charge", 100, 10, 0),
        ("Reserve", 100, 0, 0),
        ("Notify", 90, 0, 0),
        ("Ship", 90, 0, 0),
    ]
    assert rows["task-queues"] == [("shop", 100, 380)]
    assert rows["durations"] == [
        (
            "Checkout",
            pytest.approx(sum(durations) / 100, abs=0.5),
            *(durations[n] for n in (49, 94, 98, 99)),
            100,
        )
    ]
    assert rows["longest-activities"][0][1] == max(
        each.duration_ms for record in records for each in record.activities
    )
    assert rows["retry-policies"] == [(1000, 5, 380)]
    assert [(row[0], row[1], *row[3:5]) for row in rows["last-failures"]] == [
        ("Charge", 10, "CardDeclined", "card declined")
    ]
    assert rows["sdks"] == [("temporal-python", temporalio.__version__, 100, records[0].close_time)]
    assert [row[2:] for row in rows["worker-versions"]] == [
        (100, records[-1].close_time, records[0].close_time)
    ]
    assert rows["cost"] == [("Checkout", 480, 100, 0.024)]
    assert sum(row[1] for row in rows["daily"]) == 100


async def test_actions_of_children_retries_resets_and_local_activities(zoo_site, zoo_server, zoo):
    query = "SELECT workflow_id AS id, sum(actions) AS n FROM runs GROUP BY 1"
    actions = {row["id"]: row["n"] for row in await zoo_site.json("sql", query)}
    expected = {
        "busy": 1 + 2 + 3 + 1,
        "parent": 3,
        "parent/child": 2,
        "parent/child/child": 1,
        "upsert": 2,
        "reused": 8,
    }
    assert {name: actions[name] for name in expected} == expected
    async with httpx.AsyncClient(timeout=60) as http:
        assert (
            await http.get(f"{zoo_server.http}/api/v1/reports/cost")
        ).json() == await zoo_site.json("report", "cost")


async def test_eviction_strategies(embedded, client):
    sizes = (1000, 50_000, 500_000)
    async with workflows.worker(client):
        await asyncio.gather(
            *(finish(client, "Approval", size, id=f"size-{size}") for size in sizes)
        )
    await wait_until_listed(client, 3)
    await embedded.archive(client.namespace)
    # Just under the timeout, since a slow activity is a wait too.
    (row,) = await embedded.json("report", "eviction", "--min-wait", "7.5s")
    # At the wait each history holds three results, and a few kilobytes of events.
    held = [3 * size + 3000 for size in sizes]
    assert (row["runs"], row["long_waits"], row["never_replayed_bytes"], row["visible_misses"]) == (
        3,
        3,
        0,
        0,
    )
    assert row["sticky_tasks"] == 3 * 10 and row["max_history_bytes"] == pytest.approx(
        9 * 500_000, rel=0.01
    )
    assert row["always_replayed_bytes"] == pytest.approx(sum(held), rel=0.01)
    assert row["threshold_replayed_bytes"] == pytest.approx(held[2], rel=0.01)
    saved = row["never_cached_byte_seconds"] - row["always_cached_byte_seconds"]
    assert saved >= 7.9 * sum(held)
    assert (
        row["always_cached_byte_seconds"]
        < row["threshold_cached_byte_seconds"]
        < row["never_cached_byte_seconds"]
    )

"""What the scan may claim to have covered, when retention or the clock is against it."""

import json
from datetime import timedelta

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dev.processes import eventually
from histvault.model.retention import Retention
from histvault.model.times import now, parse_time
from histvault.producers.gaps import with_gap
from histvault.storage.ledger.summary import Summary
from tests.support import NOON, quick_runs, set_retention

DAY, MINUTE = timedelta(days=1), timedelta(minutes=1)
# Ten days past the namespace's retention.
LATER = 40 * DAY


@pytest.fixture
async def scanned(embedded, client):
    await quick_runs(client, 2)
    await embedded.archive(client.namespace)
    embedded.env["TEMPORAL_NAMESPACE"] = client.namespace
    return embedded


async def test_an_outage_that_outlasts_retention_is_a_gap_until_acknowledged(site, client):
    await quick_runs(client, 2)
    await site.archive(client.namespace)
    stopped, archive = now(), ("archive", "-n", client.namespace)
    assert "has a gap" in (await site.run("status", clock=LATER, code=1)).err
    assert (await site.json("reconcile", "--dry-run", clock=LATER, code=1))[0]["gaps"]
    assert (
        "archive` first" in (await site.run("acknowledge", "gaps", "-y", clock=LATER, code=1)).err
    )
    assert "has a gap" in (await site.run(*archive, clock=LATER, code=1)).err
    assert "has a gap" in (await site.run(*archive, clock=LATER)).err
    await site.drop_catalog()
    await site.run("rebuild", clock=LATER)
    (gap,) = (await site.json("reconcile", clock=LATER, code=1))[0]["gaps"]
    assert abs(parse_time(gap["start"]) - stopped) < MINUTE
    assert abs(parse_time(gap["end"]) - stopped - 10 * DAY) < 2 * MINUTE
    await site.run("acknowledge", "gaps", "-y", "--reason", "The disk was full.", clock=LATER)
    await site.run("status", clock=LATER)
    await site.run("reconcile", clock=LATER)
    (stated,) = json.loads((await site.run("attest", clock=LATER)).out)["namespaces"]
    assert [each["reason"] for each in stated["gaps"]] == ["The disk was full."]


async def test_a_gap_shows_on_the_overview_and_in_the_metrics(scanned, client):
    async with scanned.repo() as repo:
        time = repo.summary.namespace(client.namespace).first_scan_at
        await repo.change_summary(
            "gap found", lambda s: with_gap(s, client.namespace, time, time + MINUTE)
        )
    async with scanned.serving() as server, aiohttp.request("GET", server.http) as reply:
        page = await reply.text()
    assert "has a gap" in page and "Everything is archived" not in page
    with scanned.service("archive", "--follow") as service:
        await service.ready()
        await eventually(lambda: service.metrics().get("archival_open_gaps") == 1)


async def test_the_time_before_the_first_scan_is_no_gap(scanned):
    (stated,) = json.loads((await scanned.run("attest")).out)["namespaces"]
    assert not stated["gaps"]
    assert abs(parse_time(stated["coveredFrom"]) - now() + 30 * DAY) < 3 * MINUTE


async def test_a_retired_namespace_is_no_longer_counted_on(scanned, client):
    await scanned.run("namespace", "retire", client.namespace)
    (status,) = await scanned.json("status", clock=LATER)
    assert status["retired"] and status["secondsLeft"] is None
    assert (
        "Did you mean"
        in (await scanned.run("namespace", "retire", client.namespace[:-1], code=1)).err
    )
    await scanned.archive(client.namespace)
    assert not (await scanned.json("status"))[0]["retired"]


async def test_raising_retention_gives_closed_runs_no_more_time(embedded, client):
    await set_retention(client, DAY)
    embedded.configure('[[rules]]\ndelay = "10d"')
    await embedded.archive(client.namespace)
    (key,) = await quick_runs(client, 1)
    await set_retention(client, 30 * DAY)
    await embedded.archive(client.namespace)
    (record,) = await embedded.records()
    assert record.key == key and record.archival.due_at < record.close_time + DAY
    assert (await embedded.json("status"))[0]["secondsLeft"] < DAY.total_seconds()


async def test_shortening_retention_has_delayed_runs_judged_again(scanned, client):
    scanned.configure('[[rules]]\ndelay = "10d"')
    await quick_runs(client, 1, "delayed")
    assert (await scanned.json("archive"))["pending"] == 1
    await set_retention(client, DAY)
    assert (await scanned.json("archive", clock=0.7 * DAY))["archived"] == 1


async def test_a_scan_with_its_clock_ahead_is_not_believed_afterwards(scanned, client):
    await scanned.run("archive", clock=LATER, code=1)
    (status,) = await scanned.json("status", code=1)
    assert status["scannedUntil"] is None and status["oldestUnarchivedAgeSeconds"] > 0
    await quick_runs(client, 1, "after")
    assert (await scanned.json("archive"))["archived"] == 1
    (status,) = await scanned.json("status")
    assert now() - 5 * MINUTE < parse_time(status["scannedUntil"]) < now()


async def test_a_clock_that_is_behind_hides_no_run(scanned, client):
    await quick_runs(client, 1, "after")
    assert (await scanned.json("reconcile", "--dry-run", clock=-10 * MINUTE, code=1))[0][
        "missing"
    ] == 1
    assert (await scanned.json("archive", clock=-10 * MINUTE))["archived"] == 1


async def test_a_clock_that_is_ahead_expires_nothing_by_itself(scanned):
    scanned.configure('[[rules]]\nkeep = "20d"')
    assert (
        "--trust-clock"
        in (await scanned.run("expire", "-y", "--accept-rules", clock=LATER, code=1)).err
    )
    assert await scanned.json("count") == {"count": 2}
    assert (await scanned.json("expire", "-y", "--trust-clock", clock=LATER))["runs"] == 2


hours = st.integers(0, 200).map(lambda number: timedelta(hours=number))


@given(st.lists(st.tuples(hours, hours.filter(bool)), min_size=1, max_size=6), hours)
def test_no_run_is_deleted_before_the_horizon_has_passed_it(changes, closed_after):
    retention, time, closed, applied = Retention(), NOON, NOON + closed_after, None
    for wait, period in changes:
        applied = period if applied is None or time <= closed else applied
        retention, time = retention.changed_to(period.total_seconds(), time), time + wait
    assert retention.shortest_for(closed) <= applied
    assert retention.horizon(max(time, closed + applied) + MINUTE) > closed


@given(st.lists(st.tuples(hours, hours), max_size=8), hours)
def test_gaps_and_the_coverage_account_for_every_doubtful_time(spans, probe):
    first_scan = NOON + timedelta(hours=20)
    summary = Summary().with_namespace("shop", first_scan_at=first_scan, covered_from=NOON)
    for start, end in spans:
        summary = with_gap(summary, "shop", NOON + start, NOON + end)
    time = NOON + probe + MINUTE
    is_doubtful = any(start < probe + MINUTE < end for start, end in spans)
    in_gap = any(gap.start < time < gap.end for gap in summary.gaps)
    assert in_gap == (is_doubtful and time > first_scan)
    assert in_gap or not is_doubtful or time < summary.namespace("shop").covered_from

"""Finding closed runs, when Temporal's index is late or wrong."""

from datetime import timedelta

import pytest

from dev.processes import eventually
from dev.proxy import temporal_proxy
from histvault.model.record import State
from histvault.model.times import EPOCH, now, whole_second
from histvault.producers import listing, scan
from histvault.producers.listing import Lister
from histvault.storage.metadata import Checkpoint
from histvault.temporal import client as temporal_client
from tests.support import editing_replies, quick_runs

LIST = "ListWorkflowExecutions"


@pytest.fixture
def eager_checkpoint(monkeypatch):
    """The checkpoint passes runs that closed a moment ago."""
    monkeypatch.setattr(scan, "SETTLING_TIME", timedelta(0))


async def a_second_passes():
    later = whole_second(now()) + timedelta(seconds=1)
    await eventually(lambda: now() > later)


async def test_windows_go_oldest_first_and_cover_everything(embedded, shop, monkeypatch):
    monkeypatch.setattr(listing, "RUNS_PER_WINDOW", 20)
    monkeypatch.setattr(temporal_client, "PAGE_SIZE", 7)
    seen, window, start, windows = [], [], EPOCH, 0
    async with embedded.archiver(max_visibility_rps=0) as archiver:
        lister = Lister(archiver.temporal, shop.namespace, system_workflows=True)
        async for page, until in lister.walk(EPOCH, whole_second(now()) + timedelta(seconds=1)):
            window += page
            if until:
                assert all(start <= run.close_time < until for run in window)
                seen, windows, window, start = seen + window, windows + bool(window), [], until
    assert sorted(run.workflow_id for run in seen) == sorted(f"order-{n}" for n in range(100))
    assert windows > 1


async def test_rows_that_the_scan_missed_are_found_by_the_next_archive(
    site, stack, client, eager_checkpoint
):
    def end_the_page_early(_, page):
        del page.executions[2:]

    await quick_runs(client, 5)
    await a_second_passes()
    async with temporal_proxy(
        stack.temporal.address, editing_replies(LIST, end_the_page_early)
    ) as address:
        assert await site.archive(client.namespace, address) == {"archived": 2}
    assert await site.archive(client.namespace) == {"archived": 3}


async def test_a_closed_run_that_is_listed_as_running_is_archived(site, stack, client):
    (key,) = await quick_runs(client, 1)
    await client.start_workflow("Wait", id="really-running", task_queue="nobody")

    def stuck_as_running(request, page):
        if "Running" in request.query:
            page.executions.add(
                execution={"workflow_id": key.workflow_id, "run_id": key.run_id}, status=1
            )
        else:
            del page.executions[:]

    async with temporal_proxy(
        stack.temporal.address, editing_replies(LIST, stuck_as_running)
    ) as address:
        assert await site.archive(client.namespace, address) == {"archived": 1}
    assert [record.key for record in await site.records()] == [key]


async def test_reconcile_reports_what_is_missing_and_then_mends_it(site, client):
    await quick_runs(client, 2)
    await site.archive(client.namespace)
    await quick_runs(client, 3, "missed")
    namespace = ("-n", client.namespace)
    for options in (["--dry-run"], []):
        (found,) = await site.json("reconcile", *namespace, *options, code=1)
        assert (found["archived"], found["missing"], found["lost"]) == (2, 3, 0)
    (found,) = await site.json("reconcile", *namespace)
    assert (found["archived"], found["missing"]) == (5, 0)


async def test_follow_archives_sweeps_and_survives_a_rebuild(site, client):
    site.configure('[[rules]]\nworkflow_type = "Slow"\ndelay = "3s"')
    with site.service("archive", "--follow", "-n", client.namespace) as follower:
        await follower.ready()
        await quick_runs(client, 1, "delayed", workflow_type={"name": "Slow"})
        await quick_runs(client, 1)
        await eventually(lambda: follower.metrics().get("archival_workflows_archived_total") == 2)
        (delayed,) = (record for record in await site.records() if record.workflow_type == "Slow")
        assert delayed.archival.archived_at >= delayed.close_time + timedelta(seconds=3)

        await site.drop_catalog()
        await quick_runs(client, 1, "meanwhile")
        await eventually(lambda: follower.logged("waiting until the archive"))
        await site.run("rebuild")
        await eventually(lambda: follower.metrics()["archival_workflows_archived_total"] >= 3)
        assert await follower.stop() == 0
    assert [record.state for record in await site.records()] == [State.ARCHIVED] * 3


async def test_a_backfill_keeps_only_a_few_pages_ahead_of_the_consumers(
    embedded, shop, monkeypatch
):
    class NobodyConsumes:
        may_drop_events = True

        async def send(self, events):
            pages.append(events)
            return []

        async def caught_up(self):
            raise InterruptedError

    monkeypatch.setattr(temporal_client, "PAGE_SIZE", 7)
    pages = []
    async with embedded.archiver(max_visibility_rps=0) as archiver:
        lister = Lister(archiver.temporal, shop.namespace, system_workflows=True)
        backfill = scan.Scan(lister, NobodyConsumes(), archiver.repo, Checkpoint()).backfill
        with pytest.raises(InterruptedError):
            await backfill(until=whole_second(now()) + timedelta(seconds=1))
    assert sum(map(len, pages)) == 7 * (scan._PAGES_AHEAD + 1)

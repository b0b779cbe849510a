import json
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio.common import SearchAttributePair, TypedSearchAttributes

from dev.samples import MERCHANT
from histvault import Archive, Rerun
from histvault.temporal.connection import Connection
from tests.made_up import history_of, payload
from tests.payments import QUEUE, Shop, store_from
from tests.support import NOON, about, made_up_key, store_runs


@asynccontextmanager
async def rerunning(repo, client):
    address = client.service_client.config.target_host
    async with Rerun.open(Archive(repo), Connection(address)) as job:
        yield job


async def rerun(repo, client, runs, **options):
    async with rerunning(repo, client) as job:
        await job.plan(runs, **options)
        async for _ in job.execute(100):
            pass
    return job.runs


async def paid(repo, client, name, order=None, **options):
    handle = await client.start_workflow(
        "Payment", order or {}, id=name, task_queue=QUEUE, **options
    )
    return await store_from(repo, client, handle)


def new_run(client, run):
    return client.get_workflow_handle(run.workflow_id, run_id=run.new_run_id)


async def test_it_warns_asks_and_starts_the_run_as_it_was(embedded, client):
    shop = Shop(client)
    async with shop.worker(), embedded.repo() as repo:
        key = await paid(
            repo,
            client,
            "order",
            {"card": "é"},
            memo={"customer": "c-1"},
            search_attributes=TypedSearchAttributes([SearchAttributePair(MERCHANT, "M7")]),
            execution_timeout=timedelta(hours=3),
            run_timeout=timedelta(hours=2),
            task_timeout=timedelta(seconds=33),
            static_summary="One order",
        )
        archived, shop.is_mended = await embedded.histories(), True
        declined = await embedded.run("rerun", *about(key), stdin=b"n\n", code=1)
        assert "would happen again: charge (1 time)" in declined.err and shop.calls["charge"] == 1
        (done,) = await embedded.json("rerun", "-n", key.namespace, "-w", "order", stdin=b"y\n")
        await client.get_workflow_handle("order", run_id=done["newRunId"]).result()
        (again,) = await rerun(repo, client, [key], again=True)
    assert "succeeded since" in again.reason and shop.calls["charge"] == 2
    old, new = [
        (await client.get_workflow_handle("order", run_id=each).fetch_history()).events[0]
        for each in (key.run_id, done["newRunId"])
    ]
    for name in "input memo search_attributes task_queue workflow_execution_timeout workflow_run_timeout workflow_task_timeout".split():  # noqa: SIM905
        assert getattr(old.workflow_execution_started_event_attributes, name) == getattr(
            new.workflow_execution_started_event_attributes, name
        )
    assert new.links[0].workflow_event.run_id == key.run_id
    assert new.user_metadata == old.user_metadata and await embedded.histories() == archived
    audit = json.loads((embedded.folder / "data/audit.jsonl").read_text().splitlines()[-1])
    assert (audit["action"], audit["runId"]) == ("rerun", key.run_id)


async def test_repeating_it_starts_nothing_twice(site, client):
    shop, failed = Shop(client), "ExecutionStatus = 'Failed'"
    async with shop.worker(), site.repo() as repo:
        await paid(repo, client, "order")
        async with rerunning(repo, client) as slower:
            await slower.plan(failed)
            (first,) = await rerun(repo, client, failed)
            assert [run.outcome async for run in slower.execute()] == ["passed over"]
        await store_from(repo, client, new_run(client, first))
        assert [run.outcome for run in await rerun(repo, client, failed)] == ["passed over"] * 2
        assert shop.calls["charge"] == 2
        latest, older = await rerun(repo, client, failed, again=True)
        assert (latest.outcome, older.outcome) == ("started", "passed over")


async def test_runs_that_temporal_no_longer_has(embedded, client):
    gone, is_open, done, child, refused = keys = [
        made_up_key(n, client.namespace) for n in range(5)
    ]
    later = done._replace(run_id=made_up_key(9).run_id)
    start = {"task_queue": {"name": "nobody"}, "header": {"fields": {"trace": payload("t-1")}}}
    parent = {"workflow_id": gone.workflow_id, "run_id": gone.run_id}
    unknown = {"indexed_fields": {"Unknown": payload("x")}}
    own = {child: {"parent_workflow_execution": parent}, refused: {"search_attributes": unknown}}
    await client.start_workflow("Wait", id=is_open.workflow_id, task_queue="nobody")
    async with embedded.repo() as repo:
        histories = {k: history_of(k, failure="no", **start, **own.get(k, {})) for k in keys}
        await store_runs(repo, histories | {later: history_of(later, closed=NOON + timedelta(1))})
        runs = {run.key: run for run in await rerun(repo, client, keys)}
        assert "--succeeded" in (await rerun(repo, client, [later]))[0].reason
    assert "is open" in runs[is_open].reason and "succeeded since" in runs[done].reason
    assert "parent is in this plan" in runs[child].reason
    assert runs[refused].outcome == "refused" and "Unknown" in runs[refused].reason
    first = (await new_run(client, runs[gone]).fetch_history()).events[0]
    assert first.workflow_execution_started_event_attributes.header.fields["trace"] == payload(
        "t-1"
    )


async def test_resuming_skips_finished_steps_or_says_why_not(embedded, client):
    shop = Shop(client)
    async with shop.worker(), embedded.repo() as repo:
        key = await paid(repo, client, "order")
        refunded = await paid(repo, client, "refunded", {"refund": True})
        gone, shop.is_mended = made_up_key(0, client.namespace), True
        await store_runs(repo, {gone: (await embedded.histories())[key]})
        (wrong,) = await rerun(repo, client, [key], from_event=6)
        assert "The nearest are 4 and 10" in wrong.reason
        async with rerunning(repo, client) as job:
            assert (await job.plan([key], from_event=4))[0].repeats == {"charge": 1}
        runs = {
            r.key: r for r in await rerun(repo, client, [key, refunded, gone], from_failure=True)
        }
        await new_run(client, runs[key]).result()
    assert (runs[key].from_event, runs[key].repeats, shop.calls["charge"]) == (10, {}, 2)
    assert "it ran refund" in runs[refunded].reason
    assert "enableGlobalNamespace" in runs[gone].reason and runs[gone].outcome == "refused"

"""One suite for both catalogs."""

import asyncio
from datetime import timedelta

import pytest
from aiohttp import web

from dev.processes import eventually
from histvault import Archive
from histvault.errors import CatalogLost, Outage, Refusal
from histvault.filters.fields import IS_ARCHIVED, NEWEST_FIRST, STATE
from histvault.filters.tree import all_of
from histvault.model.record import Archival, Record, State
from histvault.runtime.tasks import cancel_all
from histvault.settings import Settings
from histvault.storage.catalogs import open_catalog, sqlite_query
from histvault.storage.catalogs.base import Conflict, Stored, Write
from tests.support import NOON, made_up_history, made_up_key, serving, store_runs


def record_of(key, state=State.ARCHIVED, **fields):
    return Record(**key._asdict(), **{"close_time": NOON, **fields}, archival=Archival(state))


@pytest.fixture
async def catalog(site):
    async with site.repo() as repo:
        yield repo.catalog


async def test_swap_needs_the_current_version(catalog):
    key = made_up_key(1)
    first, second = record_of(key, State.IN_PROGRESS), record_of(key)
    (created,) = await catalog.swap([Write(key.digest, None, first)])
    assert await catalog.swap([Write(key.digest, None, second)]) == [Conflict()]
    assert isinstance((await catalog.swap([Write(key.digest, created, second)]))[0], Stored)
    assert await catalog.swap([Write(key.digest, created, first)]) == [Conflict()]
    found = await catalog.get([key.digest, made_up_key(2).digest])
    assert {digest: stored.record for digest, stored in found.items()} == {key.digest: second}


async def test_the_change_token_follows_records_alone(catalog):
    key, tokens = made_up_key(1), [await catalog.change_token()]
    for state in (State.IN_PROGRESS, State.ARCHIVED):
        await catalog.update([key.digest], lambda *_, state=state: record_of(key, state))
        tokens.append(await catalog.change_token())
    await catalog.set_metadata("a", b"1")
    assert len(set(tokens)) == 3 and await catalog.change_token() == tokens[-1]


async def test_items_of_metadata_are_read_together(catalog):
    assert await catalog.metadata_of(["a"]) == [None]
    await catalog.set_metadata("a", b"1")
    await catalog.set_metadata("c", b"3")
    assert await catalog.metadata_of(["c", "b", "a"]) == [b"3", None, b"1"]


async def test_concurrent_updates_all_apply(catalog):
    key = made_up_key(1)

    def one_more(_, record):
        record = record or record_of(key)
        return record.with_archival(attempts=record.archival.attempts + 1)

    await asyncio.gather(*(catalog.update([key.digest], one_more) for _ in range(8)))
    assert (await catalog.get([key.digest]))[key.digest].record.archival.attempts == 8


async def test_an_update_never_answers_with_a_record_that_was_only_presumed(catalog):
    key = made_up_key(1)
    outdated = await catalog.update([key.digest], lambda *_: record_of(key))
    current = await catalog.update([key.digest], lambda *_: record_of(key, State.ERASED))
    assert await catalog.update([key.digest], lambda *_: None, outdated) == current


async def test_an_erased_record_is_found_among_many_as_soon_as_it_is_written(catalog):
    kept, erased = made_up_key(1), made_up_key(2)
    # They share the start of its digest, which is all that SQLite indexes.
    absent = [f"{erased.digest[:12]}{number:052x}" for number in range(12_000)]
    await catalog.update([kept.digest], lambda *_: record_of(kept))
    await catalog.update([erased.digest], lambda *_: record_of(erased, State.ERASED))
    assert await catalog.has_erased([*absent, erased.digest])
    assert not await catalog.has_erased([*absent, kept.digest])


async def test_paging_through_equal_close_times_has_no_gap_and_no_repeat(catalog):
    keys = [made_up_key(number) for number in range(2500)]
    await catalog.swap([Write(key.digest, None, record_of(key)) for key in keys])
    await catalog.refresh()
    seen, after = [], None
    while True:
        records, after = await catalog.search(IS_ARCHIVED, NEWEST_FIRST, 7, after)
        seen += [record.key for record in records]
        if after is None:
            break
    assert seen == keys[::-1]


async def test_tallies_group_and_find_the_earliest(catalog):
    states = [State.ARCHIVED, State.FAILED, State.FAILED]
    records = [
        record_of(made_up_key(n), state, close_time=NOON + timedelta(hours=n))
        for n, state in enumerate(states)
    ]
    await catalog.swap([Write(record.key.digest, None, record) for record in records])
    await catalog.refresh()
    assert await catalog.count(all_of()) == 3
    assert sorted(await catalog.tally(all_of(), [STATE])) == [
        (("ARCHIVED",), 1, NOON),
        (("FAILED",), 2, NOON + timedelta(hours=1)),
    ]


@pytest.mark.parametrize("few", [1, 2000], ids=["many matches", "few matches"])
async def test_each_index_finds_what_a_scan_would(site, monkeypatch, few):
    monkeypatch.setattr(sqlite_query, "_FEW", few)
    records = [
        record_of(
            made_up_key(n),
            close_time=NOON + timedelta(seconds=n),
            duration_nanos=n * 7 % 12 * 10**9 if n else None,
            failure_types=["Oops"] * (n % 3 == 0),
            failure_messages=["gave up"] * (n % 4 == 0),
            parent_workflow_id="parent" if n % 5 == 0 else None,
            root_workflow_id=f"root-{n % 2}",
            search_attributes={"Tier": "gold"} if n < 9 else {},
            search_attribute_types={"Tier": "Keyword"} if n < 9 else {},
        )
        for n in range(12)
    ]
    expected = {
        "FailureType = 'Oops'": [9, 6, 3, 0],
        "FailureType != 'Oops' AND FailureMessage CONTAINS 'gave up'": [8, 4],
        "FailureType = 'Oops' OR FailureMessage = 'gave'": [9, 8, 6, 4, 3, 0],
        "FailureType = 'Oops' OR RootWorkflowId = 'root-1'": [11, 9, 7, 6, 5, 3, 1, 0],
        "ParentWorkflowId = 'parent' AND RootWorkflowId = 'root-0'": [10, 0],
        "ParentWorkflowId STARTS_WITH 'par'": [10, 5, 0],
        "ExecutionDuration > '8s'": [10, 5, 3],
        "RootWorkflowId = 'root-0' ORDER BY ExecutionDuration DESC": [10, 8, 6, 4, 2, 0],
        "RootWorkflowId = 'root-0' ORDER BY ExecutionDuration": [2, 4, 6, 8, 10, 0],
        "Tier IS NULL": [11, 10, 9],
    }
    async with site.repo() as repo:
        await repo.catalog.swap([Write(record.key.digest, None, record) for record in records])
        await repo.catalog.refresh()
        archive = Archive(repo)
        for query, numbers in expected.items():
            found, cursor = [], ""
            while cursor is not None:
                page = await archive.search(query, 2, cursor)
                found, cursor = found + page.runs, page.next_cursor
            assert found == [records[number] for number in numbers], query
            assert (await archive.count(query)).count == len(numbers)


async def test_attribute_names_that_clash_as_paths_are_both_indexed(catalog):
    names = {"a": "x", "a.b": "y", "c d": "z"}
    record = record_of(
        made_up_key(1),
        search_attributes=names,
        search_attribute_types=dict.fromkeys(names, "Keyword"),
    )
    stored = await catalog.update([record.key.digest], lambda *_: record)
    assert stored[record.key.digest].record == record
    assert {field.name for field in await catalog.attributes()} == names.keys()


async def test_a_replaced_catalog_fails_old_writers_and_forgets_checkpoints(site, catalog):
    key = made_up_key(1)
    await catalog.set_metadata("scan/shop", b"{}")
    (stored,) = await catalog.swap([Write(key.digest, None, record_of(key))])
    assert await catalog.metadata("scan/shop") == b"{}"
    await (site.opensearch("DELETE", "-records-*") if site.is_cluster else site.drop_catalog())
    async with site.repo("rebuild") as new:
        await new.catalog.swap([Write(key.digest, None, record_of(key))])
        assert await new.catalog.metadata("scan/shop") is None
        with pytest.raises(CatalogLost):
            await catalog.swap([Write(key.digest, stored, record_of(key, State.FAILED))])
        with pytest.raises(CatalogLost):
            await catalog.get([key.digest])


async def test_many_may_create_an_archive_at_once(site):
    async def start():
        async with site.repo() as repo:
            return (await repo.catalog.identity()).archive_id

    # Entered first and left last, so that the others' environments do not unwind out of order.
    with site.environment():
        assert len(set(await asyncio.gather(*(start() for _ in range(4))))) == 1


async def test_a_catalog_of_another_archive_is_refused(site, tmp_path):
    key, other = made_up_key(1), str(tmp_path / "other")
    async with site.repo() as repo:
        await store_runs(repo, {key: made_up_history(key)})
    assert "not in the store" in (await site.run("list", "--store", other, code=2)).err
    async with site.repo(store=other, catalog=f"{other}.sqlite"):
        pass
    error = (await site.run("list", "--store", other, code=1)).err
    assert "another archive" in error and "histvault rebuild" in error


async def test_opensearch_holds_the_record_behind_the_archived_alias(cluster, shop):
    await cluster.archive(shop.namespace)
    wanted = await cluster.json("describe", "-n", shop.namespace, "-w", "order-7")
    merchant = wanted["searchAttributes"]["merchantId"]
    query = {"query": {"term": {"typedAttributes.Keyword.merchantId": merchant}}}
    hits = (await cluster.opensearch("POST", "-archived/_search", query, size="100"))["hits"][
        "hits"
    ]
    documents = [
        {k: v for k, v in hit["_source"].items() if k not in ("typedAttributes", "archivalLagMs")}
        for hit in hits
    ]
    assert wanted in documents and len(documents) < 100


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (403, "security_exception", Refusal),
        (403, "cluster_block_exception", Outage),
        (429, "rejected_execution_exception", Outage),
    ],
)
async def test_opensearchs_refusals_are_told_from_its_outages(status, error, kind):
    async def answer(_):
        return web.json_response({"error": {"type": error, "reason": "no"}}, status=status)

    async with serving(answer) as url:
        catalog = open_catalog(Settings(catalog=url))
        with pytest.raises(kind, match=error):
            await catalog.identity()
        await catalog.close()


async def test_a_refresh_that_failed_on_a_shard_is_repeated():
    failures = [0, 1]

    async def answer(_):
        return web.json_response({"_shards": {"failed": failures.pop()}})

    async with serving(answer) as url:
        catalog = open_catalog(Settings(catalog=url))
        await catalog.refresh()
        await catalog.close()
    assert not failures


async def test_an_abandoned_search_frees_sqlites_thread(embedded):
    endless = (
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
    )
    began = []

    def search(query):
        began.append(True)
        return query._database.execute(endless).fetchall()

    async with embedded.repo() as repo:
        searching = asyncio.create_task(repo.catalog._query(search))
        await eventually(lambda: began)
        await cancel_all([searching])
        assert await repo.catalog.count(all_of()) == 0

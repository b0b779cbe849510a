"""Compaction, erasure, expiry, migration and rebuild, on both back ends."""

import asyncio
import itertools
import random
from datetime import timedelta

import pytest

from dev.processes import eventually
from histvault.errors import Outage
from histvault.model.close_event import CloseEvent
from histvault.model.runs import Namespace
from histvault.model.times import now
from histvault.runtime.audit import AuditLog
from histvault.storage import layout
from histvault.storage.packs import writer
from histvault.storage.packs.copies import fresh_copy
from histvault.storage.packs.histories import read_history
from histvault.storage.packs.indexing import Parsed
from histvault.storage.packs.packer import Packer
from histvault.storage.upkeep import compaction, erasure
from histvault.storage.upkeep.rebuild import rebuild
from tests.support import (
    NOON,
    about,
    everything_written,
    listing,
    made_up_history,
    made_up_key,
    plan_of,
    quick_runs,
    store_runs,
)

KEYS = [made_up_key(number) for number in range(6)]
HISTORIES = {key: made_up_history(key) for key in KEYS}


@pytest.fixture
async def filled(site):
    """Three packs of two runs each."""
    async with site.repo() as repo:
        for start in (0, 2, 4):
            await store_runs(repo, {key: HISTORIES[key] for key in KEYS[start : start + 2]})
    return site


async def test_compaction_merges_a_day_and_a_reader_follows_the_move(filled):
    stale = (await filled.records())[0]
    assert (await filled.json("compact", "--dry-run"))["plan"][0]["packs"] == 3
    assert len(await filled.packs()) == 3
    await filled.run("compact", "--yes")
    assert len(await filled.packs()) == 1 and await filled.histories() == HISTORIES
    async with filled.repo() as repo:
        assert await read_history(repo, stale) == HISTORIES[stale.key]


async def test_a_trickle_is_compacted_by_a_long_running_process(embedded, client):
    keys = [made_up_key(number, client.namespace) for number in range(20)]
    async with embedded.repo() as repo:
        for key in keys:
            await store_runs(repo, {key: made_up_history(key, closed=now())})
    arguments = ("archive", "--follow", "-n", client.namespace)
    with embedded.service(*arguments, HISTVAULT_COMPACT_PAUSE_SECONDS="1") as follower:
        await eventually(lambda: follower.logged("compacted"))
    assert len(await embedded.packs()) <= 2 and len(await embedded.histories()) == 20


async def test_compaction_indexes_a_run_that_has_no_record(filled, monkeypatch):
    async def crash(*_):
        raise Outage("The catalog", "down")

    orphan = made_up_key(99)
    async with filled.repo() as repo:
        with monkeypatch.context() as patch, pytest.raises(Outage):
            patch.setattr("histvault.storage.packs.writer.commit_records", crash)
            await store_runs(repo, {orphan: made_up_history(orphan)})
    await filled.run("compact", "--yes")
    assert orphan in await filled.histories()


@pytest.mark.parametrize(
    "arguments",
    [("erase", *about(KEYS[0])), ("expire",), ("compact",), ("migrate", "--to", "cold")],
)
async def test_destructive_commands_ask_first(embedded, arguments):
    async with embedded.repo() as repo:
        for key in KEYS[:2]:
            await store_runs(repo, {key: HISTORIES[key]})
    embedded.configure('[stores]\ncold = "cold"\n[[rules]]\nkeep = "1d"')
    names = [ref.name for ref in await embedded.packs()]
    plan = (await embedded.run(*arguments, "--dry-run")).out.splitlines()[:-1]
    assert "--yes" in (await embedded.run(*arguments, code=2)).err
    assert (await embedded.run(*arguments, stdin=b"n\n", code=1)).out.splitlines()[
        : len(plan)
    ] == plan
    assert [ref.name for ref in await embedded.packs()] == names
    assert not (embedded.folder / "cold").exists()
    await embedded.run(*arguments, stdin=b"y\n")
    assert [ref.name for ref in await embedded.packs()] != names


async def test_erasure_leaves_no_trace_and_survives_rescan_and_rebuild(site, client):
    kept = await quick_runs(client, 40, "kept")
    gone = [(await quick_runs(client, 1, "forget-me"))[0] for _ in range(2)]
    await site.archive(client.namespace)
    async with site.archiver(redo_before=now()) as archiver:
        await archiver.archive([CloseEvent(*gone[0])])
    assert b"forget-me" in await everything_written(site)

    assert (await site.json("erase", "-n", client.namespace, "-w", "forget-me-0", "--yes"))[
        "runs"
    ] == 2
    assert "was erased" in (await site.run("show", *about(gone[0]), code=1)).err
    assert (await site.archive(client.namespace))["erased"] == 2
    for _ in range(2):
        stored = await everything_written(site)
        assert b"forget-me" not in stored and not any(key.run_id.encode() in stored for key in gone)
        assert (await site.histories()).keys() == set(kept)
        await site.drop_catalog()
        await site.run("rebuild")
        assert (await site.archive(client.namespace))["erased"] == 2


async def test_erasure_finds_a_copy_that_closed_on_another_day(filled):
    async with filled.repo() as repo:
        await store_runs(
            repo, {KEYS[0]: made_up_history(KEYS[0], NOON + timedelta(days=1), version=2)}
        )
    await filled.run("erase", *about(KEYS[0]), "--yes")
    assert KEYS[0].workflow_id.encode() not in await everything_written(filled)


async def test_an_interrupted_erasure_is_finished_by_the_next_pass(filled, monkeypatch):
    async def crash(*_):
        raise Outage("The process", "killed")

    async with filled.repo() as repo:
        plan = await plan_of(repo, KEYS[0])
        with monkeypatch.context() as patch, pytest.raises(Outage):
            patch.setattr(erasure, "apply_tombstone", crash)
            await erasure.erase(repo, plan, AuditLog(repo.settings))
        half_written = f"{layout.new_pack_name(layout.Day('shop', NOON.date()))}.1.partial"
        await repo.stores["default"].put(half_written, HISTORIES[KEYS[0]])
    assert await filled.json("count") == {"count": 5}
    await filled.run("compact", "--yes")
    assert KEYS[0].workflow_id.encode() not in await everything_written(filled)


async def test_a_restored_catalog_learns_of_erasures_and_finds_moved_runs(embedded):
    async with embedded.repo() as repo:
        await store_runs(repo, HISTORIES)
    catalog = embedded.folder / "data/catalog.sqlite"
    backup = catalog.read_bytes()
    await embedded.run("erase", *about(KEYS[0]), "--yes")
    catalog.write_bytes(backup)
    assert await embedded.histories() == {key: HISTORIES[key] for key in KEYS[1:]}


async def test_migration_resumes_and_takes_the_tombstones_along(filled, monkeypatch):
    await filled.run("erase", *about(KEYS[0]), "--yes")
    filled.configure('[stores]\ncold = "cold"')
    monkeypatch.setattr(compaction, "MERGED_PACK_BYTES", 1)
    async with filled.repo() as repo:
        plan = await compaction.plan_migration(repo, "default", "cold", None, None)
        del plan.groups[1:]
        await compaction.execute(repo, plan)
    assert {record.archival.store_id for record in await filled.records()} == {
        "default",
        "cold",
        "",
    }
    await filled.run("migrate", "--to", "cold", "--yes")

    filled.configure("")
    filled.env["HISTVAULT_STORE"] = str(filled.folder / "cold")
    await filled.drop_catalog()
    await filled.run("rebuild")
    assert await filled.histories() == {key: HISTORIES[key] for key in KEYS[1:]}
    assert (await filled.json("status"))[0]["runs"]["ERASED"] == 1


async def test_a_copied_bucket_opens_after_a_rebuild(cluster, embedded, shop):
    await cluster.archive(shop.namespace)
    expected = await cluster.histories()
    async with cluster.repo() as repo:
        for name, _ in await listing(bucket := repo.stores["default"]):
            path = embedded.folder / "data/store" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(await bucket.get(name))
    assert "histvault rebuild" in (await embedded.run("archive", "-n", shop.namespace, code=1)).err
    assert (await embedded.json("rebuild"))["runs"] == 100
    assert await embedded.histories() == expected


async def test_rebuild_moves_an_archive_from_sqlite_to_opensearch(cluster, embedded, shop):
    await embedded.archive(shop.namespace)
    cluster.env["HISTVAULT_STORE"] = str(embedded.folder / "data/store")
    records = await embedded.records()
    await cluster.run("rebuild")
    assert await cluster.records() == records
    assert "no longer serves this archive" in (await embedded.run("count", code=1)).err


async def test_rebuild_enriches_anew(filled):
    filled.configure('[[rules]]\nsla = "1s"')
    await filled.run("rebuild")
    assert [record.sla_breached for record in await filled.records()] == [True] * 6


async def test_an_unfinished_rebuild_refuses_searches_and_deletions_but_not_writes(filled):
    await filled.drop_catalog()
    async with filled.repo("rebuild") as repo:
        for arguments in (
            ["list"],
            ["count"],
            ["compact", "--yes"],
            ["erase", *about(KEYS[0]), "--yes"],
        ):
            assert "being rebuilt" in (await filled.run(*arguments, code=1)).err
        new = made_up_key(50)
        await asyncio.gather(store_runs(repo, {new: made_up_history(new)}), rebuild(repo))
    assert await filled.json("count") == {"count": 7}


@pytest.mark.parametrize("seed", range(8))
async def test_a_second_compaction_does_nothing(embedded, monkeypatch, seed):
    chance, numbers = random.Random(seed), itertools.count()
    for name, value in (
        ("SMALL_PACK_BYTES", 4000),
        ("MERGED_PACK_BYTES", 8000),
        ("MAX_RUNS_PER_PACK", 40),
    ):
        monkeypatch.setattr(compaction, name, value)
    monkeypatch.setattr(writer, "MAX_RUNS_PER_PACK", 40)
    async with embedded.repo() as repo:
        for _ in range(40):
            origin, size = (
                Namespace("shop", server_version=chance.choice("12")),
                chance.choice([0, 0, 900]),
            )
            async with Packer(repo) as packer:
                for key in map(
                    made_up_key, itertools.islice(numbers, chance.choice([1, 1, 2, 15]))
                ):
                    history = Parsed(made_up_history(key, padding=chance.randbytes(size)))
                    await packer.add(fresh_copy(repo, origin, CloseEvent(*key), history, None))
        done = await compaction.execute(repo, await compaction.plan_compaction(repo))
        await compaction.merge_further(repo, None, done)
        assert done.deleted and not (await compaction.plan_compaction(repo)).groups

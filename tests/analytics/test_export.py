"""Parquet tables that stay in step with the archive."""

import asyncio
import base64
from datetime import timedelta

import duckdb
import pytest

from dev.processes import eventually
from histvault.analytics import manifest
from histvault.analytics.export import Export
from histvault.analytics.sql import Scope, Tables
from histvault.errors import Outage
from histvault.filters.fields import IS_ERASED
from histvault.storage import lease
from histvault.storage.packs.listing import list_packs
from histvault.storage.packs.rewriting import Group, rewrite
from histvault.storage.stores.folder import FolderStore
from tests.support import NOON, about, made_up_history, made_up_key, store_runs
from tests.zoo import SECRET


def exported(folder, table, columns="workflow_id"):
    return sorted(duckdb.sql(f"SELECT {columns} FROM '{folder}/{table}/*/*/*.parquet'").fetchall())


async def test_every_run_appears_once_through_crashes_rewrites_and_erasure(site, tmp_path):
    keys, lake = [made_up_key(number) for number in range(4)], tmp_path / "lake"
    closes = dict(
        zip(keys, (NOON, NOON, NOON + timedelta(days=1), NOON + timedelta(days=2)), strict=True)
    )

    class Crashing(FolderStore):
        async def put(self, name, data):
            if name.startswith("events/") and "03-02" in name:
                raise Outage("The process", "killed")
            await super().put(name, data)

    async with site.repo() as repo:
        for key, closed in closes.items():
            await store_runs(repo, {key: made_up_history(key, closed)})
        with pytest.raises(Outage):
            await Export(repo, Crashing(lake)).run()
        assert (await site.json("export", lake))["daysWritten"] >= 2
        assert (await site.json("export", lake))["daysWritten"] == 0
        await store_runs(repo, {keys[0]: made_up_history(keys[0], version=3)})
    await site.run("compact", "--yes")
    assert (await site.json("export", lake))["daysWritten"] == 1
    assert (
        exported(lake, "runs") == [(key.workflow_id,) for key in keys]
        and len(exported(lake, "events")) == 8
    )

    assert await site.json("sql", "SELECT count(*) AS n FROM runs") == [{"n": 4}]
    for key in keys[1:3]:
        await site.run("erase", *about(key), "--yes")
    assert exported(site.folder / "data/tables/*", "runs") == [("made-up-3",)]
    await site.run("export", lake)
    assert exported(lake, "events", "DISTINCT workflow_id") == [("made-up-0",), ("made-up-3",)]
    assert await site.json("sql", "SELECT count(*) AS n FROM runs") == [{"n": 2}]


async def store_numbered(repo, numbers, **history):
    keys = map(made_up_key, numbers)
    await store_runs(repo, {key: made_up_history(key, **history) for key in keys})


def numbers_in(lake, table="runs"):
    return sorted(int(name.removeprefix("made-up-")) for (name,) in exported(lake, table))


async def compact(repo):
    await rewrite(
        repo, [Group(await list_packs(repo.stores.values()), repo.stores["default"])], "merged"
    )


async def test_a_growing_day_is_added_to_and_keeps_few_files(site, tmp_path):
    lake, written = tmp_path / "lake", []
    async with site.repo() as repo:
        await store_numbered(repo, range(100))
        for number in range(100, 112):
            await store_numbered(repo, [number])
            written.append((await Export(repo, FolderStore(lake)).run()).runs)
            assert numbers_in(lake) == list(range(number + 1))
    assert written[:2] == [101, 1] and max(written[1:]) < 12
    assert len(list(lake.glob("runs/*/*/*"))) <= 4


@pytest.mark.parametrize("steps", range(12))
async def test_a_crash_at_any_step_shows_no_run_twice(embedded, tmp_path, monkeypatch, steps):
    monkeypatch.setattr(manifest, "MAX_RUNS_PER_PART", 3)
    lake, allowed = tmp_path / "lake", iter(range(steps))

    class Crashing(FolderStore):
        async def _run(self, operation, *, writes=False, **options):
            if writes and next(allowed, None) is None:
                raise Outage("The process", "killed")
            return await super()._run(operation, writes=writes, **options)

    async with embedded.repo() as repo:
        for start in (0, 3, 6):
            await store_numbered(repo, range(start, start + 3))
        await Export(repo, FolderStore(lake)).run()
        assert len(list(lake.glob("runs/*/*/*"))) == 3
        await compact(repo)
        with pytest.raises(Outage):
            await Export(repo, Crashing(lake)).run()
        assert numbers_in(lake) == list(range(len(numbers_in(lake))))
        await Export(repo, FolderStore(lake)).run()
    assert numbers_in(lake) == list(range(9))
    assert numbers_in(lake, "events") == sorted([*range(9)] * 2)


async def test_runs_that_move_during_an_export_appear_once(site, tmp_path, monkeypatch):
    lake, write = tmp_path / "lake", Export._write

    async def write_after_a_compaction(*arguments):
        monkeypatch.undo()
        await compact(repo)
        await repo.catalog.refresh()
        return await write(*arguments)

    async with site.repo() as repo:
        await store_numbered(repo, range(5))
        await Export(repo, FolderStore(lake)).run()
        await store_numbered(repo, [5])
        monkeypatch.setattr(Export, "_write", write_after_a_compaction)
        await Export(repo, FolderStore(lake)).run()
    assert numbers_in(lake) == list(range(6))


async def test_files_that_went_missing_are_written_again_by_queries_at_once(site):
    async with site.repo() as repo:
        await store_numbered(repo, range(3))
        await store_numbered(repo, [3], closed=NOON + timedelta(days=1))
    query = "SELECT count(*) AS n FROM runs"
    assert await site.json("sql", query) == [{"n": 4}]
    next(site.folder.glob("data/tables/*/runs/*/day=2026-03-01/*")).unlink()
    assert await asyncio.gather(*(site.json("sql", query) for _ in range(3))) == [[{"n": 4}]] * 3


async def test_payloads_are_exported_only_when_asked_for(zoo_site, zoo, codec_server, tmp_path):
    async def text_of(*options):
        await zoo_site.run("export", tmp_path, "-n", zoo.namespace, *options)
        return str(
            duckdb.sql(f"SELECT e::VARCHAR FROM '{tmp_path}/events/*/*/*.parquet' e").fetchall()
        )

    card = base64.b64encode(f'"{SECRET}"'.encode()).decode()
    assert "payloads" not in await text_of()
    assert "payloads" in (text := await text_of("--payloads")) and card not in text
    assert card in await text_of("--payloads", "--decode", "--codec-endpoint", codec_server)


async def test_two_archives_can_share_a_data_folder(embedded, cluster):
    assert embedded.env["HISTVAULT_DATA_DIR"] == cluster.env["HISTVAULT_DATA_DIR"]
    for count, site in enumerate((embedded, cluster), 1):
        async with site.repo() as repo:
            await store_numbered(repo, range(count))
        assert await site.json("sql", "SELECT count(*) AS n FROM runs") == [{"n": count}]


async def test_exports_that_overlap_take_turns(embedded, tmp_path, monkeypatch):
    lake, put, others = tmp_path / "lake", Export._put, []

    async def put_as_another_export_starts(*arguments):
        monkeypatch.undo()
        await store_numbered(repo, range(3, 6))
        await compact(repo)
        others.append(asyncio.create_task(Export(repo, Waiting(lake)).run_in_turn()))
        await has_waited.wait()
        await put(*arguments)

    class Waiting(FolderStore):
        async def put_new(self, name, data):
            is_free = await super().put_new(name, data)
            has_waited.set()
            return is_free

    has_waited = asyncio.Event()
    async with embedded.repo() as repo:
        await store_numbered(repo, range(3))
        monkeypatch.setattr(Export, "_put", put_as_another_export_starts)
        await Export(repo, FolderStore(lake)).run_in_turn()
        await others[0]
    assert numbers_in(lake) == list(range(6)) and not list(lake.glob("*.lock"))


async def test_the_lease_of_an_export_that_died_is_taken_over(embedded, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_ABANDONED_SECONDS", 0)
    (tmp_path / "_histvault.lock").write_text("dead")
    async with embedded.repo() as repo:
        await store_numbered(repo, range(3))
        assert (await Export(repo, FolderStore(tmp_path)).run_in_turn()).runs == 3


async def test_an_erasure_during_a_query_loses_no_other_run(embedded, monkeypatch):
    put, erasing = Export._put, []

    async def put_as_an_erasure_starts(*arguments):
        monkeypatch.undo()
        await put(*arguments)
        erasing.append(asyncio.create_task(embedded.run("erase", *about(made_up_key(0)), "--yes")))

        async def is_erased():
            return await repo.catalog.count(IS_ERASED)

        await eventually(is_erased)

    query = "SELECT count(*) AS n FROM runs"
    async with embedded.repo() as repo:
        await store_numbered(repo, range(5))
        monkeypatch.setattr(Export, "_put", put_as_an_erasure_starts)
        assert (await Tables(repo).query(Scope(), query)).rows == [(5,)]
        await erasing[0]
    assert await embedded.json("sql", query) == [{"n": 4}]


async def test_tables_follow_a_rebuild_under_new_settings(site):
    async with site.repo() as repo:
        await store_numbered(repo, range(2))
    query = "SELECT count(*) AS n FROM runs WHERE sla_breached"
    assert await site.json("sql", query) == [{"n": 0}]
    site.configure('[[rules]]\nsla = "1s"')
    await site.run("rebuild")
    assert await site.json("sql", query) == [{"n": 2}]


async def test_an_export_has_no_temporary_file_that_could_outlive_it(
    embedded, tmp_path, monkeypatch
):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    seen = []

    class Watching(FolderStore):
        async def put(self, name, data):
            seen.append(list(scratch.iterdir()))
            await super().put(name, data)

    async with embedded.repo() as repo:
        await store_numbered(repo, range(3))
        await Export(repo, Watching(tmp_path / "lake"), payloads=True).run()
    assert len(seen) > 3 and not any(seen)

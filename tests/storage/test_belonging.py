"""Stores, catalogs and settings that do not belong together, as operators bring them about."""

import shutil

import aiohttp
import pytest

from dev.processes import eventually
from histvault.errors import BadInput
from histvault.storage.stores.folder import FolderStore
from tests.support import about, objects_in, quick_runs

COLD = '[stores]\ncold = "cold"\n'


@pytest.fixture
async def keys(embedded, client):
    keys = await quick_runs(client, 3)
    await embedded.run("archive", *about(keys[0]))
    return keys


async def test_a_rebuild_refuses_to_do_without_a_store(embedded, keys):
    embedded.configure(COLD)
    await embedded.run("migrate", "--to=cold", "--yes")
    await embedded.drop_catalog()
    (cold := embedded.folder / "cold").rename(disk := embedded.folder / "disk")
    cold.mkdir()
    assert "'cold'" in (await embedded.run("rebuild", code=1)).err and not list(cold.iterdir())
    embedded.configure("")
    assert "'cold'" in (await embedded.run("rebuild", code=1)).err
    embedded.configure(COLD)
    disk.replace(cold)
    assert (await embedded.json("rebuild"))["runs"] == 1


async def test_reconcile_joins_a_new_store_and_refuses_an_unmounted_one(embedded, keys, client):
    embedded.configure(COLD + '[[rules]]\nstore = "cold"')
    await embedded.run("reconcile", code=1)
    assert len(await embedded.histories()) == 3
    await quick_runs(client, 1, "later")
    (embedded.folder / "cold").rename(embedded.folder / "disk")
    assert "mounted" in (await embedded.run("reconcile", code=2)).err
    assert "'cold' cannot be read" in (await embedded.run("status", code=1)).err
    assert not (embedded.folder / "cold").exists()


async def test_an_old_catalog_catches_up(embedded, keys):
    data = embedded.folder / "data"
    shutil.copytree(
        data, backup := embedded.folder / "backup", ignore=shutil.ignore_patterns("store")
    )
    await embedded.run("archive", "-n", keys[0].namespace)
    await embedded.run("erase", *about(keys[0]), "--yes")
    await embedded.drop_catalog()
    shutil.copytree(backup, data, dirs_exist_ok=True)
    assert {run["runId"] for run in await embedded.json("list")} == {key.run_id for key in keys[1:]}
    await embedded.run("verify")


async def test_a_server_stops_answering_when_another_catalog_takes_over(embedded, keys):
    second = embedded.beside("second", HISTVAULT_STORE=str(embedded.folder / "data/store"))
    assert "histvault rebuild" in (await second.run("count", code=1)).err
    async with embedded.serving() as server:
        await second.run("rebuild")
        await second.run("erase", *about(keys[0]), "--yes")

        async def is_refused():
            async with aiohttp.request("GET", f"{server.http}/api/v1/runs") as reply:
                return "no longer serves" in await reply.text()

        await eventually(is_refused)


async def test_the_live_catalog_is_refused_on_a_copy_of_its_store(site, client):
    await quick_runs(client, 1)
    await site.archive(client.namespace)
    await site.run("copy", "--to", site.folder / "copy")
    for name, data in (await objects_in(await site.store())).items():
        (path := site.folder / "twin" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    for store in ("twin", "copy"):
        done = await site.run(
            "archive", "-n", client.namespace, "--store", site.folder / store, code=2
        )
        assert "is a copy" in done.err


async def test_the_archives_rules_apply_without_the_settings_file(site, client):
    site.configure("[[rules]]\nskip = true")
    await site.archive(client.namespace)
    await quick_runs(client, 1)
    del site.env["HISTVAULT_CONFIG"]
    await site.run("reconcile", code=1)
    assert (await site.json("reconcile"))[0]["skipped"] == 1
    assert (await site.json("archive", "-n", client.namespace, env={"HISTVAULT_RULES": "[]"}))[
        "archived"
    ] == 1


async def test_the_overview_says_that_the_store_is_away(embedded, keys):
    async with embedded.serving() as server:
        (embedded.folder / "data/store").rename(embedded.folder / "away")
        async with aiohttp.request("GET", server.http) as reply:
            assert "cannot be read" in await reply.text()


async def test_a_store_that_ignores_put_if_absent_is_refused(embedded, monkeypatch):
    monkeypatch.setattr(FolderStore, "_put_new", FolderStore._put)
    with pytest.raises(BadInput, match="If-None-Match"):
        async with embedded.repo():
            pass

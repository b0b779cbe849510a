"""One test for each kind of damage."""

import pytest

from dev.stack.server import free_port
from histvault.model.close_event import CloseEvent
from histvault.model.times import now
from histvault.storage import layout
from tests.support import about, listing, made_up_history, made_up_key, quick_runs, store_runs

NO_TEMPORAL = {"TEMPORAL_ADDRESS": f"127.0.0.1:{free_port()}"}


@pytest.fixture
async def keys(site, client):
    keys = await quick_runs(client, 3)
    await site.archive(client.namespace)
    return keys


async def damage(site, change, index=0):
    ref = (await site.packs())[index]
    await ref.store.put(ref.name, change(await ref.store.get(ref.name)))
    return ref


def flip_a_byte(data):
    return data[:100] + bytes([data[100] ^ 1]) + data[101:]


def found(report):
    return {(p["fault"], run["runId"]) for p in report["problems"] for run in p["runs"]}


async def is_whole(site, keys):
    for key in keys:
        await site.run("show", *about(key), "-o", "proto")
    return not (await site.json("verify"))["problems"]


async def test_a_flipped_bit_names_its_runs_and_is_mended_from_temporal(site, keys):
    assert (await site.json("verify"))["runs"] == 3
    ref = await damage(site, flip_a_byte)
    assert found(await site.json("verify", code=1)) == {("damaged", key.run_id) for key in keys}
    assert "checksum" in (await site.run("show", *about(keys[0]), code=1)).err
    await site.run("compact", "--yes")
    assert keys[0].run_id in (await site.run("verify", "--repair", env=NO_TEMPORAL, code=1)).out
    assert [each.name for each in await site.packs()] == [ref.name]
    await site.run("verify", "--repair")
    assert await is_whole(site, keys) and len(await site.packs()) == 1


async def test_damage_is_mended_from_an_older_copy_which_compaction_spares(site, keys):
    async with site.archiver(redo_before=now()) as archiver:
        await archiver.archive([CloseEvent(*key) for key in keys])
    await damage(site, flip_a_byte, index=1)
    await site.run("verify", "--repair", env=NO_TEMPORAL)
    assert await is_whole(site, keys)


async def test_a_cut_pack_is_salvaged_by_its_records_and_set_aside(site, keys):
    ref = await damage(site, lambda data: data[:-20])
    assert found(await site.json("verify", code=1)) == {
        ("unreadablePack", key.run_id) for key in keys
    }
    await site.run("verify", "--repair", env=NO_TEMPORAL)
    assert await is_whole(site, keys)
    assert [name for name, _ in await listing(ref.store, layout.QUARANTINE)] == [
        f"damaged/{ref.name}"
    ]
    assert (
        "may hold an erased run" in (await site.run("erase", *about(keys[0]), "--yes", code=1)).err
    )


async def test_a_missing_pack_is_found_even_by_a_small_sample(site, keys):
    (ref,) = await site.packs()
    await ref.store.delete(ref.name)
    report = await site.json("verify", "--sample", "1%", code=1)
    assert found(report) == {("recordWithoutCopy", key.run_id) for key in keys}
    await site.run("verify", "--repair")
    assert await is_whole(site, keys)


async def test_a_run_that_the_catalog_lacks_is_indexed(site, keys, tmp_path):
    stranger = made_up_key(1)
    async with site.repo(store=str(tmp_path / "s"), catalog=str(tmp_path / "c")) as elsewhere:
        (foreign,) = (await store_runs(elsewhere, {stranger: made_up_history(stranger)})).written
    await (await site.packs())[0].store.put(foreign.name, await foreign.store.get(foreign.name))
    assert found(await site.json("verify", code=1)) == {("copyWithoutRecord", stranger.run_id)}
    await site.run("verify", "--repair", env=NO_TEMPORAL)
    assert await is_whole(site, [*keys, stranger])


async def test_an_erased_run_that_came_back_with_an_old_pack_is_purged(site, keys):
    (ref,) = await site.packs()
    old = await ref.store.get(ref.name)
    await site.run("erase", *about(keys[0]), "--yes")
    await ref.store.put(ref.name, old)
    report = await site.run("verify", code=1)
    assert "erased runs" in report.out and keys[0].run_id not in report.out
    await site.run("verify", "--repair", env=NO_TEMPORAL)
    assert len(await site.packs()) == 1


async def test_rebuild_names_damaged_runs_and_indexes_them_all_the_same(site, keys):
    await damage(site, flip_a_byte)
    await site.drop_catalog()
    assert keys[0].run_id in (await site.run("rebuild", code=1)).err
    assert await site.json("count") == {"count": 3}
    await site.run("verify", "--repair")
    assert await is_whole(site, keys)


async def test_a_pack_from_a_newer_histvault_is_refused_by_name(site, keys):
    ref = await damage(site, lambda data: data[:-12] + b"\x07" + data[-11:])
    for command in ("verify", "rebuild"):
        error = (await site.run(command, code=1)).err
        assert ref.name in error and "format version 7" in error

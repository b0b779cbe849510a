"""One test for each kind of damage."""

import json

import pytest

from dev.stack.server import free_port
from histvault.model.close_event import CloseEvent
from histvault.model.times import now
from histvault.storage import layout
from tests.support import (
    about,
    forged,
    listing,
    made_up_history,
    made_up_key,
    quick_runs,
    store_runs,
)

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
    assert found(report) == {("missingPack", key.run_id) for key in keys}
    await site.run("verify", "--repair")
    assert await is_whole(site, keys)


async def test_a_run_that_the_catalog_lacks_is_indexed(site, keys, tmp_path):
    stranger = made_up_key(1)
    async with site.repo(store=str(tmp_path / "s"), catalog=str(tmp_path / "c")) as elsewhere:
        ((foreign, _, _),) = (
            await store_runs(elsewhere, {stranger: made_up_history(stranger)})
        ).written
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


async def test_an_edit_with_matching_checksums_is_never_adopted(site, keys):
    true = await site.histories()
    await damage(site, lambda data: forged(data, b"Scripted", b"Rewrote!"))
    assert {fault for fault, _ in found(await site.json("verify", code=1))} == {"alteredPack"}
    await site.run("verify", "--repair", env=NO_TEMPORAL, code=1)
    await site.drop_catalog()
    await site.run("rebuild", code=1)
    assert await site.json("count") == {"count": 0}
    await site.run("verify", "--repair")
    assert await site.histories() == true
    assert '"fault":"alteredPack"' in (site.folder / "data/audit.jsonl").read_text()


async def test_a_pack_lost_with_the_catalog_is_reported_until_acknowledged(site, keys):
    (ref,) = await site.packs()
    await ref.store.delete(ref.name)
    await site.drop_catalog()
    said = f"3 runs of namespace {keys[0].namespace!r} that closed on {layout.date_of(ref.name)}"
    assert said in (await site.run("rebuild", code=1)).err
    assert said in (await site.run("verify", code=1)).out
    assert said in (await site.run("status", code=1)).err
    await site.run("acknowledge", "damage", code=2)
    await site.run("acknowledge", "damage", "--yes", "--reason=A disk failed.")
    await site.run("verify")
    (gap,) = json.loads((await site.run("attest")).out)["namespaces"][0]["gaps"]
    assert (gap["cause"], gap["runs"]) == ("damage", 3)


async def test_known_damage_is_checked_by_every_sample(embedded):
    async with embedded.repo() as repo:
        for key in map(made_up_key, range(30)):
            await store_runs(repo, {key: made_up_history(key)})
    ref = await damage(embedded, lambda data: data[:20] + bytes([data[20] ^ 1]) + data[21:])
    await embedded.run("verify", code=1)
    for _ in range(3):
        assert ref.name in (await embedded.run("verify", "--sample=1%", code=1)).out
    assert ref.name in (await embedded.run("status", code=1)).err


async def test_histories_are_salvaged_without_their_envelope_or_the_catalog(site, keys):
    true = await site.histories()
    await site.run("compact", "--yes")
    await damage(site, lambda data: data[:-40] + bytes(10) + data[-30:])
    await site.drop_catalog()
    await site.run("rebuild", code=1)
    await site.run("verify", "--repair", env=NO_TEMPORAL)
    assert await site.histories() == true


@pytest.mark.parametrize("content", [None, b"{"])
async def test_a_damaged_tombstone_is_reported_and_mended(site, keys, content):
    await site.run("erase", *about(keys[0]), "--yes")
    store = await site.store()
    ((name, _),) = await listing(store, layout.TOMBSTONES)
    true = await store.get(name)
    await (store.put(name, content) if content else store.delete(name))
    assert name in (await site.run("verify", code=1)).out
    await site.drop_catalog()
    await site.run("rebuild")
    await site.archive(keys[0].namespace)
    assert await site.json("count") == {"count": 2}
    await site.run("verify", "--repair")
    assert await store.get(name) == true

"""The second copy."""

import secrets
import shutil

import minio
from minio.objectlockconfig import ObjectLockConfig

from dev.processes import eventually
from dev.stack.server import free_port
from dev.stack.servers import PASSWORD, USER
from histvault.storage import layout
from tests.support import about, forged, made_up_history, made_up_key, store_runs

KEYS = [made_up_key(number) for number in range(5)]
NO_TEMPORAL = {"TEMPORAL_ADDRESS": f"127.0.0.1:{free_port()}"}


async def add(site, keys):
    async with site.repo() as repo:
        for key in keys:
            await store_runs(repo, {key: made_up_history(key, padding=b"amount=100")})


async def restored(site, location):
    """An installation that has nothing but the copy."""
    other = site.beside(secrets.token_hex(4), HISTVAULT_STORE=str(location))
    await other.run("rebuild")
    return other


async def test_a_copy_follows_upkeep_and_rebuilds_to_the_same_runs(site):
    copy = "copy", "--to", (location := site.folder / "copy")
    await add(site, KEYS[:3])
    assert (await site.json(*copy))["packs"] == 3
    assert (await site.json(*copy))["packs"] == 0
    (statement := site.folder / "statement.json").write_bytes((await site.run("attest")).stdout)
    site.configure('[stores]\ncold = "cold"')
    await site.run("migrate", "--to=cold", "--yes")
    await add(site, KEYS[3:])
    await site.run("erase", *about(KEYS[0]), "--yes")
    assert (await site.json(*copy))["deleted"] == 3
    other = await restored(site, location)
    assert await other.histories() == await site.histories()
    await other.run("verify", "--against", statement)
    await add(other, [made_up_key(9)])
    await other.run("verify", "--against", statement)
    assert "archive of its own" in (await site.run(*copy, code=2)).err


async def test_repair_mends_packs_and_ledger_from_the_copy(site):
    await add(site, KEYS)
    await site.run("copy", "--to", site.folder / "copy")
    true, (first, second, *_) = await site.histories(), await site.packs()
    await first.store.put(first.name, forged(await first.store.get(first.name), b"=100", b"=900"))
    await second.store.delete(second.name)
    await first.store.delete(layout.entry_name(2))
    await site.drop_catalog()
    await site.run("rebuild", code=1)
    await site.run("verify", "--repair", "--from", site.folder / "nowhere", code=1)
    await site.run("verify", "--repair", "--from", site.folder / "copy", env=NO_TEMPORAL)
    assert await site.histories() == true
    await site.run("status")


async def test_damage_and_an_old_backup_are_not_carried_over(embedded):
    copy, data = ("copy", "--to", embedded.folder / "copy"), embedded.folder / "data"
    await add(embedded, KEYS[:1])
    await embedded.run(*copy)
    shutil.copytree(data, embedded.folder / "backup")
    await add(embedded, KEYS[1:2])
    await embedded.run(*copy)
    await add(embedded, KEYS[2:3])
    await embedded.run("attest")
    ref = (await embedded.packs())[-1]
    await ref.store.put(ref.name, b"rubbish")
    assert ref.name in (await embedded.run(*copy, code=1)).err
    shutil.rmtree(data)
    (embedded.folder / "backup").rename(data)
    assert "left as it is" in (await embedded.run(*copy, code=1)).err
    assert len(await (await restored(embedded, copy[-1])).histories()) == 2


async def test_a_missing_disk_or_a_wrong_place_is_refused(embedded):
    await add(embedded, KEYS[:1])
    await add(other := embedded.beside("other"), KEYS[:1])
    assert (
        "another archive"
        in (await embedded.run("copy", "--to", other.folder / "data/store", code=2)).err
    )
    assert (
        "not a copy"
        in (await embedded.run("copy", "--to", embedded.folder / "data/store", code=2)).err
    )
    inside = embedded.folder / "data/store/copy"
    assert "one inside the other" in (await embedded.run("copy", "--to", inside, code=2)).err
    await embedded.run(*(copy := ("copy", "--to", embedded.folder / "copy")))
    shutil.rmtree(copy[-1])
    assert "mounted" in (await embedded.run(*copy, code=1)).err
    assert (await embedded.json(*copy, "--new"))["packs"] == 1


async def test_a_locked_bucket_takes_a_copy_and_what_stays_is_named(cluster, stack):
    server = minio.Minio(stack.minio.address, USER, PASSWORD, secure=False)
    server.make_bucket(bucket := f"locked-{secrets.token_hex(4)}", object_lock=True)
    server.set_object_lock_config(bucket, ObjectLockConfig("COMPLIANCE", 1, "Days"))
    location = cluster.env["HISTVAULT_STORE"].replace(cluster.env["HISTVAULT_INDEX"], bucket)
    await add(cluster, KEYS)
    await cluster.run("copy", "--to", location)
    erased_in, missing = (ref.name for ref in (await cluster.packs())[:2])
    await (await cluster.store()).delete(missing)
    await cluster.run("verify", "--repair", env=NO_TEMPORAL)
    await cluster.run("erase", *about(KEYS[0]), "--yes")
    assert erased_in in (await cluster.run("copy", "--to", location, code=1)).err
    assert erased_in in (await cluster.run("copy", "--to", location)).err
    assert await (await restored(cluster, location)).histories() == await cluster.histories()


async def test_follow_keeps_up_and_exports_its_lag(embedded):
    await add(embedded, KEYS[:1])
    with embedded.service("copy", "--follow", "--to", str(embedded.folder / "copy")) as service:
        await eventually(lambda: service.logged("copied"))
        await add(embedded, KEYS[1:2])
        await embedded.run("attest")
        await eventually(lambda: len(service.logged("copied")) == 2)
        assert 0 <= service.metrics()["archival_copy_lag_seconds"] < 3600
        assert await service.stop() == 0
    assert (
        await (await restored(embedded, embedded.folder / "copy")).histories()
        == await embedded.histories()
    )

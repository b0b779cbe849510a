"""`attest`, and `verify --against` after every kind of upkeep."""

import asyncio
import json
from datetime import timedelta

import pytest
import zstandard

from histvault.storage.packs.writer import PackWriter
from histvault.storage.upkeep import compaction
from tests.support import NOON, about, made_up_history, made_up_key, store_runs

KEYS = [made_up_key(number) for number in range(6)]


async def add(site, keys, closed=NOON):
    async with site.repo() as repo:
        for key in keys:
            await store_runs(repo, {key: made_up_history(key, closed)})


async def attest(site):
    (path := site.folder / "statement.json").write_bytes((await site.run("attest")).stdout)
    return path


async def test_a_statement_holds_through_additions_upkeep_and_a_rebuild(site):
    await add(site, KEYS[:3])
    await add(site, KEYS[3:4], NOON - timedelta(days=3000))
    path = await attest(site)
    (stated,) = json.loads(path.read_text())["namespaces"]
    assert [day["runs"] for day in stated["days"]] == [1, 3]
    await add(site, KEYS[4:])
    site.configure('[stores]\ncold = "cold"\n[[rules]]\nkeep = "2999d"')
    await site.run("compact", "--yes")
    await site.run("erase", *about(KEYS[0]), "--yes")
    await site.run("expire", "--yes", "--accept-rules")
    await site.run("migrate", "--to=cold", "--yes")
    await site.drop_catalog()
    await site.run("rebuild")
    compared = (await site.json("verify", "--against", path))["statement"]
    assert compared["unchanged"] == 2
    assert {run["digest"]: run["cause"] for run in compared["removed"]} == {
        KEYS[0].digest: "erased",
        "": "expired",
    }
    causes = [each["cause"] for each in json.loads((await site.run("attest")).out)["erasures"]]
    assert causes == ["erased", "expired"]


async def test_a_run_that_is_fetched_again_during_a_rebuild_keeps_its_history(site):
    await add(site, KEYS[:1])
    path = await attest(site)
    await site.drop_catalog()
    async with site.repo("rebuild") as repo:
        # Temporal sends a history's maps in any order, so a second fetch has other bytes.
        await store_runs(repo, {KEYS[0]: made_up_history(KEYS[0], padding=b"other")})
    for command in (["rebuild"], ["compact", "--yes"]):
        await site.run(*command)
        assert (await site.json("verify", "--against", path))["statement"]["unchanged"] == 1


@pytest.mark.parametrize("first_to_seal", [min, max])
async def test_the_spare_pack_that_two_compactions_at_once_leave_is_dropped(
    site, monkeypatch, first_to_seal
):
    await add(site, KEYS)
    path = await attest(site)
    flush, have_read, have_written = PackWriter.flush, asyncio.Barrier(2), asyncio.Barrier(2)
    names, one_has_ended = [], asyncio.Event()

    async def flush_together(writer):
        await have_read.wait()
        await flush(writer)
        names.append(own := writer.written[0][0].name)
        await have_written.wait()
        if own != first_to_seal(names):
            await one_has_ended.wait()

    async def compact(repo, plan):
        await compaction.execute(repo, plan)
        one_has_ended.set()

    async with site.repo() as repo:
        with monkeypatch.context() as patch:
            patch.setattr(PackWriter, "flush", flush_together)
            plan = await compaction.plan_compaction(repo)
            await asyncio.gather(compact(repo, plan), compact(repo, plan))
        assert len(await site.packs()) == 2
        monkeypatch.setattr(compaction, "SMALL_PACK_BYTES", 0)
        await compact(repo, await compaction.plan_compaction(repo))
        assert not (await compaction.plan_compaction(repo)).groups
    assert len(await site.packs()) == 1
    assert (await site.json("verify", "--against", path))["statement"]["unchanged"] == len(KEYS)


async def test_the_ledger_names_no_run(embedded):
    await add(embedded, KEYS)
    await embedded.run("compact", "--yes")
    await embedded.run("erase", *about(KEYS[0]), "--yes")
    text = b"".join(
        zstandard.decompress(path.read_bytes())
        for path in embedded.folder.glob("data/store/ledger/*")
    )
    assert KEYS[0].digest.encode() in text
    assert not any(name.encode() in text for key in KEYS for name in key[1:])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_statement_may_be_saved_by_windows(embedded, encoding):
    await add(embedded, KEYS[:1])
    path = await attest(embedded)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    await embedded.run("verify", "--against", path)


async def test_a_wrong_statement_is_told_from_a_wrong_archive(embedded):
    await add(embedded, KEYS[:1])
    await add(other := embedded.beside("other"), KEYS[:1])
    path = await attest(other)
    assert "another archive" in (await embedded.run("verify", "--against", path, code=1)).out
    for content in ("", "[]", path.read_text()[:200]):
        path.write_text(content)
        assert "not a statement" in (await embedded.run("verify", "--against", path, code=2)).err
    assert "Cannot read" in (await embedded.run("verify", "--against", embedded.folder, code=2)).err

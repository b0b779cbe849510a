"""Archives as commit 64ea3aa left them. Their files under released/ are never made anew."""

import asyncio
import hashlib
import itertools
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from histvault.model.record import State
from histvault.model.runs import Namespace
from histvault.storage import layout
from histvault.storage.packs.builder import PackBuilder
from histvault.storage.packs.format import Entry
from histvault.storage.stores.folder import FolderStore
from tests.support import made_up_history, objects_in

RELEASED = Path(__file__).with_name("released")


async def load_indices(site, saved):
    """Under the site's own `index`, which the ids of the checkpoints depend on."""
    name = site.env["HISTVAULT_INDEX"]
    indices = json.loads(
        saved.replace('"released-', f'"{name}-').replace('"released":{', f'"{name}":{{')
    )
    own_alias = next(each for each in indices if "-records-" in each) + "-own"
    for index, dumped in indices.items():
        path = index.removeprefix(name)
        await site.opensearch("PUT", path, dumped["index"])
        for key, document in dumped["documents"].items():
            if path == "-checkpoints":
                key = hashlib.sha256(f"{own_alias}/{document['name']}".encode()).hexdigest()
            await site.opensearch("PUT", f"{path}/_doc/{key}", document, refresh="true")


@pytest.fixture
async def released(site):
    """Two stores, an erased run, two delayed runs and a skipped one."""
    kind = "opensearch" if site.is_cluster else "sqlite"
    shutil.copytree(RELEASED / f"two_stores_{kind}", site.folder, dirs_exist_ok=True)
    site.env["HISTVAULT_CONFIG"] = str(site.folder / "config.toml")
    if site.is_cluster:
        del site.env["HISTVAULT_STORE"]
        await load_indices(site, (site.folder / "indices.json").read_text())
    site.expected = json.loads((site.folder / "records.json").read_text())
    return site


async def test_an_archive_with_two_stores_an_erasure_and_waiting_runs_opens_whole(released):
    assert await released.json("list", "-q", "ArchivalState != 'ERASED'") == released.expected
    (status,) = await released.json("status", code=None)
    counts = {state: count for state, count in status["runs"].items() if count}
    assert counts == {"ARCHIVED": 5, "PENDING": 2, "SKIPPED": 1, "ERASED": 1}
    assert status["scannedUntil"] and status["retentionSeconds"] == 30 * 86400
    histories = await released.histories()
    archived = [run for run in released.expected if run["archival"]["state"] == "ARCHIVED"]
    assert {run["archival"]["storeId"] for run in archived} == {"default", "cold"}
    await released.run("verify")

    await released.drop_catalog()
    await released.run("rebuild")
    assert await released.json("list") == archived
    await released.run("compact", "--yes")
    assert await released.histories() == histories
    assert (await released.json("status", code=None))[0]["runs"]["ERASED"] == 1


async def test_an_archive_with_an_older_sqlite_schema_opens(embedded):
    shutil.copytree(RELEASED / "one_store", embedded.folder / "data")
    expected = (embedded.folder / "data/expected.txt").read_text().splitlines()
    for _ in ("with its catalog", "rebuilt"):
        listed = await embedded.json("list")
        found = [f"{run['runId']} {run['status']} {run['archival']['checksum']}" for run in listed]
        assert found == expected
        assert len(await embedded.histories()) == len(expected)
        assert (await embedded.json("status"))[0]["runs"]["ERASED"] == 1
        await embedded.run("verify")
        await embedded.drop_catalog()
        await embedded.run("rebuild")


async def has_a_whole_ledger(site, histories):
    statement = json.loads((await site.run("attest")).out)
    assert (statement["runs"], [each["runs"] for each in statement["erasures"]]) == (5, [1])
    assert await site.histories() == histories
    await site.run("verify")
    ref = (await site.packs())[0]
    await ref.store.delete(ref.name)
    await site.drop_catalog()
    return ref.name in (await site.run("rebuild", code=1)).err


@pytest.mark.parametrize(("generations_ahead", "code"), [(0, 0), (1, 1)])
async def test_a_spare_copy_from_before_the_upgrade_is_a_problem_only_if_it_is_newer(
    released, generations_ahead, code
):
    record = next(each for each in await released.records() if each.state is State.ARCHIVED)
    builder, closed = PackBuilder(Namespace(record.namespace)), record.close_time
    entry = Entry(
        workflow_id=record.workflow_id,
        run_id=record.run_id,
        close_time=closed,
        archived_at=closed,
        generation=record.archival.generation + generations_ahead,
    )
    builder.add(entry, made_up_history(record.key, closed))
    earlier = f"{layout.day_prefix_of(record.archival.storage_path)}0{layout.PACK_SUFFIX}"
    async with released.repo("read") as repo:
        await repo.store_with_id(record.archival.store_id).put(earlier, builder.finish()[1])
    await released.run("verify", code=code)


async def test_reading_writes_nothing_and_several_writers_may_start_the_ledger(released):
    before = await objects_in(await released.store())
    histories = await released.histories()
    assert await objects_in(await released.store()) == before
    await asyncio.gather(*(released.run("compact", "--yes") for _ in range(3)))
    assert await has_a_whole_ledger(released, histories)


async def test_starting_the_ledger_may_be_interrupted_at_any_write(released, monkeypatch):
    histories, write, left = await released.histories(), FolderStore._write, 0

    def write_until_the_crash(*arguments):
        nonlocal left
        write(*arguments)
        if (left := left - 1) < 0:
            raise ZeroDivisionError

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "_write", write_until_the_crash)
        for allowed in itertools.count():
            left = allowed // 4
            with suppress(ZeroDivisionError):
                async with released.repo():
                    break
            assert await released.histories() == histories
    assert allowed > 4 and await has_a_whole_ledger(released, histories)

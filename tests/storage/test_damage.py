"""Every kind of object, damaged in every way, with and without the catalog."""

import random
import shutil
import uuid
from datetime import timedelta
from unittest import mock

import msgspec
import pytest

from histvault.errors import HistvaultError
from histvault.settings import Settings
from histvault.storage import holds, layout
from histvault.storage.inspection import verified
from histvault.storage.ledger.entry import decode_entry, encode_entry
from histvault.storage.opening import open_repository
from histvault.storage.upkeep import compaction, erasure, statements
from histvault.storage.upkeep.comparison import compare
from histvault.storage.upkeep.rebuild import rebuild
from histvault.storage.upkeep.sealing import seal_new_packs
from tests.support import NOON, forged, made_up_history, made_up_key, plan_of, store_runs


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


async def fill(folder, padding=b"amount=100"):
    """Gives a statement, and the store as it was after each step."""
    earlier = []
    async with open_repository(Settings(data_dir=str(folder)), "write") as repo:
        earlier.append(files_in(folder / "store"))
        for batch in range(6):
            keys = [made_up_key(batch * 3 + each) for each in range(3)]
            closed = NOON + timedelta(days=batch % 3)
            await store_runs(
                repo, {key: made_up_history(key, closed, padding=padding) for key in keys}
            )
            await seal_new_packs(repo)
            earlier.append(files_in(folder / "store"))
            if batch == 3:
                await compaction.execute(repo, await compaction.plan_compaction(repo))
            if batch == 4:
                await erasure.erase(
                    repo,
                    await plan_of(repo, keys[0]),
                    mock.Mock(),
                )
        await holds.place(
            repo,
            holds.Hold(
                name="case", workflow_id="x", reason="default", placed_by="", placed_at=NOON
            ),
        )
        return await statements.attest(repo), earlier[:-1]


@pytest.fixture(scope="module")
async def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, *await fill(folder)


def edited(name, data):
    """With the object's own checksums, where it has any, made to match."""
    if layout.is_pack(name):
        return forged(data, b"amount=100", b"amount=900")
    if number := layout.entry_number(name):
        return encode_entry(
            msgspec.structs.replace(decode_entry(number, data).entry, action="edited")
        ).data
    return data.replace(b'"default"', b'"other"').replace(b'"digests":["', b'"digests":["0')


async def passes(folder, statement=None, *, with_catalog):
    """Whether `verify` would exit 0, after a rebuild if the catalog is gone."""
    settings = Settings(data_dir=str(folder))
    try:
        if not with_catalog:
            for path in folder.glob("catalog.sqlite*"):
                path.unlink()
            async with open_repository(settings, "rebuild") as repo:
                await rebuild(repo)
        async with verified(settings) as found:
            differences = statement and (await compare(found.repo, statement)).differences
            return not (found.problems or differences)
    except HistvaultError:
        return False


@pytest.mark.parametrize("with_catalog", [True, False])
@pytest.mark.parametrize("way", ["deleted", "cut", "flipped", "edited"])
async def test_no_damaged_object_passes(original, tmp_path, way, with_catalog):
    source, statement, _ = original
    objects, chance = files_in(source / "store"), random.Random(7)
    last_entry = layout.entry_name(statement.ledger.number)
    for number, (name, data) in enumerate(sorted(objects.items())):
        folder = shutil.copytree(source, tmp_path / str(number))
        path, at = folder / "store" / name, chance.randrange(8, len(data) - 1)
        if way == "deleted":
            path.unlink()
        else:
            flipped = data[:at] + bytes([data[at] ^ 0x15]) + data[at + 1 :]
            path.write_bytes({"cut": data[:at], "flipped": flipped}.get(way) or edited(name, data))
            assert path.read_bytes() != data
        if (name, way, with_catalog) == (layout.MARKER, "deleted", False):
            # A rebuild writes it anew.
            assert await passes(folder, statement, with_catalog=False)
            continue
        # Without the catalog, only a statement knows where the ledger ended.
        needs_statement = name == last_entry and not with_catalog
        assert not await passes(folder, needs_statement and statement, with_catalog=with_catalog), (
            name
        )


@pytest.mark.parametrize("with_catalog", [True, False])
async def test_no_older_or_mixed_backup_passes(original, tmp_path, with_catalog):
    source, statement, earlier = original
    assert await passes(
        shutil.copytree(source, tmp_path / "whole"), statement, with_catalog=with_catalog
    )
    latest = files_in(source / "store")
    for number, old in enumerate(earlier):
        old_packs = {n: d for n, d in old.items() if layout.is_pack(n)} | {
            n: d for n, d in latest.items() if not layout.is_pack(n)
        }
        listed_then = {name: latest[name] for name in old.keys() & latest.keys()}
        for kind, objects in {"all": old, "packs": old_packs, "listing": listed_then}.items():
            folder = shutil.copytree(
                source, tmp_path / f"{number}-{kind}", ignore=shutil.ignore_patterns("store")
            )
            for name, data in objects.items():
                (path := folder / "store" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            lacks_a_pack = any(map(layout.is_pack, old.keys() - objects.keys()))
            needs_statement = not (with_catalog or kind == "packs" or lacks_a_pack)
            assert not await passes(
                folder, needs_statement and statement, with_catalog=with_catalog
            ), folder


async def test_a_statement_shows_packs_and_ledger_that_were_rewritten_together(original, tmp_path):
    _, statement, _ = original
    with mock.patch("uuid.uuid4", lambda: uuid.UUID(statement.archive_id)):
        forgery, _ = await fill(tmp_path, b"amount=900")
    assert (forgery.archive_id, forgery.ledger.number) == (
        statement.archive_id,
        statement.ledger.number,
    )
    assert await passes(tmp_path, with_catalog=True)
    assert not await passes(tmp_path, statement, with_catalog=True)
    assert not await passes(
        tmp_path, msgspec.structs.replace(statement, ledger=forgery.ledger), with_catalog=True
    )

"""What is particular to the SQLite catalog: its rows, and what its file keeps of them."""

import asyncio
import random
import sqlite3
from contextlib import closing
from datetime import timedelta

from dev.processes import eventually
from histvault.model.record import RECORD_VERSION, Archival, Record, State
from histvault.runtime.retries import waiting_for
from histvault.storage.catalogs.base import Identity, Write
from histvault.storage.catalogs.sqlite import SqliteCatalog
from histvault.storage.catalogs.sqlite_rows import join, split
from tests.storage.test_catalogs import record_of
from tests.support import NOON, made_up_key


async def test_every_kind_of_record_comes_back_from_its_row(zoo_site):
    records = [*await zoo_site.records(), Record(namespace="a", archival=Archival(State.ERASED))]
    for record in records:
        row = split(record)
        assert join([*row[:3], *row.columns]) == record
    assert len({split(record).profile for record in records}) < len(records)


async def test_a_creator_waits_for_another_that_has_locked_the_empty_file(tmp_path):
    path = tmp_path / "catalog.sqlite"
    catalog = SqliteCatalog(path)
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        creating = asyncio.create_task(catalog.create(Identity("mine", "new", RECORD_VERSION, ())))
        await eventually(lambda: creating.done() or waiting_for[f"The catalog {path}"])
    await creating
    assert (await catalog.identity()).archive_id == "mine"
    await catalog.close()


async def test_a_scrub_leaves_nothing_of_erased_records_after_rows_have_moved(embedded):
    chance = random.Random(1)
    names = [f"secret-{chance.getrandbits(64):016x}" for _ in range(6000)]
    records = [
        record_of(
            made_up_key(number)._replace(workflow_id=name),
            close_time=NOON + timedelta(seconds=chance.random() * 1000),
            failure_messages=[name * chance.randint(1, 9)],
            search_attributes={"Who": name + "x" * chance.randrange(99)},
            search_attribute_types={"Who": "Keyword"},
        )
        for number, name in enumerate(names)
    ]
    path, erased = embedded.folder / "data/catalog.sqlite", Archival(State.ERASED)
    async with embedded.repo() as repo:
        catalog, by_digest = repo.catalog, {record.key.digest: record for record in records}
        await catalog.swap([Write(d, None, each.reduced("")) for d, each in by_digest.items()])
        await catalog.update(
            chance.sample(list(by_digest), len(records)), lambda d, _: by_digest[d]
        )
        await catalog.update(
            list(by_digest)[::2], lambda *_: Record(namespace="a", archival=erased)
        )
        await catalog.scrub()
        # A page that this process has cached must not bring anything back.
        await catalog.update(list(by_digest)[1::2], lambda _, old: old.with_archival(attempts=1))
    written = b"".join(each.read_bytes() for each in path.parent.glob("catalog.sqlite*"))
    assert {
        f"secret-{part[:16].decode('latin-1')}" for part in written.split(b"secret-")
    }.intersection(names) == set(names[1::2])
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)

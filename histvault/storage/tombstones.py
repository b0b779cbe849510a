"""Tombstones: the store's lasting word that runs were erased."""

from collections.abc import Collection, Iterable
from datetime import date, datetime

import msgspec

from histvault.errors import Damaged, NotFound
from histvault.model.record import Archival, Record, State
from histvault.model.runs import Json
from histvault.storage import layout
from histvault.storage.catalogs import Catalog
from histvault.storage.stores import Store

MAX_RUNS_PER_TOMBSTONE = 20_000
_SUFFIX = ".json"


class ErasedRuns(Json):
    """Erased runs of one namespace that have the same close days."""

    namespace: str
    # The close days whose packs may hold a copy. None is known for a run that was still open.
    days: list[date]
    digests: list[str]

    @property
    def prefixes(self) -> list[str]:
        days = [layout.Day(self.namespace, day).prefix for day in self.days]
        return days or [layout.namespace_prefix(self.namespace)]


class Tombstone(Json):
    """The object in a store that lists erased runs by digest."""

    erased_at: datetime
    reason: str
    runs: list[ErasedRuns]


async def write_tombstone(stores: Iterable[Store], tombstone: Tombstone) -> None:
    """Every store gets it, so that each alone keeps its runs erased."""
    # The name ends in the digest that is marked last: if that one is ERASED, all are.
    name = f"{layout.TOMBSTONES}{layout.unique_id()}-{tombstone.runs[-1].digests[-1]}{_SUFFIX}"
    for store in stores:
        await store.put(name, msgspec.json.encode(tombstone))


async def list_tombstones(stores: Iterable[Store]) -> dict[str, Store]:
    return {
        name: store
        for store in stores
        if store.id
        async for name, _ in store.list(layout.TOMBSTONES)
        if name.endswith(_SUFFIX) and "/." not in name
    }


async def read_tombstone(store: Store, name: str) -> Tombstone:
    try:
        return msgspec.json.decode(await store.get(name), type=Tombstone)
    except (msgspec.DecodeError, NotFound) as error:
        raise Damaged(f"The tombstone {name} in {store.location} is damaged: {error}") from None


async def apply_tombstone(catalog: Catalog, tombstone: Tombstone) -> None:
    """Blank its runs' records."""
    for runs in tombstone.runs:
        erased = Record(namespace=runs.namespace, archival=Archival(State.ERASED))

        def decide(_: str, record: Record | None, erased: Record = erased) -> Record | None:
            return None if record and record.state is State.ERASED else erased

        await catalog.update(runs.digests[:-1], decide)
        await catalog.update(runs.digests[-1:], decide)


async def apply_unseen_tombstones(catalog: Catalog, stores: Collection[Store]) -> None:
    """Brings a catalog that was restored from a backup, or is being rebuilt, up to date."""
    tombstones = await list_tombstones(stores)
    witnesses = {name: name.removesuffix(_SUFFIX)[-64:] for name in tombstones}
    records = await catalog.get(set(witnesses.values())) if witnesses else {}
    unseen = [
        name
        for name, digest in witnesses.items()
        if digest not in records or records[digest].record.state is not State.ERASED
    ]
    for name in unseen:
        await apply_tombstone(catalog, await read_tombstone(tombstones[name], name))
    if unseen:
        await catalog.refresh()

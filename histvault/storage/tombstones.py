"""Tombstones: the store's lasting word that runs were erased."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import date, datetime

import msgspec

from histvault.errors import Damaged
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
    # The operator's reason.
    note: str = ""

    @property
    def count(self) -> int:
        return sum(len(runs.digests) for runs in self.runs)

    def new_name(self) -> str:
        # It ends in the digest that is marked last: if that one is ERASED, all are.
        return f"{layout.TOMBSTONES}{layout.unique_id()}-{self.runs[-1].digests[-1]}{_SUFFIX}"


def decode_tombstone(name: str, data: bytes) -> Tombstone:
    try:
        return msgspec.json.decode(data, type=Tombstone)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Damaged(f"The tombstone {name} is damaged: {error}") from None


async def list_tombstones(stores: Iterable[Store]) -> dict[str, list[Store]]:
    holders: dict[str, list[Store]] = {}
    for store in stores:
        async for name, _ in store.list(layout.TOMBSTONES):
            if name.endswith(_SUFFIX) and "/." not in name:
                holders.setdefault(name, []).append(store)
    return holders


async def read_tombstone(name: str, stores: Iterable[Store]) -> bytes | None:
    """The first copy that can be decoded."""
    for store in stores:
        with suppress(Damaged):
            decode_tombstone(name, data := await store.get_if_there(name) or b"")
            return data
    return None


async def apply_tombstone(catalog: Catalog, tombstone: Tombstone) -> None:
    """Blank its runs' records."""
    for runs in tombstone.runs:
        erased = Record(namespace=runs.namespace, archival=Archival(State.ERASED))

        def decide(_: str, record: Record | None, erased: Record = erased) -> Record | None:
            return None if record and record.state is State.ERASED else erased

        await catalog.update(runs.digests[:-1], decide)
        await catalog.update(runs.digests[-1:], decide)


async def apply_unseen_tombstones(catalog: Catalog, stores: Collection[Store]) -> None:
    """Bring a restored catalog up to date, where no ledger says which erasures it has seen."""
    tombstones = await list_tombstones(stores)
    witnesses = {name: name.removesuffix(_SUFFIX)[-64:] for name in tombstones}
    records = await catalog.get(set(witnesses.values())) if witnesses else {}
    for name, digest in witnesses.items():
        if digest not in records or records[digest].record.state is not State.ERASED:
            data = await read_tombstone(name, tombstones[name])
            await apply_tombstone(catalog, decode_tombstone(name, data or b""))
            await catalog.refresh()

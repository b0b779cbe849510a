"""The catalog's queue of packs that wait to be sealed, which spares upkeep a whole listing."""

from collections.abc import Iterable
from datetime import datetime

import msgspec

from histvault.model.runs import FrozenJson
from histvault.model.times import now
from histvault.storage.catalogs import Catalog
from histvault.storage.ledger.inventory import Seal


class Announced(FrozenJson, frozen=True):
    """A pack as its writer made it. It is announced before it is put, so it may never arrive."""

    seal: Seal
    time: datetime


async def announce(catalog: Catalog, seals: Iterable[Seal]) -> None:
    await catalog.enqueue(
        {seal.name: msgspec.json.encode(Announced(seal, now())) for seal in seals}
    )


async def announced(catalog: Catalog) -> dict[str, Announced]:
    queued = await catalog.queued()
    return {name: msgspec.json.decode(value, type=Announced) for name, value in queued.items()}

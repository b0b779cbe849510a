"""Finding packs in the stores, while upkeep may be moving them."""

from collections.abc import AsyncIterator, Collection, Iterable
from datetime import UTC, date, datetime, time, timedelta
from functools import partial

from histvault.errors import Damaged, NotFound
from histvault.filters.fields import CLOSE_TIME, IS_ARCHIVED, NAMESPACE
from histvault.filters.tree import Compare, all_of
from histvault.model.times import now
from histvault.runtime.tasks import read_ahead
from histvault.storage import layout
from histvault.storage.ledger.inventory import Seal
from histvault.storage.packs.queue import Announced, announced
from histvault.storage.packs.reader import Pack, PackRef, read_packs
from histvault.storage.repository import Repository
from histvault.storage.stores import Store

# Writers index their own packs, so listing need not go on for as long as they write.
_LISTINGS = 5
_LISTINGS_AT_ONCE = 8


async def list_packs(stores: Iterable[Store], prefix: str = layout.PACKS) -> list[PackRef]:
    return [
        PackRef(store, name, size)
        for store in stores
        if store.id
        async for name, size in store.list(prefix)
        if layout.is_pack(name)
    ]


async def packs_of(stores: Collection[Store], namespaces: Collection[str] | None) -> list[PackRef]:
    prefixes = [layout.PACKS] if namespaces is None else map(layout.namespace_prefix, namespaces)
    return [ref for prefix in prefixes for ref in await list_packs(stores, prefix)]


async def packs_since(
    repo: Repository, namespaces: Collection[str] | None, first: date
) -> list[PackRef]:
    """It lists the months from this day on, and so takes no longer as the archive ages."""
    if namespaces is None:
        tallies = await repo.catalog.tally(
            all_of(IS_ARCHIVED, Compare(CLOSE_TIME, ">=", datetime.combine(first, time.min, UTC))),
            [NAMESPACE],
        )
        namespaces = [tally.group[0] for tally in tallies]
    days = (first + timedelta(days=n) for n in range((now().date() - first).days + 1))
    months = {layout.Day(name, day).month_prefix for day in days for name in namespaces}
    listings = read_ahead(months, partial(list_packs, repo.stores_in_use), _LISTINGS_AT_ONCE)
    return [ref async for _, refs in listings for ref in refs]


async def arrived(repo: Repository, waiting: Iterable[Announced]) -> list[Seal]:
    """Those of the announced packs that their stores now hold. It lists only their days."""
    seals = [each.seal for each in waiting if repo.has_store(each.seal.store)]

    async def names_in(day: tuple[str, str]) -> list[str]:
        return [ref.name for ref in await list_packs([repo.store_with_id(day[0])], day[1])]

    days = sorted({(seal.store, layout.day_prefix_of(seal.name)) for seal in seals})
    listings = read_ahead(days, names_in, _LISTINGS_AT_ONCE)
    held = {name async for _, names in listings for name in names}
    return sorted((seal for seal in seals if seal.name in held), key=lambda seal: seal.name)


async def current_packs(repo: Repository) -> list[PackRef]:
    """Those that are sealed or about to be, in the stores at hand, without listing them all."""
    if not repo.ledger.exists:
        return await list_packs(repo.stores_in_use)
    waiting = await arrived(repo, (await announced(repo.catalog)).values())
    await repo.ledger.refresh()
    inventory = await repo.ledger.inventory()
    seals = {seal.name: seal for seal in waiting} | inventory.packs
    at_hand = filter(repo.has_store, {seal.store for seal in seals.values()})
    stores = {store_id: repo.store_with_id(store_id) for store_id in at_hand}
    return [
        PackRef(stores[seal.store], name, seal.size, seal)
        for name, seal in sorted(seals.items())
        if seal.store in stores and name not in inventory.leftovers
    ]


def sealed_ref(repo: Repository, seal: Seal) -> PackRef:
    return PackRef(repo.store_with_id(seal.store), seal.name, seal.size, seal)


async def with_seals(repo: Repository, refs: Iterable[PackRef]) -> list[PackRef]:
    """These packs with what the ledger says of each, and without those that it has removed."""
    await repo.ledger.refresh()
    inventory = await repo.ledger.inventory()
    return [
        ref._replace(seal=inventory.packs.get(ref.name))
        for ref in refs
        if ref.name not in inventory.leftovers
    ]


class PackWalk:
    """A visit to every pack under a prefix, which misses no run that upkeep moves meanwhile.

    A pack is deleted only after its successor is written, so the next listing shows that.
    """

    def __init__(
        self,
        repo: Repository,
        prefix: str = layout.PACKS,
        *,
        whole: bool,
        also: Iterable[Store] = (),
    ) -> None:
        self._repo, self._prefix, self._whole = repo, prefix, whole
        self._stores = [*repo.stores_in_use, *also]
        self._has_moved = False
        self.unreadable: dict[PackRef, Damaged] = {}

    def moved(self) -> None:
        """Call it when a pack that the walk gave has gone since."""
        self._has_moved = True

    async def __aiter__(self) -> AsyncIterator[Pack]:
        seen, listings = set[PackRef](), 0
        while self._has_moved or listings < _LISTINGS:
            listed = await list_packs(self._stores, self._prefix)
            if not (new := [ref for ref in listed if ref not in seen]):
                return
            seen.update(new)
            live = await with_seals(self._repo, new)
            listings, self._has_moved = listings + 1, len(live) < len(new)
            async for ref, pack in read_packs(live, whole=self._whole):
                if isinstance(pack, NotFound):
                    self.moved()
                elif isinstance(pack, Damaged):
                    self.unreadable[ref] = pack
                else:
                    yield pack

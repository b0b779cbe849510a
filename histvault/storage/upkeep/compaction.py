"""Compaction and migration: choosing which packs to rewrite, and where to."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import date, timedelta

from more_itertools import constrained_batches

from histvault.errors import BadInput, CatalogLost, HistvaultError, suggest
from histvault.model.times import now
from histvault.runtime.logs import log
from histvault.storage import layout
from histvault.storage.opening import bind
from histvault.storage.packs.listing import packs_of
from histvault.storage.packs.reader import PackRef
from histvault.storage.packs.rewriting import Rewritten, rewrite
from histvault.storage.repository import Repository
from histvault.storage.stores import Store
from histvault.storage.tombstones import (
    apply_unseen_tombstones,
    list_tombstones,
    read_tombstone,
)
from histvault.storage.upkeep.erasure import purge

SMALL_PACK_BYTES = 8 * 1024 * 1024
MERGED_PACK_BYTES = 16 * 1024 * 1024
# In the background, a day that still gets runs waits for this many small packs.
_PACKS_WORTH_MERGING = 16


@dataclass
class RewritePlan:
    """The packs that a compaction or a migration will rewrite."""

    # Each group becomes one pack, in the store beside it.
    groups: list[tuple[list[PackRef], Store]]

    @property
    def packs(self) -> list[PackRef]:
        return [ref for group, _ in self.groups for ref in group]


def _by_day(packs: Iterable[PackRef]) -> Iterable[list[PackRef]]:
    days = defaultdict(list)
    for ref in packs:
        days[ref.store, layout.day_prefix_of(ref.name)].append(ref)
    return days.values()


def _in_groups(packs: list[PackRef]) -> Iterator[list[PackRef]]:
    return map(
        list,
        constrained_batches(packs, MERGED_PACK_BYTES, get_len=lambda ref: ref.size, strict=False),
    )


def _worth_merging_now(small: list[PackRef]) -> list[PackRef]:
    """Leaves out a pack that is larger than the rest together, or a trickle would rewrite each
    run at every pass instead of a logarithmic number of times.
    """
    small = sorted(small, key=lambda ref: ref.size)
    total = sum(ref.size for ref in small)
    while small and small[-1].size * 2 > total:
        total -= small.pop().size
    return sorted(small, key=lambda ref: ref.name) if len(small) >= _PACKS_WORTH_MERGING else []


async def plan_compaction(
    repo: Repository, namespaces: Collection[str] | None = None, *, in_background: bool = False
) -> RewritePlan:
    await repo.require_complete_catalog()
    packs = await packs_of(repo.stores.values(), namespaces)
    open_since, groups = (now() - timedelta(hours=1)).date(), []
    for small in _by_day(ref for ref in packs if ref.size < SMALL_PACK_BYTES):
        if in_background and layout.date_of(small[0].name) >= open_since:
            small = _worth_merging_now(small)
        groups += [(group, group[0].store) for group in _in_groups(small) if len(group) > 1]
    return RewritePlan(groups)


async def plan_migration(
    repo: Repository,
    source: str,
    target: str,
    namespaces: Collection[str] | None,
    before: date | None,
) -> RewritePlan:
    for name in {source, target} - repo.stores.keys():
        raise BadInput(f"No store is named {name!r}.{suggest(name, repo.stores)}")
    if source == target:
        raise BadInput("The packs are in that store already.")
    await repo.require_complete_catalog()
    packs = await packs_of([repo.stores[source]], namespaces)
    chosen = (ref for ref in packs if not before or layout.date_of(ref.name) < before)
    days = _by_day(chosen)
    return RewritePlan([(group, repo.stores[target]) for day in days for group in _in_groups(day)])


async def execute(
    repo: Repository,
    plan: RewritePlan,
    progress: Callable[[int], None] = lambda _: None,
    tombstones: "Tombstones | None" = None,
) -> Rewritten:
    """Safe to interrupt: the next plan holds what is left."""
    if any(not target.id for _, target in plan.groups):
        await bind(repo, "write")
    result = await (tombstones or Tombstones(repo)).apply()
    for group, target in plan.groups:
        result += await rewrite(repo, group, target)
        progress(len(group))
    return result


class Tombstones:
    """Applies every tombstone again, which finishes any erasure that was interrupted."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._prefixes: dict[str, set[str]] = {}
        # Packs never change, so one that was clean stays so until a new tombstone names its day.
        self._clean: dict[str, set[str]] = {}

    async def apply(self) -> Rewritten:
        repo, result = self._repo, Rewritten()
        stores = repo.stores_in_use
        held = {store: await list_tombstones([store]) for store in stores}
        tombstones = {name: store for names in held.values() for name, store in names.items()}
        if not tombstones:
            return result
        await apply_unseen_tombstones(repo.catalog, stores)
        occupied = defaultdict[str, set[str]](set)
        for store in stores:
            async for name, _ in store.list(layout.PACKS):
                occupied[layout.day_prefix_of(name)].add(name)
                occupied[f"{name.partition('/')[0]}/"].add(name)
        for name, source in tombstones.items():
            for store in stores:
                if name not in held[store]:
                    await store.put(name, await source.get(name))
            if name not in self._prefixes:
                tombstone = await read_tombstone(source, name)
                prefixes = {prefix for runs in tombstone.runs for prefix in runs.prefixes}
                self._prefixes[name] = prefixes
                self._clean = {p: names for p, names in self._clean.items() if p not in prefixes}
        for prefix in sorted(occupied.keys() & set().union(*self._prefixes.values())):
            names = occupied[prefix]
            if not names <= (clean := self._clean.get(prefix, set())):
                purged = await purge(repo, prefix, clean)
                self._clean[prefix] = set() if purged.problems else names
                result += purged
        if result.deleted:
            await repo.catalog.scrub()
        return result


async def keep_compacting(repo: Repository) -> None:
    tombstones = Tombstones(repo)
    while True:
        await asyncio.sleep(repo.settings.compact_pause_seconds)
        try:
            plan = await plan_compaction(repo, in_background=True)
            result = await execute(repo, plan, tombstones=tombstones)
        except CatalogLost:
            raise
        except HistvaultError as error:
            log.warning("could not compact", cause=str(error))
            continue
        if result.deleted:
            log.info("compacted", before=len(result.deleted), after=len(result.written))
        for problem in result.problems:
            log.error("a pack needs `histvault verify --repair`", cause=problem)

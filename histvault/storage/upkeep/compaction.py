"""Compaction and migration: choosing which packs to rewrite, and where to."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta

from more_itertools import constrained_batches

from histvault.errors import BadInput, CatalogLost, HistvaultError, InColdStorage, NotFound, suggest
from histvault.filters.fields import IS_ARCHIVED, STORAGE_PATH, in_namespaces
from histvault.filters.tree import all_of
from histvault.model.times import now
from histvault.runtime.logs import log
from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget
from histvault.runtime.tasks import read_ahead
from histvault.storage import layout
from histvault.storage.ledger.entry import Cause
from histvault.storage.packs.format import MAX_RUNS_PER_PACK
from histvault.storage.packs.listing import current_packs
from histvault.storage.packs.reader import PackRef
from histvault.storage.packs.removal import delete_leftovers
from histvault.storage.packs.rewriting import Group, Rewritten, rewrite
from histvault.storage.repository import Repository
from histvault.storage.upkeep.erasure import finish_erasures
from histvault.storage.upkeep.sealing import seal_new_packs

SMALL_PACK_BYTES = 8 * 1024 * 1024
MERGED_PACK_BYTES = 16 * 1024 * 1024
# In the background, a day that still gets runs waits for this many small packs.
_PACKS_WORTH_MERGING = 16
_FURTHER_PASSES = 5
_PROBES_AT_ONCE = 8


@dataclass
class RewritePlan:
    """The packs that a compaction or a migration will rewrite."""

    cause: Cause
    groups: list[Group]

    @property
    def packs(self) -> list[PackRef]:
        return [ref for group in self.groups for ref in group.packs]


async def _packs(repo: Repository, namespaces: Collection[str] | None) -> list[PackRef]:
    await repo.require_complete_catalog()
    prefixes = ("",) if namespaces is None else tuple(map(layout.namespace_prefix, namespaces))
    return [ref for ref in await current_packs(repo) if ref.name.startswith(prefixes)]


def _mergeable(packs: Iterable[PackRef]) -> Iterable[list[PackRef]]:
    """By what the packs of one merge must share."""
    alike = defaultdict(list)
    for ref in packs:
        alike[ref.store, layout.day_prefix_of(ref.name), ref.seal and ref.seal.origin].append(ref)
    return alike.values()


def _share_of_a_pack(ref: PackRef) -> int:
    runs = ref.seal.runs if ref.seal else 0
    return max(ref.size, runs * MERGED_PACK_BYTES // MAX_RUNS_PER_PACK + 1)


def _in_groups(packs: list[PackRef]) -> Iterator[tuple[PackRef, ...]]:
    return constrained_batches(packs, MERGED_PACK_BYTES, get_len=_share_of_a_pack, strict=False)


def _worth_merging_now(small: list[PackRef]) -> list[PackRef]:
    """Leaves out a pack that is larger than the rest together, or a trickle would rewrite each
    run at every pass instead of a logarithmic number of times.
    """
    small = sorted(small, key=lambda ref: ref.size)
    total = sum(ref.size for ref in small)
    while small and small[-1].size * 2 > total:
        total -= small.pop().size
    return sorted(small, key=lambda ref: ref.name) if len(small) >= _PACKS_WORTH_MERGING else []


async def _is_warm(ref: PackRef) -> bool:
    """A merge that cannot read all its packs would rewrite the others at every pass."""
    try:
        with suppress(NotFound):
            await ref.store.get(ref.name, 0, 1)
    except InColdStorage:
        return False
    return True


async def _warm(packs: Iterable[PackRef]) -> list[PackRef]:
    return [ref async for ref, is_warm in read_ahead(packs, _is_warm, _PROBES_AT_ONCE) if is_warm]


async def _deletes_are_refused(repo: Repository) -> set[str]:
    """The ids of the stores that still hold packs which entries have removed."""
    return set((await repo.ledger.inventory()).leftovers.values())


async def _unused(
    repo: Repository, namespaces: Collection[str] | None, packs: list[PackRef]
) -> list[PackRef]:
    """Those that no record points at, as when two compactions have merged the same packs.

    That only makes them worth a rewrite, in which the deletion rule decides for each run.
    """
    if not packs:
        return []
    await repo.catalog.refresh()
    where = all_of(IS_ARCHIVED, in_namespaces(namespaces))
    used = {tally.group[0] for tally in await repo.catalog.tally(where, [STORAGE_PATH])}
    return await _warm(ref for ref in packs if ref.name not in used)


async def plan_compaction(
    repo: Repository, namespaces: Collection[str] | None = None, *, in_background: bool = False
) -> RewritePlan:
    packs = await _packs(repo, namespaces)
    open_since, groups = (now() - timedelta(hours=1)).date(), []
    for small in _mergeable(ref for ref in packs if _share_of_a_pack(ref) < SMALL_PACK_BYTES):
        if len(small) == 1:
            continue
        if layout.date_of(small[0].name) < open_since:
            small = await _warm(small)
        elif in_background:
            small = _worth_merging_now(small)
        groups += [Group(group, group[0].store) for group in _in_groups(small) if len(group) > 1]
    # Not in the background, since finding them takes longer as the archive grows.
    if not in_background:
        merging = {ref.name for group in groups for ref in group.packs}
        with_others = (ref for alike in _mergeable(packs) if len(alike) > 1 for ref in alike)
        others = [ref for ref in with_others if ref.name not in merging]
        groups += [Group([ref], ref.store) for ref in await _unused(repo, namespaces, others)]
    return RewritePlan("merged", groups)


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
    await repo.require_all_stores()
    chosen = (
        ref
        for ref in await _packs(repo, namespaces)
        if ref.store is repo.stores[source] and (not before or layout.date_of(ref.name) < before)
    )
    groups = (group for alike in _mergeable(chosen) for group in _in_groups(alike))
    return RewritePlan("moved", [Group(group, repo.stores[target]) for group in groups])


async def execute(
    repo: Repository,
    plan: RewritePlan,
    progress: Callable[[int], None] = lambda _: None,
    *,
    in_background: bool = False,
) -> Rewritten:
    """A whole upkeep pass. It is safe to interrupt: the next plan holds what is left."""
    result = await seal_new_packs(repo, sparingly=in_background)
    result += await finish_erasures(repo)
    result.undeleted |= await delete_leftovers(repo)
    # Several small merges share an entry, so that many namespaces do not make many entries.
    for groups in constrained_batches(
        plan.groups,
        MERGED_PACK_BYTES,
        get_len=lambda group: sum(map(_share_of_a_pack, group.packs)),
        strict=False,
    ):
        # Where the old packs cannot be deleted, merging would only add to them.
        refusing = await _deletes_are_refused(repo) if plan.cause == "merged" else ()
        useful = [group for group in groups if group.target.id not in refusing]
        result += await rewrite(repo, useful, plan.cause)
        progress(sum(len(group.packs) for group in groups))
    await repo.ledger.save_inventory(sparingly=in_background)
    return result


async def merge_further(
    repo: Repository, namespaces: Collection[str] | None, done: Rewritten
) -> None:
    """Merged packs can come out small enough to merge again, which is not left to the next call."""
    step = done
    # Bounded, since packs that arrive meanwhile would keep it going.
    for _ in range(_FURTHER_PASSES):
        if step.problems or not (
            step.deleted and (plan := await plan_compaction(repo, namespaces)).groups
        ):
            return
        done += (step := await execute(repo, plan))


async def background_pass(repo: Repository) -> Rewritten:
    plan = await plan_compaction(repo, in_background=True)
    return await execute(repo, plan, in_background=True)


async def keep_compacting(repo: Repository) -> None:
    while True:
        await asyncio.sleep(repo.settings.compact_pause_seconds)
        try:
            with retry_budget(JOB_RETRY_SECONDS):
                result = await background_pass(repo)
        except CatalogLost:
            raise
        except HistvaultError as error:
            log.warning("could not compact", cause=str(error))
            continue
        if result.deleted:
            log.info("compacted", before=len(result.deleted), after=len(result.written))
        for problem in result.problems:
            log.error("a pack needs `histvault verify --repair`", cause=problem)

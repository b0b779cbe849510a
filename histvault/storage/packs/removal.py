"""Taking packs out of the archive: first the ledger's entry, and only then their deletion."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import msgspec
from more_itertools import chunked

from histvault.errors import Refusal
from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget
from histvault.runtime.tasks import run_all
from histvault.storage.ledger.entry import Cause, Change, Dropped, Removal
from histvault.storage.ledger.inventory import Inventory, Seal
from histvault.storage.repository import Repository

_DELETES_AT_ONCE = 8


class Contents(NamedTuple):
    """A pack, with its runs' digests and checksums in their order."""

    seal: Seal
    pairs: Sequence[tuple[str, str]]


def exchange(
    inventory: Inventory,
    number: int,
    old: Sequence[Contents],
    new: Sequence[Contents],
    cause: Cause,
) -> tuple[list[Removal], list[Seal]]:
    """What entry `number` must say for old packs to give way to new ones.

    Each history keeps the number of the entry that first sealed it, or is listed as dropped. That
    is how the runs of a statement are told from later ones, whatever has been merged since.
    """

    def held_since(pack: Contents) -> dict[tuple[str, str], int]:
        sealed = inventory.packs.get(pack.seal.name)
        return dict(zip(pack.pairs, sealed.held_since(), strict=False)) if sealed else {}

    since: dict[tuple[str, str], int] = {}
    for pack in (*old, *new):
        for pair, first in held_since(pack).items():
            since[pair] = min(first, since.get(pair, first))
    kept = {pair for pack in new for pair in pack.pairs}
    removals = [
        Removal(
            pack.seal.store,
            pack.seal.name,
            cause,
            [Dropped(*pair, first) for pair, first in held_since(pack).items() if pair not in kept],
        )
        for pack in old
    ]
    seals = []
    for pack in new:
        numbers = groupby(since.get(pair, number) for pair in pack.pairs)
        stretches = tuple((len(list(same)), first) for first, same in numbers)
        seals.append(msgspec.structs.replace(pack.seal, since=stretches))
    return removals, seals


async def delete_leftovers(repo: Repository) -> dict[str, Refusal]:
    """Delete the packs that entries have removed. Returns those that stay, with the cause."""
    leftovers = dict((await repo.ledger.inventory()).leftovers)
    deleted, staying = list[str](), dict[str, Refusal]()
    for store in repo.stores_in_use:
        names = [name for name, store_id in leftovers.items() if store_id == store.id]
        try:
            # A store that refuses deletes is no reason for a service to stand still.
            with retry_budget(JOB_RETRY_SECONDS):
                for some in [names[:1], *chunked(names[1:], _DELETES_AT_ONCE)]:
                    await run_all(map(store.delete, some))
                    deleted += some
        except Refusal as refusal:
            staying |= dict.fromkeys(set(names).difference(deleted), refusal)

    async def plan() -> Change | None:
        unrecorded = (await repo.ledger.inventory()).leftovers.keys() & deleted
        return Change(action="deleted", deleted=sorted(unrecorded)) if unrecorded else None

    if deleted:
        await repo.commit(plan)
    return staying

"""Reading the whole ledger past any damage, and mending it from its copies."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from histvault.errors import Damaged, NotFound
from histvault.model.link import START, Link
from histvault.storage import layout
from histvault.storage.ledger.chain import read_entries, read_entry, sizes_in
from histvault.storage.ledger.entry import StoredEntry, apply
from histvault.storage.ledger.inventory import Inventory
from histvault.storage.ledger.ledger import Ledger
from histvault.storage.marker import CopyState
from histvault.storage.stores import Store


class Replay(NamedTuple):
    """The inventory that the intact entries give, and the entries that are not intact."""

    inventory: Inventory
    broken: list[tuple[Store, int]]


async def replay(
    ledger: Ledger, mirrors: Sequence[Store] = (), *, thorough: bool = False
) -> Replay:
    """From the store alone. Mirrors are compared byte for byte if `thorough`, and else by size."""
    home, head, first = ledger.store, ledger.head, max(1, ledger.summary.restated_at)
    inventory, broken, held = Inventory(), [], None
    written: dict[int, tuple[int, Link]] = {}

    def settle(stored: StoredEntry | None, vouched_for: Link | None) -> None:
        nonlocal inventory
        if stored and vouched_for in (None, stored.link):
            inventory = apply(inventory, stored)
            written[stored.link.number] = len(stored.data), stored.link
        elif stored:
            broken.append((home, stored.link.number))

    async for number, stored in read_entries(home, range(first, head.number + 1)):
        # An entry counts only once the next has vouched for it, if there is one to ask.
        settle(held, stored and stored.entry.previous)
        broken += [] if (held := stored) else [(home, number)]
    settle(held, head)
    inventory.at = head
    if not ledger.is_frozen and (last := max(await sizes_in(home), default=0)) > head.number:
        await ledger.refresh()
        broken += [(home, ledger.head.number + 1)] if ledger.head.number < last else []
    for mirror in mirrors:
        sizes = await sizes_in(mirror)
        wrong = {number for number, (size, _) in written.items() if sizes.get(number) != size}
        async for number, stored in read_entries(mirror, sorted(written if thorough else wrong)):
            if not stored or stored.link != written[number][1]:
                broken.append((mirror, number))
        if (ahead := max(sizes, default=0)) > head.number and not await read_entry(home, ahead):
            broken.append((home, ahead))
    return Replay(inventory, broken)


async def start_at_last_entry(ledger: Ledger, store: Store, *, tolerant: bool) -> bool:
    """For when no catalog says where the ledger ends. Returns whether its end is intact.

    If it is not, and the caller is tolerant, the summary is the latest that can be read.
    """
    if not (numbers := sorted(await sizes_in(store), reverse=True)):
        return True
    last = await read_entry(store, numbers[0])
    try:
        await ledger.start_at(store, last.link if last else Link(numbers[0], ""))
    except Damaged:
        if not tolerant:
            raise
        await ledger.start_past_damage(store, numbers)
        return False
    return True


async def start_copy(ledger: Ledger, store: Store, state: CopyState) -> None:
    if state.until == START:
        raise NotFound(
            f"The first `histvault copy` to {store.location} has not finished. Run it again."
        )
    await ledger.start_at(store, state.until)
    ledger.is_frozen = True


async def mend(
    stores: Sequence[Store], sources: Mapping[Store, int], seen: Link = START
) -> list[int]:
    """Make the stores' ledgers whole from each other, and from sources up to the entry beside each.

    The first store's own chain is never replaced by another. Returns the numbers that were mended.
    """
    sizes = {store: await sizes_in(store) for store in (*stores, *sources)}
    puts: list[tuple[Store, StoredEntry]] = []

    async def mend_one(
        number: int, expected: Link | None, previous: Link | None = None
    ) -> StoredEntry | None:
        found = {
            store: await read_entry(store, number)
            for store, held in sizes.items()
            if number in held and number <= sources.get(store, number)
        }
        for stored in filter(None, found.values()):
            if expected in (None, stored.link) and previous in (None, stored.entry.previous):
                for store in stores:
                    # Where nothing vouches for either of two readable entries, both stay.
                    if (own := found.get(store)) is None or (expected and own.link != expected):
                        puts.append((store, stored))
                return stored
        return None

    top = max(sizes[stores[0]], default=0)
    head = below = await mend_one(top, seen if seen.number == top else None) if top else None
    for number in range(top - 1, 0, -1):
        below = await mend_one(number, below and below.entry.previous)
    end = head.link if head else None if top else START
    while end and (later := await mend_one(end.number + 1, None, end)):
        end = later.link
    # From the start on, so that a crash leaves no new hole.
    for store, stored in sorted(puts, key=lambda each: each[1].link.number):
        await store.put(layout.entry_name(stored.link.number), stored.data)
    return sorted({stored.link.number for _, stored in puts})

"""Reading the entries that one store holds, and checking that they form a chain."""

from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

from histvault.errors import Damaged, NotFound
from histvault.model.link import Link
from histvault.runtime.tasks import read_ahead
from histvault.storage import layout
from histvault.storage.ledger.entry import StoredEntry, decode_entry
from histvault.storage.stores import Store

ENTRIES_AT_ONCE = 16


class BrokenLedger(Damaged):
    """An entry of the ledger that is missing, or is not the one that was written."""

    def __init__(self, store: Store, number: int) -> None:
        super().__init__(
            f"Entry {number} of the ledger in {store.location} is missing or has been changed. "
            "Check that this is the right store, and not an old copy of it. `histvault verify "
            "--repair` mends it from another store or a copy; `histvault rebuild` goes on "
            "without it."
        )


async def sizes_in(store: Store) -> dict[int, int]:
    """Of every entry, by number."""
    sizes = {}
    with suppress(NotFound):
        async for name, size in store.list(layout.LEDGER):
            if number := layout.entry_number(name):
                sizes[number] = size
    return sizes


async def read_entry(store: Store, number: int) -> StoredEntry | None:
    """None if it is missing or unreadable."""
    with suppress(NotFound, Damaged):
        return decode_entry(number, await store.get(layout.entry_name(number)))
    return None


async def read_linked(store: Store, link: Link) -> StoredEntry:
    stored = await read_entry(store, link.number)
    if not stored or stored.link != link:
        raise BrokenLedger(store, link.number)
    return stored


def read_entries(
    store: Store, numbers: Iterable[int]
) -> AsyncIterator[tuple[int, StoredEntry | None]]:
    return read_ahead(numbers, lambda number: read_entry(store, number), ENTRIES_AT_ONCE)

"""Following the ledger and appending to it."""

import asyncio
import base64
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import msgspec
import zstandard

from histvault.errors import Damaged
from histvault.model.link import START, Link
from histvault.model.times import now
from histvault.runtime.tasks import read_ahead
from histvault.storage import layout
from histvault.storage.catalogs import Catalog
from histvault.storage.ledger.chain import (
    ENTRIES_AT_ONCE,
    BrokenLedger,
    read_entry,
    read_linked,
    sizes_in,
)
from histvault.storage.ledger.entry import (
    LEDGER_VERSION,
    Change,
    Entry,
    StoredEntry,
    apply,
    decode_entry,
    encode_entry,
)
from histvault.storage.ledger.inventory import Inventory
from histvault.storage.ledger.summary import Summary
from histvault.storage.stores import Store

# It decides on the ledger as it then is, and is called again after each race that it loses.
Plan = Callable[[], Awaitable[Change | None]]

_RECENT_ENTRIES = 32
_INVENTORY = "inventory"


class Ledger:
    """One process's view of the ledger. An archive of an earlier release has none yet."""

    def __init__(self, store: Store, catalog: Catalog) -> None:
        self.store, self._catalog = store, catalog
        self.head, self.summary = START, Summary()
        # A copy's ledger ends where its marker says, and nothing is appended to it.
        self.is_frozen = False
        # The numbers of the entries that this process wrote.
        self.own_entries: set[int] = set()
        self._summary_entry: StoredEntry | None = None
        self._recent: dict[int, StoredEntry] = {}
        self._inventory: Inventory | None = None
        self._saved_at = START
        self._removals: list[set[str]] = []
        self._mirrored: dict[Store, int] = {}
        self._appending, self._following, self._tallying = (asyncio.Lock() for _ in range(3))

    @property
    def exists(self) -> bool:
        return self.head != START

    async def start_at(self, store: Store, link: Link) -> None:
        """Two requests at most, however long the ledger is. Raises BrokenLedger."""
        stored = await read_linked(store, link)
        at = stored.entry.summary_at
        with_summary = await read_linked(store, at) if at else stored
        self.store, self._recent, self._inventory = store, {}, None
        self._advance(with_summary)
        self._advance(stored)

    async def start_past_damage(self, store: Store, numbers: Sequence[int]) -> None:
        """Go on after the first of these entries whatever it holds, with the latest summary."""
        self.store, self._recent, self._inventory = store, {}, None
        for number in numbers:
            if (stored := await read_entry(store, number)) and stored.entry.summary:
                self._advance(stored)
                break
        data = await store.get(layout.entry_name(numbers[0]))
        self.head = Link(numbers[0], hashlib.sha256(data).hexdigest())

    def _advance(self, stored: StoredEntry) -> None:
        self.head = stored.link
        if stored.entry.summary:
            self.summary, self._summary_entry = stored.entry.summary, stored
        for names in self._removals:
            names.update(removal.name for removal in stored.entry.removed)
        self._recent[stored.link.number] = stored
        self._recent.pop(stored.link.number - _RECENT_ENTRIES, None)

    async def refresh(self) -> None:
        """Read the entries that others have appended. One request, if there are none."""
        async with self._following:
            while not self.is_frozen:
                number = self.head.number + 1
                if (data := await self.store.get_if_there(layout.entry_name(number))) is None:
                    return
                try:
                    stored = decode_entry(number, data)
                except Damaged:
                    raise BrokenLedger(self.store, number) from None
                if stored.entry.previous != self.head:
                    raise BrokenLedger(self.store, number - 1)
                self._advance(stored)

    async def entries(self, after: Link, until: Link) -> AsyncIterator[StoredEntry]:
        """Raises BrokenLedger unless they lead from the one link to the other."""

        async def read(number: int) -> StoredEntry | None:
            return self._recent.get(number) or await read_entry(self.store, number)

        numbers = range(after.number + 1, until.number + 1)
        async for number, stored in read_ahead(numbers, read, ENTRIES_AT_ONCE):
            if not stored or stored.entry.previous != after:
                raise BrokenLedger(self.store, after.number if stored else number)
            yield stored
            after = stored.link
        if after != until:
            raise BrokenLedger(self.store, after.number)

    async def inventory(self) -> Inventory:
        """As of `head`. It changes in place as the ledger grows, so copy what you iterate over."""
        async with self._tallying:
            if not self._inventory:
                self._inventory = await self._saved_inventory() or await self._restated_inventory()
            inventory, self._inventory = self._inventory, None
            self._inventory = await self._brought_to_head(inventory)
            return self._inventory

    async def _brought_to_head(self, inventory: Inventory) -> Inventory:
        while inventory.at != self.head:
            async for stored in self.entries(inventory.at, self.head):
                inventory = apply(inventory, stored)
        return inventory

    async def _saved_inventory(self) -> Inventory | None:
        """The catalog keeps a snapshot, so that upkeep need not replay the ledger."""
        saved = await self._catalog.metadata(_INVENTORY) if self.exists else None
        with suppress(Damaged, ValueError, zstandard.ZstdError):
            if saved:
                text = zstandard.decompress(base64.b64decode(saved))
                inventory = msgspec.json.decode(text, type=Inventory)
                self._saved_at = inventory.at
                if inventory.at.number > self.head.number:
                    await self.refresh()
                return await self._brought_to_head(inventory)
        return None

    async def _restated_inventory(self) -> Inventory:
        if not (number := self.summary.restated_at):
            return Inventory()
        if not (stored := await read_entry(self.store, number)):
            raise BrokenLedger(self.store, number)
        return apply(Inventory(), stored)

    def adopt_inventory(self, inventory: Inventory) -> None:
        """One that was replayed from the store, which is the truth whatever the catalog kept."""
        self._inventory, self._saved_at = inventory, START

    async def save_inventory(self, *, sparingly: bool = False) -> None:
        """Sparingly, it writes about as much per entry however large the archive is."""
        inventory = self._inventory and await self.inventory()
        if inventory and inventory.at != self._saved_at:
            behind = inventory.at.number - self._saved_at.number
            if not sparingly or behind * 1000 > len(inventory.packs):
                self._saved_at = inventory.at
                encoded = base64.b64encode(zstandard.compress(msgspec.json.encode(inventory)))
                await self._catalog.set_metadata(_INVENTORY, encoded)

    @asynccontextmanager
    async def noting_removals(self) -> AsyncIterator[set[str]]:
        """The packs that a listing within this context may show, though an entry removed them."""
        names: set[str] = set()
        self._removals.append(names)
        try:
            names.update((await self.inventory()).leftovers)
            yield names
        finally:
            self._removals = [each for each in self._removals if each is not names]

    async def append(self, plan: Plan) -> StoredEntry | None:
        """Put-if-absent is the only ordering: whoever loses the race reads on and plans again."""
        assert not self.is_frozen
        async with self._appending:
            while True:
                await self.refresh()
                head = self.head
                change = await plan()
                if self.head != head:
                    continue
                if change is None:
                    return None
                stored = self._next_entry(change)
                await self.store.put_new(layout.entry_name(stored.link.number), stored.data)
                # What the store then holds decides, since a reply may have been lost.
                await self.refresh()
                if self.head == head:
                    raise BrokenLedger(self.store, stored.link.number)
                winner = self._recent.get(stored.link.number) or await read_entry(
                    self.store, stored.link.number
                )
                if winner and winner.link == stored.link:
                    self.own_entries.add(stored.link.number)
                    return stored

    def _next_entry(self, change: Change) -> StoredEntry:
        for stored in (self._summary_entry, self._recent.get(self.head.number)):
            if stored:
                stored.require_understood()
        entry = Entry(
            **msgspec.structs.asdict(change),
            ledger_version=LEDGER_VERSION,
            number=self.head.number + 1,
            previous_sha256=self.head.sha256,
            time=now(),
            summary_at=None if change.summary else self._summary_entry and self._summary_entry.link,
        )
        return encode_entry(entry)

    async def mirror(self, stores: Sequence[Store]) -> None:
        """Bring their copies of the ledger up to date, so that any can take over as its home."""
        for store in (each for each in stores if each is not self.store):
            head = self.head.number
            if store not in self._mirrored:
                is_close = await store.get_if_there(layout.entry_name(head - 1))
                self._mirrored[store] = (
                    head - 1 if is_close else max(await sizes_in(store), default=0)
                )
            numbers = range(self._mirrored[store] + 1, head + 1)
            async for number, data in read_ahead(numbers, self._bytes_of, ENTRIES_AT_ONCE):
                name = layout.entry_name(number)
                if data and not await store.put_new(name, data) and await store.get(name) != data:
                    raise BrokenLedger(store, number)
                self._mirrored[store] = number

    async def _bytes_of(self, number: int) -> bytes | None:
        stored = self._recent.get(number)
        return stored.data if stored else await self.store.get_if_there(layout.entry_name(number))

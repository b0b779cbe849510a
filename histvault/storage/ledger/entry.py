"""One entry of the ledger, and what it does to the inventory. docs/format.md describes it."""

import hashlib
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec
import zstandard

from histvault.errors import Damaged, NewerFormat
from histvault.model.link import Link
from histvault.model.runs import FrozenJson
from histvault.storage import layout
from histvault.storage.growth import require_understood
from histvault.storage.ledger.inventory import Coverage, Expiry, Inventory, Seal, TombstoneSeal
from histvault.storage.ledger.summary import Summary
from histvault.storage.tombstones import Tombstone, decode_tombstone

LEDGER_VERSION = 1
_MAX_ENTRY_BYTES = 1024**3

Cause = Literal["merged", "moved", "erased", "expired", "mended", "lost"]


class Dropped(NamedTuple):
    """A history that left the archive with a pack, because its run was erased or has a better."""

    digest: str
    checksum: str
    since: int


class Expired(NamedTuple):
    """Expired histories of a pack, all held since the same entry."""

    since: int
    runs: int
    # Only while other runs of their day remain, which a statement cannot vouch for without them.
    leaves: bytes


class Removal(FrozenJson, frozen=True):
    """A pack that may now be deleted. Its runs are in this entry's new packs, or else dropped."""

    store: str
    name: str
    cause: Cause
    dropped: list[Dropped] = []
    expired: list[Expired] = []


class Change(FrozenJson, frozen=True, kw_only=True):
    """What an entry says."""

    # In a few words, for people who read the ledger.
    action: str
    # The whole summary, if it has changed.
    summary: Summary | None = None
    added: list[Seal] = []
    removed: list[Removal] = []
    deleted: list[str] = []
    set_aside: list[str] = []
    # The text of each new tombstone, by its name; and the names of those that are finished.
    tombstones: dict[str, str] = {}
    finished: list[str] = []
    expiry: Expiry | None = None
    coverage: dict[str, Coverage] = {}
    # The whole inventory, which then takes the place of all earlier entries.
    inventory: Inventory | None = None


class Entry(Change, frozen=True, kw_only=True):
    """A change, with its place in the chain."""

    ledger_version: int
    number: int
    previous_sha256: str
    time: datetime
    # The entry that holds the summary, unless this one does.
    summary_at: Link | None = None

    @property
    def previous(self) -> Link:
        return Link(self.number - 1, self.previous_sha256)

    def erasures(self) -> dict[str, Tombstone]:
        return {
            name: decode_tombstone(name, text.encode()) for name, text in self.tombstones.items()
        }

    def deleted_days(self) -> set[str]:
        """The prefixes under which it erases or expires runs."""
        erased = (
            prefix
            for each in self.erasures().values()
            for runs in each.runs
            for prefix in runs.prefixes
        )
        return {
            *erased,
            *(
                layout.day_prefix_of(each.name)
                for each in self.removed
                if each.cause in ("erased", "expired")
            ),
        }


class _Version(FrozenJson, frozen=True):
    ledger_version: int


class StoredEntry(NamedTuple):
    """An entry as a store holds it."""

    entry: Entry
    link: Link
    data: bytes

    def require_understood(self) -> None:
        what = f"Entry {self.link.number} of the ledger"
        require_understood(what, zstandard.decompress(self.data), self.entry)


def encode_entry(entry: Entry) -> StoredEntry:
    data = zstandard.ZstdCompressor(write_checksum=True).compress(msgspec.json.encode(entry))
    return StoredEntry(entry, Link(entry.number, hashlib.sha256(data).hexdigest()), data)


def decode_entry(number: int, data: bytes) -> StoredEntry:
    name = layout.entry_name(number)
    try:
        if not 0 <= zstandard.frame_content_size(data) <= _MAX_ENTRY_BYTES:
            raise zstandard.ZstdError("its size is wrong")
        text = zstandard.decompress(data)
        if (version := msgspec.json.decode(text, type=_Version).ledger_version) > LEDGER_VERSION:
            raise NewerFormat(
                f"{name} has ledger version {version}, and this histvault reads up to version "
                f"{LEDGER_VERSION}. Upgrade histvault."
            )
        entry = msgspec.json.decode(text, type=Entry)
    except (zstandard.ZstdError, msgspec.DecodeError) as error:
        raise Damaged(f"{name} cannot be read: {error}.") from None
    if entry.number != number or not (entry.summary or entry.summary_at):
        raise Damaged(f"{name} is not entry {number}.")
    return StoredEntry(entry, Link(number, hashlib.sha256(data).hexdigest()), data)


def apply(inventory: Inventory, stored: StoredEntry) -> Inventory:
    """The inventory after an entry. The one that is given may be changed."""
    entry = stored.entry
    if entry.inventory:
        inventory = msgspec.json.decode(msgspec.json.encode(entry.inventory), type=Inventory)
    for removal in entry.removed:
        inventory.packs.pop(removal.name, None)
        inventory.leftovers[removal.name] = removal.store
    for seal in entry.added:
        since = seal.since or ((seal.runs, entry.number),)
        inventory.packs[seal.name] = msgspec.structs.replace(seal, since=since)
    for name in entry.deleted:
        inventory.leftovers.pop(name, None)
    for name, tombstone in entry.erasures().items():
        inventory.tombstones[name] = TombstoneSeal(
            entry.number,
            hashlib.sha256(entry.tombstones[name].encode()).hexdigest(),
            tombstone.erased_at,
            tombstone.reason,
            tombstone.count,
            tuple(sorted({prefix for runs in tombstone.runs for prefix in runs.prefixes})),
            note=tombstone.note,
        )
    for name in inventory.tombstones.keys() & entry.finished:
        inventory.tombstones[name] = msgspec.structs.replace(
            inventory.tombstones[name], finished=True
        )
    inventory.expiries |= {entry.number: entry.expiry} if entry.expiry else {}
    inventory.coverage |= entry.coverage
    inventory.set_aside += entry.set_aside
    inventory.at = stored.link
    return inventory

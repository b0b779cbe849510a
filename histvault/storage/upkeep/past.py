"""What the archive held at an earlier entry of its ledger, whatever has happened since."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from more_itertools import sliced

from histvault.errors import Damaged
from histvault.model.link import Link
from histvault.storage import layout
from histvault.storage.ledger.inventory import LEAF_BYTES, Seal, leaf_of
from histvault.storage.packs.listing import sealed_ref
from histvault.storage.packs.reader import Pack, read_packs
from histvault.storage.repository import Repository
from histvault.storage.tombstones import decode_tombstone
from histvault.storage.upkeep.erasure import tombstone_bytes


@dataclass
class ExpiredSince:
    """What the ledger has kept of one day's expired histories."""

    time: datetime
    leaves: set[bytes] = field(default_factory=set)
    # Those that went with the last of their day, and left only their number.
    without_leaves: int = 0


def hash_of_day(pairs: Iterable[tuple[str, str]], leaves: Iterable[bytes] = ()) -> str:
    return hashlib.sha256(b"".join(sorted({*map(leaf_of, pairs), *leaves}))).hexdigest()


class Past:
    """The histories that the archive held at an earlier entry, by day."""

    def __init__(self, repo: Repository, at: Link) -> None:
        self._repo, self._number, self._read_until = repo, at.number, at
        self._dropped = defaultdict[str, set[tuple[str, str]]](set)
        self._seals: dict[str, list[Seal]] | None = None
        self._erasures: dict[str, tuple[str, datetime]] = {}
        self._tombstones_read: set[str] = set()
        self.namespaces: dict[str, str] = {}
        self.expired: dict[str, ExpiredSince] = {}

    async def days(self) -> set[str]:
        return {*await self._follow(), *self._dropped, *self.expired}

    async def has_packs(self, day: str) -> bool:
        return day in await self._follow()

    async def _follow(self) -> dict[str, list[Seal]]:
        if self._seals is None:
            await self._repo.ledger.refresh()
            inventory = await self._repo.ledger.inventory()
            head, self._seals = inventory.at, defaultdict(list)
            for seal in inventory.packs.values():
                if any(number <= self._number for _, number in seal.since):
                    self._seals[layout.day_prefix_of(seal.name)].append(seal)
            async for entry, _, _ in self._repo.ledger.entries(self._read_until, head):
                for removal in entry.removed:
                    for since, runs, leaves in removal.expired:
                        if since <= self._number:
                            gone = self.expired.setdefault(
                                layout.day_prefix_of(removal.name), ExpiredSince(entry.time)
                            )
                            gone.leaves.update(sliced(leaves, LEAF_BYTES))
                            gone.without_leaves += 0 if leaves else runs
                    for digest, checksum, since in removal.dropped:
                        if since <= self._number:
                            self._dropped[layout.day_prefix_of(removal.name)].add(
                                (digest, checksum)
                            )
            self._read_until = head
        return self._seals

    async def erasure_of(self, digest: str) -> tuple[str, datetime] | None:
        """Its cause and time, from the tombstones, which are read newest first."""
        if digest not in self._erasures:
            await self._repo.ledger.refresh()
            for name in reversed(list((await self._repo.ledger.inventory()).tombstones)):
                if digest not in self._erasures and name not in self._tombstones_read:
                    self._tombstones_read.add(name)
                    tombstone = decode_tombstone(name, await tombstone_bytes(self._repo, name))
                    digests = (each for runs in tombstone.runs for each in runs.digests)
                    self._erasures |= dict.fromkeys(
                        digests, (tombstone.reason, tombstone.erased_at)
                    )
        return self._erasures.get(digest)

    async def pairs(self, day: str) -> set[tuple[str, str]]:
        """Digests and checksums. Raises Damaged if a pack of the day cannot be read."""
        seals = (await self._follow()).get(day, [])
        pairs = set(self._dropped.get(day, ()))
        async for ref, pack in read_packs(
            (sealed_ref(self._repo, seal) for seal in seals), whole=False
        ):
            if not isinstance(pack, Pack):
                self._seals = None
                if ref.seal in (await self._follow()).get(day, []):
                    raise Damaged(str(pack))
                return await self.pairs(day)
            assert ref.seal
            self.namespaces[day] = pack.envelope.namespace
            since = ref.seal.held_since()
            pairs.update(pair for pair in pack.pairs if next(since) <= self._number)
        return pairs

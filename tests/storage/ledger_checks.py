"""What must hold of the ledger at every moment, read straight from the stores' bytes."""

from functools import cache

import msgspec

from histvault.storage import layout
from histvault.storage.ledger.entry import decode_entry
from histvault.storage.marker import Marker
from histvault.storage.packs.format import checksum_of
from histvault.storage.packs.reader import Pack, PackRef
from tests.support import made_up_key

decoded = cache(decode_entry)


@cache
def ranks_in(name, data):
    runs = Pack(PackRef(None, name, len(data)), data).envelope.runs
    return {entry.key_in("shop"): entry.rank_in(name) for entry in runs}


def entries_in(objects, until=None):
    numbers = sorted(filter(None, map(layout.entry_number, objects)))[:until]
    assert numbers == list(range(1, len(numbers) + 1)), "the ledger has a hole"
    return [decoded(number, objects[layout.entry_name(number)]) for number in numbers]


def erased_by(entries):
    tombstones = (each for entry, _, _ in entries for each in entry.erasures().values())
    return {digest for each in tombstones for runs in each.runs for digest in runs.digests}


def sealed_by(entries):
    seals = {}
    for entry, _, _ in entries:
        for removal in entry.removed:
            seals.pop(removal.name, None)
        seals |= {seal.name: seal for seal in entry.added}
    return seals


class LedgerChecks:
    def __init__(self, stores):
        self.stores = stores
        # By run: the best history that the ledger has ever sealed.
        self.sealed_quality, self.chain = {}, []

    def check(self):
        entries = entries_in(self.stores["default"])
        chain = [each.link for each in entries]
        assert chain[: len(self.chain)] == self.chain, "an entry was rewritten"
        assert [each.entry.previous for each in entries[1:]] == chain[:-1], "the chain is broken"
        self.chain = chain
        mirrored = [each.link for each in entries_in(self.stores["cold"])]
        assert mirrored == chain[: len(mirrored)], "the stores' ledgers have forked"
        best, erased = {}, erased_by(entries)
        for name, seal in sealed_by(entries).items():
            data = self.stores[seal.store].get(name)
            assert data, "a sealed pack was deleted before an entry removed it"
            assert seal.sha256 in ("", checksum_of(data)), "a sealed pack has changed"
            for key, rank in ranks_in(name, data).items():
                best[key] = max(rank.quality, best.get(key, rank.quality))
        for key, quality in self.sealed_quality.items():
            assert key.digest in erased or (key in best and best[key] >= quality), (
                "an entry removed a pack without accounting for its runs"
            )
        self.sealed_quality |= best
        self._check_copy()
        self._check_holds(entries)

    def _check_holds(self, entries):
        """Each hold is named after the workflow id that it covers."""
        held = {}
        for stored in entries:
            held = stored.entry.summary.holds if stored.entry.summary else held
            covered = {made_up_key(int(name.rpartition("-")[2])).digest for name in held}
            assert not covered & erased_by([stored]), "a held run was erased"
        for seal in held.values():
            assert layout.hold_name(seal.sha256) in self.stores["default"]

    def copied_entries(self):
        copy = self.stores["copy"]
        if layout.MARKER not in copy:
            return []
        until = msgspec.json.decode(copy[layout.MARKER], type=Marker).copy.until.number
        return [decoded(n, copy[layout.entry_name(n)]) for n in range(1, until + 1)]

    def _check_copy(self):
        entries = self.copied_entries()
        assert [each.link for each in entries] == self.chain[: len(entries)]
        assert sealed_by(entries).keys() <= self.stores["copy"].keys(), "the copy lacks a pack"

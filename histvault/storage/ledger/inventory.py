"""The large part of what the ledger says: every pack and tombstone that the stores should hold."""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import date, datetime
from itertools import repeat

from histvault.model.link import START, Link
from histvault.model.runs import FrozenJson, Json
from histvault.model.times import EPOCH, is_in_the_future

LEAF_BYTES = 16


class Seal(FrozenJson, frozen=True):
    """What a pack must be. One that was damaged before it could be sealed has no hashes."""

    store: str
    name: str
    size: int
    runs: int
    envelope_sha256: str = ""
    # Over its runs' digests and checksums, so that they can be recognised without the envelope.
    runs_sha256: str = ""
    # Of the whole pack, where whoever sealed it had all its bytes.
    sha256: str = ""
    # The namespace id and the server version. Only packs that share them can be merged.
    origin: str = ""
    # Stretches of its runs: how many, and the entry since which their histories have been held.
    since: tuple[tuple[int, int], ...] = ()

    def held_since(self) -> Iterator[int]:
        """For each run, in the order of the envelope."""
        return (each for count, number in self.since for each in repeat(number, count))


class TombstoneSeal(FrozenJson, frozen=True):
    """What a tombstone must be. Its entry holds its whole content."""

    entry: int
    sha256: str
    erased_at: datetime
    reason: str
    runs: int
    # Where packs may hold its runs.
    prefixes: tuple[str, ...]
    finished: bool = False
    note: str = ""


class Expiry(FrozenJson, frozen=True):
    """The expiry of runs of one namespace and close day. It names none of them."""

    namespace: str
    day: date
    runs: int
    # They were past their `keep` at this time, under the rules with this id.
    as_of: datetime
    rules: str


class Coverage(FrozenJson, frozen=True):
    """How far a namespace has been archived, for the day when its catalog is lost."""

    # No run that closed before this was unscanned or still waiting.
    until: datetime
    lost_runs: int = 0
    first_loss: datetime | None = None


class Inventory(Json):
    """The result of all entries up to one."""

    at: Link = START
    packs: dict[str, Seal] = {}
    # The store of each pack that was removed, and is not known to be deleted yet.
    leftovers: dict[str, str] = {}
    tombstones: dict[str, TombstoneSeal] = {}
    # By the number of its entry.
    expiries: dict[int, Expiry] = {}
    coverage: dict[str, Coverage] = {}
    # Objects under damaged/ whose runs have been accounted for.
    set_aside: list[str] = []

    def covered_until(self, namespace: str) -> datetime:
        """The ledger knows more than a catalog that is new, or an old backup."""
        until = self.coverage.get(namespace, Coverage(EPOCH)).until
        return EPOCH if is_in_the_future(until) else until


def hash_of_runs(pairs: Iterable[tuple[str, str]]) -> str:
    """Of digests and checksums, whatever their order."""
    lines = sorted({f"{digest} {checksum}\n" for digest, checksum in pairs})
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def leaf_of(pair: tuple[str, str]) -> bytes:
    """What stands for a run's digest and checksum in a statement's hash."""
    return hashlib.sha256(" ".join(pair).encode()).digest()[:LEAF_BYTES]

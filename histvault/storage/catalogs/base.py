"""What every catalog can do."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

from histvault.errors import HistvaultError, NewerFormat
from histvault.filters.fields import NEWEST_FIRST
from histvault.filters.tree import Field, Filter, Order, Value
from histvault.model.link import START, Link
from histvault.model.record import Record
from histvault.model.runs import Json
from histvault.model.times import parse_time, to_micros
from histvault.settings import FieldSettings

PAGE_SIZE = 1000
QUEUE_PAGE_SIZE = 10_000


class Identity(Json):
    """What a catalog says of itself: whose it is, and whether it is complete."""

    archive_id: str
    # New until the store's marker is known to hold the same id.
    phase: Literal["new", "rebuilding", "ready"]
    # Of the oldest records that it may hold. A rebuild brings it up to date.
    record_version: int = 1
    # The fields from payloads that every record has been given.
    fields: list[FieldSettings] = []
    # Tells this catalog from any other of the same archive. The back end gives it.
    catalog_id: str = ""
    # The last entry of the ledger whose packs and erasures the records are known to reflect.
    seen: Link = START


class Stored(NamedTuple):
    """A record, with the version that replacing it needs."""

    record: Record
    version: Any


class Write(NamedTuple):
    """A record to be written, if the one that it replaces is still current."""

    digest: str
    # None creates the record.
    replaces: Stored | None
    record: Record


class Conflict(NamedTuple):
    """The result of a write whose record had changed meanwhile."""


class Rejected(NamedTuple):
    """The result of a write whose record the catalog cannot hold."""

    reason: str


class Page(NamedTuple):
    """One page of records from a catalog."""

    records: list[Record]
    # The sort values of the last record, if more may follow.
    after: list[Any] | None


class Tally(NamedTuple):
    """The number of runs in one group, and their earliest close time."""

    group: tuple[Any, ...]
    runs: int
    earliest_close: datetime | None


# Given a run's digest and its record, if any: the record to write, or None to leave it alone.
Decide = Callable[[str, Record | None], Record | None]


class Catalog(ABC):
    """The index of an archive: records by run digest, and small items of metadata.

    Every method raises Outage when the catalog cannot be used for now, Refusal when trying again
    will not help, and CatalogLost when it is no longer the one that `identity` first found. None
    ever gives a partial answer.
    """

    location: str
    # Set where a catalog is copied together with its store, as a file beside a folder is.
    file_path = ""

    @abstractmethod
    async def identity(self) -> Identity | None:
        """None if the catalog does not exist."""

    @abstractmethod
    async def create(self, identity: Identity) -> None:
        """Does nothing if the catalog exists: of several creators, one wins."""

    @abstractmethod
    async def set_identity(self, identity: Identity) -> None: ...

    @abstractmethod
    async def upgrade(self) -> None:
        """Bring the schema up to date. A process does so before it writes; a reader need not."""

    @abstractmethod
    async def get(self, digests: Collection[str]) -> dict[str, Stored]:
        """Sees every write that has returned."""

    @abstractmethod
    async def swap(self, writes: Sequence[Write]) -> list[Stored | Conflict | Rejected]:
        """Compare and swap each record; durable on return.

        A write may conflict with itself, when its first attempt took effect unnoticed.
        """

    @abstractmethod
    async def delete(self, stored: Mapping[str, Stored]) -> None:
        """Each of these records, unless it has changed since it was read."""

    @abstractmethod
    async def refresh(self) -> None:
        """Make searches and tallies see every write so far. Without this they may lag."""

    @abstractmethod
    async def search(
        self, where: Filter, order: Sequence[Order], limit: int, after: list[Any] | None = None
    ) -> Page: ...

    @abstractmethod
    async def count(self, where: Filter) -> int: ...

    @abstractmethod
    async def tally(self, where: Filter, group_by: Sequence[Field]) -> list[Tally]:
        """One tally per group that has a run. Runs that lack a field are grouped under None."""

    @abstractmethod
    async def attributes(self, namespaces: Collection[str] | None = None) -> list[Field]:
        """The search attributes that records have, once for each type that a name has."""

    @abstractmethod
    async def change_token(self) -> str:
        """Quick at any size. It differs from every earlier one if a record was written since."""

    @abstractmethod
    async def metadata_of(self, names: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def set_metadata(self, name: str, value: bytes) -> None: ...

    @abstractmethod
    async def enqueue(self, items: Mapping[str, bytes]) -> None:
        """Add to the queue of packs that wait to be sealed, by name. Durable on return."""

    @abstractmethod
    async def queued(self) -> dict[str, bytes]:
        """Up to QUEUE_PAGE_SIZE of them, in no order. It sees every write that has returned."""

    @abstractmethod
    async def dequeue(self, names: Collection[str]) -> None: ...

    @abstractmethod
    async def erased(self) -> dict[str, str]:
        """The namespace of each ERASED record, by digest."""

    @abstractmethod
    async def has_erased(self, digests: Collection[str]) -> bool:
        """Whether any of these records is ERASED. As current as `get`, and far quicker."""

    @abstractmethod
    async def scrub(self) -> None:
        """Remove from the disk what overwritten records left there."""

    @abstractmethod
    async def close(self) -> None: ...

    async def metadata(self, name: str) -> bytes | None:
        return (await self.metadata_of([name]))[0]

    async def scan(
        self, where: Filter, order: Sequence[Order] = NEWEST_FIRST
    ) -> AsyncIterator[list[Record]]:
        after = None
        while True:
            records, after = await self.search(where, order, PAGE_SIZE, after)
            if records:
                yield records
            if after is None:
                return

    async def update(
        self,
        digests: Collection[str],
        decide: Decide,
        presumed: Mapping[str, Stored | None] | None = None,
    ) -> dict[str, Stored]:
        """Apply `decide` to each record, again after each conflict. Returns the records as left.

        `presumed` saves reading records that the caller knows, or expects to be absent. It may be
        out of date: only a write that succeeds confirms it, and otherwise the record is read.
        """
        current: dict[str, Stored | None] = dict.fromkeys(digests)
        presumed = presumed or {}
        current.update({digest: presumed[digest] for digest in digests if digest in presumed})
        unread = [digest for digest in current if digest not in presumed]
        undecided, unconfirmed = list(current), current.keys() & presumed.keys()
        rejections: dict[str, str] = {}
        while undecided:
            if unread:
                current |= dict.fromkeys(unread) | await self.get(unread)
            writes = []
            for digest in undecided:
                stored = current[digest]
                if record := decide(digest, stored.record if stored else None):
                    reason = rejections.get(digest)
                    writes.append(
                        Write(digest, stored, record.reduced(reason) if reason else record)
                    )
            unconfirmed.difference_update(write.digest for write in writes)
            unread, undecided, unconfirmed = list(unconfirmed), list(unconfirmed), set()
            for write, result in zip(
                writes, await self.swap(writes) if writes else [], strict=True
            ):
                if isinstance(result, Stored):
                    current[write.digest] = result
                    continue
                undecided.append(write.digest)
                if isinstance(result, Conflict):
                    unread.append(write.digest)
                elif write.digest in rejections:
                    raise HistvaultError(f"The catalog rejects every record: {result.reason}")
                else:
                    rejections[write.digest] = f"the catalog rejected the record: {result.reason}"
        return {digest: stored for digest, stored in current.items() if stored}


def indexed_attributes(record: Record) -> Iterator[tuple[Field, Any]]:
    """Each search attribute with its value as catalogs index it: times are microseconds."""
    for name, kind in record.search_attribute_types.items():
        value = record.search_attributes[name]
        yield Field(name, kind, True), to_micros(parse_time(value)) if kind == "Datetime" else value


def as_indexed(value: Value) -> str | int | float | bool:
    return to_micros(value) if isinstance(value, datetime) else value


def check_schema_version(version: int, known: int, location: str) -> None:
    if version > known:
        raise NewerFormat(
            f"The catalog {location} has schema version {version}, and this histvault reads up to "
            f"version {known}. Upgrade histvault."
        )

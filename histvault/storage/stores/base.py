"""What every store can do."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import ClassVar, NamedTuple, TypeVar

from histvault.errors import HistvaultError, NotFound, Outage, ServiceError
from histvault.runtime.retries import awaiting_answer, retry_outages

T = TypeVar("T")
PAGE_SIZE = 1000


class Listed(NamedTuple):
    """An object in a store's listing."""

    name: str
    size: int


class Version(NamedTuple):
    """One version of an object."""

    name: str
    id: str


class LifecycleRule(NamedTuple):
    """A bucket's rule that deletes current objects, or moves them where they cannot be read."""

    id: str
    # Within the store.
    prefix: str
    effect: str


class BucketRules(NamedTuple):
    """What a bucket does to a store's objects by itself."""

    keeps_versions: bool
    locks_objects: bool
    lifecycle: Sequence[LifecycleRule]


class NameTaken(Exception):
    """A back end's word that an object of this name exists."""


class Store(ABC):
    """A place for named objects: a folder or a bucket.

    Every method raises Outage when the store cannot be used for now, and Refusal when trying again
    will not help. A back end implements the blocking methods, raises FileNotFoundError for a
    missing object, and does not retry.
    """

    provider: str
    # What the back end's client raises when a request fails.
    failures: ClassVar[tuple[type[Exception], ...]] = (OSError,)

    # A range this short is read in place, since the hop to a thread would take longer.
    quick_read_bytes = -1
    # Its server refuses requests from a machine whose clock is far off.
    checks_clock = True

    def __init__(self, location: str) -> None:
        self.location = location
        # What it was opened by, where `location` is for people to read.
        self.url = location
        # From the store's marker. It is empty until the store belongs to an archive.
        self.id = ""
        # Whether what it writes is for its owner alone, where a back end has such a notion.
        self.is_private = True

    async def create(self) -> None:
        """Make the folder or bucket, if it is missing."""
        await self._run(self._create, action="create it", writes=True)

    async def put(self, name: str, data: bytes) -> None:
        """Durable on return. Nobody ever sees a part of the object under its name."""
        await self._run(lambda: self._put(name, data), action=f"put {name}", writes=True)

    async def put_new(self, name: str, data: bytes) -> bool:
        """As `put`, but False if the name is taken: of several writers, exactly one gets it.

        It may be taken by this very call, when a first attempt took effect unnoticed.
        """

        def attempt() -> bool:
            with suppress(NameTaken):
                self._put_new(name, data)
                return True
            return False

        return await self._run(attempt, action=f"put {name}", writes=True)

    async def get_if_there(self, name: str) -> bytes | None:
        with suppress(NotFound):
            return await self.get(name)
        return None

    async def get(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """Raises NotFound. A range past the end comes back short."""
        quick = length is not None and length <= self.quick_read_bytes
        return await self._run(
            lambda: self._get(name, start, length), action=f"get {name}", quick=quick
        )

    async def list(self, prefix: str = "") -> AsyncIterator[Listed]:
        """Every object whose name starts with the prefix, by name and a page at a time."""
        rest: Iterator[Listed] | None = None
        last = ""

        def next_page() -> tuple[list[Listed], Iterator[Listed]]:
            nonlocal rest
            # A listing that failed cannot go on, so the next attempt starts a new one.
            listing, rest = rest or self._list(prefix), None
            return list(islice((each for each in listing if each.name > last), PAGE_SIZE)), listing

        while True:
            page, rest = await self._run(next_page, action=f"list {prefix or 'it'}")
            for each in page:
                yield each
            if len(page) < PAGE_SIZE:
                return
            last = page[-1].name

    async def delete(self, name: str) -> None:
        """Succeeds when the object is already gone."""
        await self._run(lambda: self._delete(name), action=f"delete {name}", writes=True)

    async def old_versions(self, prefix: str) -> Sequence[Version]:
        """What a bucket with versioning keeps of deleted objects."""
        return await self._run(lambda: self._old_versions(prefix), action="list old versions")

    async def get_version(self, version: Version) -> bytes:
        return await self._run(
            lambda: self._get_version(version), action=f"get a version of {version.name}"
        )

    async def delete_version(self, version: Version) -> None:
        action = f"delete a version of {version.name}"
        await self._run(lambda: self._delete_version(version), action=action, writes=True)

    async def purge(self, name: str) -> None:
        """Deletes an object without a trace, even where a bucket keeps versions."""
        await self._run(lambda: self._purge(name), action=f"delete versions of {name}", writes=True)

    async def bucket_rules(self) -> BucketRules | None:
        """None where the back end has no such rules, or no way to ask for them."""
        return await self._run(self._bucket_rules, action="read its bucket's configuration")

    async def clock(self) -> datetime | None:
        """Its server's time, if it has a server that tells."""
        return await self._run(self._clock, action="list it")

    async def fingerprint(self) -> str:
        """The same at every address of this store, and another for a copy of it."""
        return await self._run(self._fingerprint, action="look at its marker")

    async def _run(
        self, operation: Callable[[], T], *, action: str, writes: bool = False, quick: bool = False
    ) -> T:
        async def attempt() -> T:
            try:
                if quick:
                    return operation()
                with awaiting_answer(self._service):
                    return await asyncio.to_thread(operation)
            except self.failures as error:
                raise self._explain(error, action, writes) from None

        return await retry_outages(attempt, "store" if writes else None)

    def _explain(self, error: Exception, action: str, writes: bool) -> HistvaultError:
        if isinstance(error, FileNotFoundError) and not writes:
            return NotFound(f"The store {self.location} lacks {error.filename or error}.")
        cause = f"cannot {action}: {str(self._cause(error)) or type(error).__name__}"
        return self._kind_of(error)(self._service, cause)

    @property
    def _service(self) -> str:
        return f"The store {self.location}"

    def _cause(self, error: Exception) -> object:
        return error

    def _kind_of(self, error: Exception) -> type[ServiceError]:
        return Outage

    @abstractmethod
    def _create(self) -> None: ...

    @abstractmethod
    def _put(self, name: str, data: bytes) -> None: ...

    @abstractmethod
    def _put_new(self, name: str, data: bytes) -> None:
        """Raises NameTaken."""

    @abstractmethod
    def _fingerprint(self) -> str: ...

    def _purge(self, name: str) -> None:
        self._delete(name)

    def _bucket_rules(self) -> BucketRules | None:
        return None

    def _clock(self) -> datetime | None:
        return None

    def _old_versions(self, prefix: str) -> Sequence[Version]:
        return ()

    def _get_version(self, version: Version) -> bytes:
        raise NotImplementedError

    def _delete_version(self, version: Version) -> None:
        raise NotImplementedError

    @abstractmethod
    def _get(self, name: str, start: int, length: int | None) -> bytes: ...

    @abstractmethod
    def _list(self, prefix: str) -> Iterator[Listed]:
        """In the order of their names."""

    @abstractmethod
    def _delete(self, name: str) -> None: ...

"""A catalog in one SQLite file."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from histvault.errors import BriefOutage, CatalogLost, Damaged, HistvaultError, Outage, Refusal
from histvault.filters.tree import Field, Filter, Order
from histvault.model.times import EPOCH, MICROSECOND
from histvault.runtime.retries import retry_outages
from histvault.storage.catalogs import base, sqlite_records
from histvault.storage.catalogs.base import Conflict, Identity, Page, Rejected, Stored, Tally, Write
from histvault.storage.catalogs.sqlite_query import Query, add_functions
from histvault.storage.catalogs.sqlite_records import execute_rows
from histvault.storage.catalogs.sqlite_rows import SELECTED, join
from histvault.storage.catalogs.sqlite_schema import (
    SCHEMA_VERSION,
    create_search_indexes,
    create_tables,
    has_search_indexes,
    version_of,
)

T = TypeVar("T")
# Each has its connection. All but the first have a thread, and so wait for no other lane.
_Lane = Literal["in place", "records", "searches", "long searches"]

_STEPS_BETWEEN_CHECKS = 100_000
# A search that takes longer starts again among the long ones.
_SHORT_SECONDS = 0.03
_PRAGMAS = ("synchronous=FULL", "cache_size=-32000", "wal_autocheckpoint=16000", "secure_delete=ON")
_DENIED = ("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_PERM")
_IDENTITY, _ID, _CHANGE_TOKEN, _QUEUE = "identity", "catalogId", "changeToken", "unsealed/"


class _TooLong(Exception):
    pass


class SqliteCatalog(base.Catalog):
    """A catalog in one SQLite file."""

    def __init__(self, path: Path) -> None:
        self.location = self.file_path = str(path)
        self._path = path
        lanes: tuple[_Lane, ...] = ("records", "searches", "long searches")
        self._threads = {lane: ThreadPoolExecutor(1, "sqlite") for lane in lanes}
        self._connections: dict[_Lane, sqlite3.Connection] = {}
        self._inode = 0

    async def _run(
        self,
        work: Callable[[sqlite3.Connection], T],
        *,
        writes: bool = False,
        lane: _Lane = "records",
    ) -> T:
        """A quick read is done in place, since the hop to a thread takes longer than it does."""

        async def attempt() -> T:
            try:
                if lane == "in place":
                    return work(self._connect(lane))
                return await asyncio.get_running_loop().run_in_executor(
                    self._threads[lane], lambda: work(self._connect(lane))
                )
            except (OSError, sqlite3.DatabaseError) as error:
                raise self._explain(error) from None

        return await retry_outages(attempt, "catalog" if writes else None)

    async def _query(self, work: Callable[[Query], T]) -> T:
        """A search, which ends when its caller has gone."""
        is_abandoned, seconds = False, _SHORT_SECONDS

        def run(database: sqlite3.Connection) -> T:
            deadline = time.monotonic() + seconds
            database.set_progress_handler(
                lambda: is_abandoned or time.monotonic() > deadline, _STEPS_BETWEEN_CHECKS
            )
            try:
                return work(Query(database))
            except sqlite3.OperationalError as error:
                raise _TooLong if error.sqlite_errorname == "SQLITE_INTERRUPT" else error from None
            finally:
                database.set_progress_handler(None, 0)

        try:
            with suppress(_TooLong):
                return await self._run(run, lane="searches")
            seconds = float("inf")
            return await self._run(run, lane="long searches")
        finally:
            is_abandoned = True

    def _explain(self, error: Exception) -> HistvaultError:
        if isinstance(error, FileNotFoundError):
            return CatalogLost(f"The catalog {self.location} is gone. Run `histvault rebuild`.")
        if type(error) is sqlite3.DatabaseError:
            return Damaged(
                f"The catalog {self.location} cannot be read: {error}. "
                "Move it away and run `histvault rebuild`."
            )
        service, code = f"The catalog {self.location}", getattr(error, "sqlite_errorname", "")
        if isinstance(error, PermissionError) or code.startswith(_DENIED):
            return Refusal(service, error)
        # SQLite does not wait for a lock where that could deadlock, as when switching to WAL.
        return (BriefOutage if code.startswith("SQLITE_BUSY") else Outage)(service, error)

    def _connect(self, lane: _Lane) -> sqlite3.Connection:
        inode = self._path.stat().st_ino
        self._inode = self._inode or inode
        # SQLite would go on writing to a file that was deleted.
        if inode != self._inode:
            raise FileNotFoundError(self._path)
        if lane not in self._connections:
            database = sqlite3.connect(
                self._path, timeout=30, isolation_level=None, check_same_thread=False
            )
            for pragma in _PRAGMAS:
                database.execute(f"PRAGMA {pragma}")
            add_functions(database)
            self._connections[lane] = database
        return self._connections[lane]

    async def identity(self) -> Identity | None:
        if not self._inode and not self._exists():
            return None

        def read(database: sqlite3.Connection) -> tuple[int, bool, dict[str, bytes]]:
            if not (version := version_of(database)):
                return 0, False, {}
            return version, has_search_indexes(database), _metadata(database, [_IDENTITY, _ID])

        version, has_indexes, items = await self._run(read)
        if not version:
            return None
        base.check_schema_version(version, SCHEMA_VERSION, self.location)
        identity = msgspec.json.decode(items[_IDENTITY], type=Identity)
        if version < SCHEMA_VERSION:
            await self._run(_convert, writes=True)
            return await self.identity()
        if not has_indexes and identity.phase != "rebuilding":
            await self._write(create_search_indexes)
        return msgspec.structs.replace(identity, catalog_id=items.get(_ID, b"").decode())

    async def _write(
        self, work: Callable[[sqlite3.Connection], T], *, to_records: bool = False
    ) -> T:
        def run(database: sqlite3.Connection) -> T:
            with _transaction(database):
                if to_records:
                    _set_metadata(database, _CHANGE_TOKEN, os.urandom(12))
                return work(database)

        return await self._run(run, writes=True)

    async def upgrade(self) -> None:
        if not await self.metadata(_ID):
            await self._write(_give_id)

    async def create(self, identity: Identity) -> None:
        def create(database: sqlite3.Connection) -> None:
            database.execute("PRAGMA journal_mode=WAL")
            with _transaction(database):
                if not version_of(database):
                    create_tables(database)
                    _set_identity(database, identity)
                    _give_id(database)

        self._make_file()
        await self._run(create, writes=True)

    def _exists(self) -> bool:
        return os.path.lexists(self._path)

    def _make_file(self) -> None:
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)
        except OSError as error:
            raise self._explain(error) from None

    async def set_identity(self, identity: Identity) -> None:
        await self._write(lambda database: _set_identity(database, identity))

    async def get(self, digests: Collection[str]) -> dict[str, Stored]:
        lane: _Lane = "in place" if len(digests) == 1 else "records"
        return await self._run(lambda database: sqlite_records.get(database, digests), lane=lane)

    async def swap(self, writes: Sequence[Write]) -> list[Stored | Conflict | Rejected]:
        return await self._write(
            lambda database: sqlite_records.swap(database, writes), to_records=True
        )

    async def delete(self, stored: Mapping[str, Stored]) -> None:
        await self._write(lambda database: sqlite_records.delete(database, stored), to_records=True)

    async def refresh(self) -> None:
        """Searches never lag here."""

    async def search(
        self, where: Filter, order: Sequence[Order], limit: int, after: list[Any] | None = None
    ) -> Page:
        rows = await self._query(lambda query: query.search(where, order, limit, after))
        records = list(map(join, rows))
        return Page(records, list(rows[-1][SELECTED:]) if len(rows) == limit else None)

    async def count(self, where: Filter) -> int:
        return await self._query(lambda query: query.count(where))

    async def tally(self, where: Filter, group_by: Sequence[Field]) -> list[Tally]:
        rows = await self._query(lambda query: query.tally(where, group_by))
        return [
            Tally(
                tuple(
                    bool(value) if field.type == "Bool" and value is not None else value
                    for field, value in zip(group_by, group, strict=True)
                ),
                count,
                None if earliest is None else EPOCH + earliest * MICROSECOND,
            )
            for count, earliest, *group in rows
        ]

    async def attributes(self, namespaces: Collection[str] | None = None) -> list[Field]:
        query = "SELECT namespace, name, type FROM attributes"
        rows = await self._run(lambda database: database.execute(query).fetchall())
        seen = {row[1:] for row in rows if namespaces is None or row[0] in namespaces}
        return [Field(name, kind, True) for name, kind in sorted(seen)]

    async def change_token(self) -> str:
        return (await self.metadata(_CHANGE_TOKEN) or b"").hex()

    async def metadata_of(self, names: Sequence[str]) -> list[bytes | None]:
        found = await self._run(lambda database: _metadata(database, names), lane="in place")
        return [found.get(name) for name in names]

    async def set_metadata(self, name: str, value: bytes) -> None:
        await self._run(lambda database: _set_metadata(database, name, value), writes=True)

    async def enqueue(self, items: Mapping[str, bytes]) -> None:
        rows = [(_QUEUE + name, value) for name, value in items.items()]
        statement = "INSERT OR REPLACE INTO notes VALUES {}"
        await self._write(lambda database: execute_rows(database, statement, rows))

    async def queued(self) -> dict[str, bytes]:
        query = f"SELECT * FROM notes WHERE name GLOB '{_QUEUE}*' LIMIT {base.QUEUE_PAGE_SIZE}"
        rows = await self._run(lambda database: database.execute(query).fetchall())
        return {name.removeprefix(_QUEUE): value for name, value in rows}

    async def dequeue(self, names: Collection[str]) -> None:
        rows, statement = (
            [(_QUEUE + name,) for name in names],
            "DELETE FROM notes WHERE name IN ({})",
        )
        if rows:
            await self._write(lambda database: execute_rows(database, statement, rows))

    async def erased(self) -> dict[str, str]:
        query = "SELECT lower(hex(digest)), namespace FROM runs WHERE state = 'ERASED'"
        return await self._run(lambda database: dict(database.execute(query)))

    async def has_erased(self, digests: Collection[str]) -> bool:
        return await self._run(lambda database: sqlite_records.has_erased(database, digests))

    async def scrub(self) -> None:
        def scrub(_: sqlite3.Connection) -> None:
            program = Path(__file__).with_name("sqlite_scrub.py")
            done = subprocess.run(
                [sys.executable, "-I", "-S", program, self._path], capture_output=True, check=False
            )
            if done.returncode:
                raise OSError(done.stderr.decode(errors="replace").strip())

        await self._run(scrub, writes=True)

    async def close(self) -> None:
        for lane, thread in self._threads.items():
            if database := self._connections.pop(lane, None):
                await asyncio.get_running_loop().run_in_executor(thread, database.close)
            thread.shutdown()
        for database in self._connections.values():
            database.close()


@contextmanager
def _transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def _give_id(database: sqlite3.Connection) -> None:
    database.execute("INSERT OR IGNORE INTO notes VALUES (?, ?)", (_ID, uuid.uuid4().hex.encode()))


def _convert(database: sqlite3.Connection) -> None:
    with _transaction(database):
        # Another process may have got there first.
        if version_of(database) == SCHEMA_VERSION:
            return
        sqlite_records.convert(database)
    database.execute("VACUUM")


def _set_identity(database: sqlite3.Connection, identity: Identity) -> None:
    # Indexes are far quicker to make after a rebuild than to keep up during it.
    if identity.phase != "rebuilding":
        create_search_indexes(database)
    _set_metadata(database, _IDENTITY, msgspec.json.encode(identity))


def _metadata(database: sqlite3.Connection, names: Sequence[str]) -> dict[str, bytes]:
    query = "SELECT name, value FROM notes WHERE name IN ({})"
    return dict(execute_rows(database, query, zip(names)))


def _set_metadata(database: sqlite3.Connection, name: str, value: bytes) -> None:
    database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (name, value))

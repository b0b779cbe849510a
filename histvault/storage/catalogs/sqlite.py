"""A catalog in one SQLite file."""

import asyncio
import os
import sqlite3
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from histvault.errors import CatalogLost, Damaged, HistvaultError, Outage, Refusal
from histvault.filters.tree import Field, Filter, Order
from histvault.model.record import Record, State
from histvault.model.times import EPOCH, MICROSECOND, parse_time, to_micros
from histvault.runtime.retries import retry_outages
from histvault.storage.catalogs import base
from histvault.storage.catalogs.base import Conflict, Identity, Page, Rejected, Stored, Tally, Write
from histvault.storage.catalogs.sqlite_query import Query, spaced_words, term_of
from histvault.storage.catalogs.sqlite_schema import (
    COLUMNS,
    SCHEMA_VERSION,
    create_search_indexes,
    create_tables,
    has_search_indexes,
    version_of,
)

T = TypeVar("T")

_CHANGING = ", ".join([*COLUMNS.values(), "version", "record"])
_UPSERT_RUNS = f"""INSERT INTO runs (id, digest, {_CHANGING}) VALUES {{}} ON CONFLICT (id)
    DO UPDATE SET ({_CHANGING}) = (excluded.{_CHANGING.replace(", ", ", excluded.")})"""
_DELETE_RUNS = """DELETE FROM runs WHERE (digest, id, version) IN (SELECT * FROM (VALUES {}))
    RETURNING id"""
_RUN_ROW = f"({'?, ' * (len(COLUMNS) + 3)}CAST(? AS TEXT))"
_ROWS_PER_STATEMENT = 500
_STEPS_BETWEEN_CHECKS = 1_000_000
_IDENTITY, _ID, _CHANGE_TOKEN, _QUEUE = "identity", "catalogId", "changeToken", "unsealed/"
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode


class SqliteCatalog(base.Catalog):
    """A catalog in one SQLite file."""

    def __init__(self, path: Path) -> None:
        self.location = self.file_path = str(path)
        self._path = path
        self._thread = ThreadPoolExecutor(1, "sqlite")
        # The thread has one, and quick reads another.
        self._connections: dict[bool, sqlite3.Connection] = {}
        self._inode = self._version = 0

    async def _run(
        self, work: Callable[[sqlite3.Connection], T], *, writes: bool = False, quick: bool = False
    ) -> T:
        """A quick read is done in place, since the hop to a thread takes longer than it does."""

        async def attempt() -> T:
            loop = asyncio.get_running_loop()
            try:
                if quick:
                    return work(self._connect(quick))
                return await loop.run_in_executor(self._thread, lambda: work(self._connect(quick)))
            except (OSError, sqlite3.DatabaseError) as error:
                raise self._explain(error) from None

        return await retry_outages(attempt, "catalog" if writes else None)

    async def _query(self, work: Callable[[Query], T]) -> T:
        """A search, which ends when its caller has gone, since all share one thread."""
        is_abandoned = False

        def run(database: sqlite3.Connection) -> T:
            database.set_progress_handler(lambda: is_abandoned, _STEPS_BETWEEN_CHECKS)
            try:
                return work(Query(database))
            finally:
                database.set_progress_handler(None, 0)

        try:
            return await self._run(run)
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
        is_denied = isinstance(error, PermissionError) or getattr(
            error, "sqlite_errorname", ""
        ).startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_PERM"))
        return (Refusal if is_denied else Outage)(f"The catalog {self.location}", error)

    def _connect(self, quick: bool) -> sqlite3.Connection:
        inode = self._path.stat().st_ino
        self._inode = self._inode or inode
        # SQLite would go on writing to a file that was deleted.
        if inode != self._inode:
            raise FileNotFoundError(self._path)
        if quick not in self._connections:
            database = sqlite3.connect(
                self._path, timeout=30, isolation_level=None, check_same_thread=False
            )
            for pragma in ("synchronous=FULL", "cache_size=-32000", "wal_autocheckpoint=16000"):
                database.execute(f"PRAGMA {pragma}")
            database.create_function("spaced_words", 1, spaced_words, deterministic=True)
            database.create_function("micros", 1, _micros, deterministic=True)
            self._connections[quick] = database
        return self._connections[quick]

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
        if not has_indexes and identity.phase != "rebuilding":
            await self._write(create_search_indexes)
        self._version = version
        return msgspec.structs.replace(identity, catalog_id=items.get(_ID, b"").decode())

    async def _write(self, work: Callable[[sqlite3.Connection], object]) -> None:
        def run(database: sqlite3.Connection) -> None:
            with _transaction(database):
                work(database)

        await self._run(run, writes=True)

    async def upgrade(self) -> None:
        if self._version < SCHEMA_VERSION:
            await self._write(_upgrade)

    async def create(self, identity: Identity) -> None:
        def create(database: sqlite3.Connection) -> None:
            database.execute("PRAGMA journal_mode=WAL")
            with _transaction(database):
                if not version_of(database):
                    create_tables(database)
                    _set_identity(database, identity)
                    _upgrade(database)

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
        def get(database: sqlite3.Connection) -> dict[str, Stored]:
            found, keys = {}, [bytes.fromhex(digest) for digest in digests]
            for start in range(0, len(keys), base.PAGE_SIZE):
                chunk = keys[start : start + base.PAGE_SIZE]
                for digest, row, version, record in database.execute(
                    "SELECT digest, id, version, record FROM runs "
                    f"WHERE digest IN ({','.join('?' * len(chunk))})",
                    chunk,
                ):
                    found[digest.hex()] = Stored(_decode(record), (row, version))
            return found

        return await self._run(get, quick=len(digests) == 1)

    async def swap(self, writes: Sequence[Write]) -> list[Stored | Conflict | Rejected]:
        return await self._run(lambda database: _swap(database, writes), writes=True)

    async def delete(self, stored: Mapping[str, Stored]) -> None:
        def delete(database: sqlite3.Connection) -> None:
            rows = [(bytes.fromhex(digest), *each.version) for digest, each in stored.items()]
            gone = _execute_rows(database, _DELETE_RUNS, "(?, ?, ?)", rows)
            _execute_rows(database, "DELETE FROM terms WHERE run IN ({})", "?", gone)
            _set_metadata(database, _CHANGE_TOKEN, os.urandom(12))

        await self._write(delete)

    async def refresh(self) -> None:
        """Searches never lag here."""

    async def search(
        self, where: Filter, order: Sequence[Order], limit: int, after: list[Any] | None = None
    ) -> Page:
        rows = await self._query(lambda query: query.search(where, order, limit, after))
        records = [_decode(row[0]) for row in rows]
        return Page(records, list(rows[-1][1:]) if len(rows) == limit else None)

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
        found = await self._run(lambda database: _metadata(database, names), quick=True)
        return [found.get(name) for name in names]

    async def set_metadata(self, name: str, value: bytes) -> None:
        await self._run(lambda database: _set_metadata(database, name, value), writes=True)

    async def enqueue(self, items: Mapping[str, bytes]) -> None:
        rows = [(_QUEUE + name, value) for name, value in items.items()]
        statement = "INSERT OR REPLACE INTO notes VALUES {}"
        await self._write(lambda database: _execute_rows(database, statement, "(?, ?)", rows))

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
            await self._write(lambda database: _execute_rows(database, statement, "?", rows))

    async def erased(self) -> dict[str, str]:
        query = "SELECT lower(hex(digest)), namespace FROM runs WHERE state = 'ERASED'"
        return await self._run(lambda database: dict(database.execute(query)))

    async def scrub(self) -> None:
        def scrub(database: sqlite3.Connection) -> None:
            # secure_delete is not enough: index pages keep old keys as dividers.
            database.execute("VACUUM")
            if database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise sqlite3.OperationalError("another process keeps the write-ahead log in use")

        await self._run(scrub, writes=True)

    async def close(self) -> None:
        for database in list(self._connections.values()):
            await asyncio.get_running_loop().run_in_executor(self._thread, database.close)
        self._thread.shutdown()


@contextmanager
def _transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def _upgrade(database: sqlite3.Connection) -> None:
    database.execute("INSERT OR IGNORE INTO notes VALUES (?, ?)", (_ID, uuid.uuid4().hex.encode()))
    database.execute(f"PRAGMA user_version={SCHEMA_VERSION}")


def _set_identity(database: sqlite3.Connection, identity: Identity) -> None:
    # Indexes are far quicker to make after a rebuild than to keep up during it.
    if identity.phase != "rebuilding":
        create_search_indexes(database)
    _set_metadata(database, _IDENTITY, _encode(identity))


def _metadata(database: sqlite3.Connection, names: Sequence[str]) -> dict[str, bytes]:
    query = "SELECT name, value FROM notes WHERE name IN ({})"
    return dict(_execute_rows(database, query, "?", [(name,) for name in names]))


def _set_metadata(database: sqlite3.Connection, name: str, value: bytes) -> None:
    database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (name, value))


def _micros(text: str | None) -> int | None:
    return None if text is None else to_micros(parse_time(text))


def _execute_rows(
    database: sqlite3.Connection, statement: str, row: str, rows: Sequence[Sequence[Any]]
) -> list[Any]:
    """Many rows to a statement. Each statement gives up the GIL, and with one per row this thread
    would spend its time waiting to get it back from the event loop.
    """
    results = []
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        chunk = rows[start : start + _ROWS_PER_STATEMENT]
        values = [value for each in chunk for value in each]
        results += database.execute(
            statement.format(",".join([row] * len(chunk))), values
        ).fetchall()
    return results


def _swap(
    database: sqlite3.Connection, writes: Sequence[Write]
) -> list[Stored | Conflict | Rejected]:
    results: list[Stored | Conflict | Rejected] = []
    runs, stale, terms, attributes = [], [], [], set()
    keys = [(bytes.fromhex(write.digest),) for write in writes]
    with _transaction(database):
        versions: dict[str, list[int]] = {}
        query = (
            "SELECT json_group_object(lower(hex(digest)), json_array(id, version)) "
            "FROM runs WHERE digest IN ({})"
        )
        for (found,) in _execute_rows(database, query, "?", keys):
            versions |= msgspec.json.decode(found)
        (last_id,) = database.execute("SELECT coalesce(max(id), 0) FROM runs").fetchone()
        for (digest, replaces, record), (key,) in zip(writes, keys, strict=True):
            run, version = replaces.version if replaces else (last_id := last_id + 1, 0)
            if versions.get(digest, [run, 0]) != [run, version]:
                results.append(Conflict())
                continue
            versions[digest] = [run, version + 1]
            results.append(Stored(record, (run, version + 1)))
            close_time = record.close_time and to_micros(record.close_time)
            due_at = record.archival.due_at and to_micros(record.archival.due_at)
            facts = record.state.value, record.status and record.status.value, record.workflow_type
            runs.append(
                (run, key, *record.key, *facts, close_time, due_at, version + 1, _encode(record))
            )
            if replaces and replaces.record.state is State.ARCHIVED:
                stale.append((run,))
            for field, value in base.indexed_attributes(record):
                attributes.add((record.namespace, field.name, field.type))
                value = spaced_words(value) if field.type == "Text" else value
                for item in value if isinstance(value, list) else (value,):
                    terms.append((run, term_of(field), item, close_time))
        _execute_rows(database, _UPSERT_RUNS, _RUN_ROW, runs)
        _execute_rows(database, "DELETE FROM terms WHERE run IN ({})", "?", stale)
        _execute_rows(database, "INSERT OR IGNORE INTO terms VALUES {}", "(?, ?, ?, ?)", terms)
        _execute_rows(
            database, "INSERT OR IGNORE INTO attributes VALUES {}", "(?, ?, ?)", [*attributes]
        )
        _set_metadata(database, _CHANGE_TOKEN, os.urandom(12))
    return results

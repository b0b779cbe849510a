"""Reading and writing records in SQLite. Whoever writes holds the transaction."""

import hashlib
import sqlite3
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec
from more_itertools import chunked

from histvault.model.record import Record, State
from histvault.model.times import EPOCH, to_micros
from histvault.storage.catalogs.base import Conflict, Rejected, Stored, Write, indexed_attributes
from histvault.storage.catalogs.sqlite_query import spaced_words, term_of
from histvault.storage.catalogs.sqlite_rows import COLUMNS, SELECTION, has_terms, join, split
from histvault.storage.catalogs.sqlite_schema import SHORT_BYTES, SHORT_DIGEST, create_tables

_ROWS_PER_STATEMENT = 500
_CHANGING = ", ".join(["version", "profile", "place", "rest", *COLUMNS.values()])
_UPSERT_RUNS = f"""INSERT INTO runs (id, digest, {_CHANGING}) VALUES {{}} ON CONFLICT (id)
    DO UPDATE SET ({_CHANGING}) = (excluded.{_CHANGING.replace(", ", ", excluded.")})"""
_DELETE_RUNS = """DELETE FROM runs WHERE (id, version, digest) IN (SELECT * FROM (VALUES {}))
    RETURNING id, profile, place"""
_DELETE_UNUSED = """DELETE FROM shared WHERE id IN ({})
    AND NOT EXISTS (SELECT 1 FROM runs WHERE profile = shared.id)
    AND NOT EXISTS (SELECT 1 FROM runs WHERE place = shared.id)"""
_VERSIONS = f"""SELECT
    json_group_object(lower(hex(digest)), json_array(id, version, profile, place))
    FROM runs WHERE {SHORT_DIGEST} IN ({{}})"""


def execute_rows(
    database: sqlite3.Connection, statement: str, rows: Iterable[Sequence[Any]]
) -> list[Any]:
    """Many rows to a statement. Each statement gives up the GIL, and with one per row this thread
    would spend its time waiting to get it back from the event loop.
    """
    results = []
    for chunk in chunked(rows, _ROWS_PER_STATEMENT):
        row = f"({','.join('?' * len(chunk[0]))})"
        values = [value for each in chunk for value in each]
        results += database.execute(
            statement.format(",".join([row] * len(chunk))), values
        ).fetchall()
    return results


def _short(digests: Iterable[str]) -> list[tuple[bytes]]:
    return [(bytes.fromhex(digest[: 2 * SHORT_BYTES]),) for digest in digests]


def get(database: sqlite3.Connection, digests: Collection[str]) -> dict[str, Stored]:
    query = f"SELECT {SELECTION}, id, version, digest FROM runs WHERE {SHORT_DIGEST} IN ({{}})"
    rows, wanted = execute_rows(database, query, _short(digests)), set(digests)
    return {
        digest: Stored(join(row), row[-3:-1]) for row in rows if (digest := row[-1].hex()) in wanted
    }


def has_erased(database: sqlite3.Connection, digests: Collection[str]) -> bool:
    # The plus keeps SQLite from going through every erased record instead.
    query = f"SELECT digest FROM runs WHERE {SHORT_DIGEST} IN ({{}}) AND +state = 'ERASED'"
    found = {digest.hex() for (digest,) in execute_rows(database, query, _short(digests))}
    return not found.isdisjoint(digests)


def swap(
    database: sqlite3.Connection, writes: Sequence[Write]
) -> list[Stored | Conflict | Rejected]:
    results: list[Stored | Conflict | Rejected] = [Conflict()] * len(writes)
    current: dict[str, list[int]] = {}
    for (found,) in execute_rows(database, _VERSIONS, _short(write.digest for write in writes)):
        current |= msgspec.json.decode(found)
    (last_id,) = database.execute("SELECT coalesce(max(id), 0) FROM runs").fetchone()
    accepted, stale, replaced = [], [], set[int]()
    # Temporal lists newest first, and indexes that are filled backwards stay half empty.
    for number, (digest, replaces, record) in sorted(
        enumerate(writes), key=lambda each: each[1].record.close_time or EPOCH
    ):
        run, version = replaces.version if replaces else (last_id := last_id + 1, 0)
        if (known := current.get(digest, [run, 0]))[:2] != [run, version]:
            continue
        replaced.update(known[2:])
        current[digest] = [run, version + 1]
        results[number] = Stored(record, (run, version + 1))
        accepted.append((run, bytes.fromhex(digest), version + 1, record))
        if replaces and replaces.record.state is State.ARCHIVED:
            stale.append((run,))
    execute_rows(database, "DELETE FROM terms WHERE run IN ({})", stale)
    _put(database, accepted)
    execute_rows(database, _DELETE_UNUSED, zip(replaced))
    return results


def _put(database: sqlite3.Connection, runs: Sequence[tuple[int, bytes, int, Record]]) -> None:
    rows = [split(record) for *_, record in runs]
    ids = _shared_ids(database, {part for row in rows for part in row[:2]})
    execute_rows(
        database,
        _UPSERT_RUNS,
        [
            (*run[:3], ids[row.profile], ids[row.place], row.rest, *row.columns)
            for run, row in zip(runs, rows, strict=True)
        ],
    )
    terms, attributes = [], set()
    for run, _, _, record in runs:
        close_time = record.close_time and to_micros(record.close_time)
        for field, value in indexed_attributes(record):
            attributes.add((record.namespace, field.name, field.type))
            if not has_terms(field):
                continue
            value = spaced_words(value) if field.type == "Text" else value
            for item in value if isinstance(value, list) else (value,):
                terms.append((run, term_of(field), item, close_time))
    execute_rows(database, "INSERT OR IGNORE INTO terms VALUES {}", terms)
    execute_rows(database, "INSERT OR IGNORE INTO attributes VALUES {}", attributes)


def _shared_ids(database: sqlite3.Connection, parts: Collection[bytes]) -> dict[bytes, int]:
    by_hash = {hashlib.sha256(part).digest()[:16]: part for part in parts}
    new = [(key, part.decode()) for key, part in by_hash.items()]
    execute_rows(database, "INSERT OR IGNORE INTO shared (hash, fields) VALUES {}", new)
    found = execute_rows(database, "SELECT hash, id FROM shared WHERE hash IN ({})", zip(by_hash))
    return {by_hash[key]: number for key, number in found}


def delete(database: sqlite3.Connection, stored: Mapping[str, Stored]) -> None:
    rows = [(*each.version, bytes.fromhex(digest)) for digest, each in stored.items()]
    gone = execute_rows(database, _DELETE_RUNS, rows)
    execute_rows(database, "DELETE FROM terms WHERE run IN ({})", [row[:1] for row in gone])
    execute_rows(database, _DELETE_UNUSED, zip({part for row in gone for part in row[1:]}))


def convert(database: sqlite3.Connection) -> None:
    """From any version before 4. The search indexes are left to be made."""
    indexes = "SELECT name FROM sqlite_master WHERE type = 'index' AND name LIKE 'by%'"
    for (name,) in database.execute(indexes).fetchall():
        database.execute(f"DROP INDEX {name}")
    database.execute("DROP TABLE terms")
    database.execute("ALTER TABLE runs RENAME TO old_runs")
    create_tables(database)
    decode = msgspec.json.Decoder(Record).decode
    old = database.execute("SELECT id, digest, version, record FROM old_runs")
    while rows := old.fetchmany(10 * _ROWS_PER_STATEMENT):
        _put(
            database, [(run, digest, version, decode(text)) for run, digest, version, text in rows]
        )
    database.execute("DROP TABLE old_runs")

"""The tables and indexes of the SQLite catalog."""

import sqlite3

from histvault.filters.fields import FIELDS
from histvault.storage.catalogs.sqlite_rows import COLUMNS, column_value

# Up to version 3 a run's row held its whole record as JSON.
SCHEMA_VERSION = 4

# Only the start of a digest is indexed, which finds its row as surely and takes a third the room.
SHORT_BYTES = 6
SHORT_DIGEST = f"substr(digest, 1, {SHORT_BYTES})"
# The same for a run id, whose start is often a time.
SHORT_RUN_ID = f"substr(run_id, -{SHORT_BYTES})"
HAS_PARENT = "parent_workflow_id IS NOT NULL"

_TABLES = f"""
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, version INTEGER NOT NULL, profile INTEGER NOT NULL,
    place INTEGER NOT NULL, {", ".join(COLUMNS.values())},
    digest BLOB NOT NULL, rest BLOB NOT NULL);
CREATE INDEX by_digest ON runs ({SHORT_DIGEST});
CREATE INDEX by_state ON runs (state, namespace, close_time);
CREATE INDEX by_workflow ON runs (workflow_id);
CREATE INDEX by_due ON runs (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX by_profile ON runs (profile);
CREATE INDEX by_place ON runs (place);

CREATE TABLE shared (id INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, fields TEXT NOT NULL);
CREATE TABLE terms (
    run INTEGER, term INTEGER, value, close_time INTEGER, PRIMARY KEY (run, term, value)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS attributes (
    namespace TEXT, name TEXT, type TEXT, PRIMARY KEY (namespace, name, type)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value BLOB NOT NULL);
PRAGMA user_version={SCHEMA_VERSION}
"""

_SEARCH_INDEXES = f"""
CREATE INDEX by_time ON runs (close_time) WHERE state = 'ARCHIVED';
CREATE INDEX by_run ON runs ({SHORT_RUN_ID}) WHERE state = 'ARCHIVED';
CREATE INDEX by_type ON runs (workflow_type, close_time) WHERE state = 'ARCHIVED';
CREATE INDEX by_status ON runs (status, close_time) WHERE state = 'ARCHIVED';
CREATE INDEX by_duration ON runs (duration_nanos) WHERE state = 'ARCHIVED';
CREATE INDEX by_parent ON runs (parent_workflow_id, close_time)
    WHERE state = 'ARCHIVED' AND {HAS_PARENT};
CREATE INDEX by_root ON runs ({column_value(FIELDS["rootWorkflowId"])}) WHERE state = 'ARCHIVED';
CREATE INDEX by_term ON terms (term, value, close_time)
"""


def version_of(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def create_tables(database: sqlite3.Connection) -> None:
    _execute(database, _TABLES)


def has_search_indexes(database: sqlite3.Connection) -> bool:
    return bool(database.execute("SELECT 1 FROM sqlite_master WHERE name = 'by_root'").fetchone())


def create_search_indexes(database: sqlite3.Connection) -> None:
    """Within the caller's transaction."""
    if not has_search_indexes(database):
        _execute(database, _SEARCH_INDEXES)


def _execute(database: sqlite3.Connection, statements: str) -> None:
    for statement in statements.split(";"):
        database.execute(statement)

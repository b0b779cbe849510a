"""The tables and indexes of the SQLite catalog, and the steps from older versions."""

import sqlite3

from histvault.filters import fields

COLUMNS = {
    fields.NAMESPACE: "namespace",
    fields.WORKFLOW_ID: "workflow_id",
    fields.RUN_ID: "run_id",
    fields.STATE: "state",
    fields.STATUS: "status",
    fields.WORKFLOW_TYPE: "workflow_type",
    fields.CLOSE_TIME: "close_time",
    fields.DUE_AT: "due_at",
}
_FAILURE_PATHS = "failureTypes failureMessages failedActivityTypes rootCause archival.failureReason"
FAILURE_FIELDS = [fields.FIELDS[path] for path in _FAILURE_PATHS.split()]
_HAS_FAILURES = "coalesce({}) IS NOT NULL".format(
    ", ".join(f"json_extract(record, '$.{field.name}')" for field in FAILURE_FIELDS)
)
_HAS_PARENT = "json_extract(record, '$.parentWorkflowId') IS NOT NULL"
# A query can use these partial indexes only if it repeats their conditions.
CONDITION_OF_INDEX = {"by_failure": _HAS_FAILURES, "by_parent": _HAS_PARENT}

_TABLES = """
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, version INTEGER NOT NULL,
    namespace TEXT, workflow_id TEXT, run_id TEXT, state TEXT, status TEXT, workflow_type TEXT,
    close_time INTEGER, due_at INTEGER, record TEXT NOT NULL);
CREATE INDEX by_state ON runs (state, namespace, close_time);
CREATE INDEX by_workflow ON runs (workflow_id);
CREATE INDEX by_due ON runs (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX by_time ON runs (close_time) WHERE state = 'ARCHIVED';
CREATE INDEX by_run ON runs (run_id) WHERE state = 'ARCHIVED';
CREATE INDEX by_type ON runs (workflow_type, close_time) WHERE state = 'ARCHIVED';
CREATE INDEX by_status ON runs (status, close_time) WHERE state = 'ARCHIVED';
CREATE TABLE terms (
    run INTEGER, term TEXT, value, close_time INTEGER, PRIMARY KEY (run, term, value)
) WITHOUT ROWID;
CREATE INDEX by_term ON terms (term, value, close_time);
CREATE TABLE attributes (
    namespace TEXT, name TEXT, type TEXT, PRIMARY KEY (namespace, name, type)
) WITHOUT ROWID;
CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB NOT NULL)
"""
_SEARCH_INDEXES = f"""
DROP INDEX by_state;
CREATE INDEX by_state ON runs (state, namespace, close_time, status);
CREATE INDEX by_duration ON runs (json_extract(record, '$.durationNanos')) WHERE state = 'ARCHIVED';
CREATE INDEX by_failure ON runs (close_time) WHERE state = 'ARCHIVED' AND {_HAS_FAILURES};
CREATE INDEX by_parent ON runs (json_extract(record, '$.parentWorkflowId'), close_time)
    WHERE state = 'ARCHIVED' AND {_HAS_PARENT};
CREATE INDEX by_root ON runs (json_extract(record, '$.rootWorkflowId'), close_time)
    WHERE state = 'ARCHIVED'
"""
# Version 2 added the search indexes. Version 3 says that the archive has a ledger, and so keeps
# out the releases that would delete packs without an entry.
SCHEMA_VERSION = 3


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
        database.execute(f"PRAGMA user_version={max(2, version_of(database))}")


def _execute(database: sqlite3.Connection, statements: str) -> None:
    for statement in statements.split(";"):
        database.execute(statement)

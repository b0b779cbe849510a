"""DuckDB over the exported tables."""

import asyncio
import glob
import itertools
import re
from collections.abc import Callable, Collection, Mapping
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from histvault.analytics.answer import Answer
from histvault.analytics.manifest import ManifestStore
from histvault.analytics.schemas import SCHEMAS
from histvault.analytics.spellings import refuse_impossible_values
from histvault.errors import BadInput
from histvault.storage import layout
from histvault.storage.repository import Repository
from histvault.storage.stores.folder import FolderStore
from histvault.storage.tables import locked, mark_seen

Work = Callable[[duckdb.DuckDBPyConnection], Answer]


class Scope(NamedTuple):
    """The runs that a query's tables are made of."""

    namespaces: Collection[str] | None = None
    # Close times. `until` is exclusive.
    since: datetime | None = None
    until: datetime | None = None
    tables: Collection[str] = tuple(SCHEMAS)
    with_system: bool = True


def connect(folder: Path, scope: Scope) -> duckdb.DuckDBPyConnection:
    """Each table is a view of the same name. Without system workflows, `system_runs` has those."""
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute("SET TimeZone = 'UTC'")
    for table in scope.tables:
        if files := _files_of(folder / table, scope):
            types = "{'namespace': VARCHAR, 'day': DATE}"
            rows = database.sql(f"FROM read_parquet({_as_list(files)}, hive_types = {types})")
        else:
            partitions = [pa.field("day", pa.date32()), pa.field("namespace", pa.string())]
            rows = database.from_arrow(pa.schema([*SCHEMAS[table], *partitions]).empty_table())
        closed = "close_time" if table == "runs" else "run_close_time"
        for operator, time in ((">=", scope.since), ("<", scope.until)):
            if time:
                rows = rows.filter(f"{closed} {operator} TIMESTAMPTZ '{time.isoformat()}'")
        if not scope.with_system:
            if table == "runs":
                rows.filter("is_system").create_view("system_runs")
            rows = rows.filter("NOT is_system")
        # These tables are made without payloads, so the column would always be null.
        (rows.project("* EXCLUDE (event_json)") if table == "events" else rows).create_view(table)
    return database


def _files_of(table: Path, scope: Scope) -> list[str]:
    prefixes = (
        [f"{layout.PACKS}*/"]
        if scope.namespaces is None
        else map(layout.namespace_prefix, scope.namespaces)
    )
    first = f"day={scope.since.date() if scope.since else date.min}"
    last = f"day={scope.until.date() if scope.until else date.max}"
    found = (path for prefix in prefixes for path in table.glob(f"{prefix}day=*/*.parquet"))
    return [glob.escape(str(path)) for path in found if first <= path.parent.name <= last]


def _as_list(paths: list[str]) -> str:
    """A view cannot take parameters."""
    return "[{}]".format(", ".join("'{}'".format(path.replace("'", "''")) for path in paths))


def run_statement(
    database: duckdb.DuckDBPyConnection, statement: str, parameters: Mapping[str, Any] | None = None
) -> Answer:
    result: Any = database.sql(statement, params=parameters)
    if result is None:
        return Answer([], [])
    names, table = _distinct(result.columns), _printable(result).to_arrow_table()
    return Answer(names, list(zip(*map(_values, names, table.columns), strict=True)))


def _on_tables(folder: Path, scope: Scope, work: Work) -> Answer:
    try:
        with connect(folder, scope) as database:
            return work(database)
    except duckdb.Error as error:
        if isinstance(error, duckdb.BinderException) and "event_json" in str(error).split("\n")[0]:
            raise BadInput(
                "The tables of `histvault sql` hold no payloads, so they have no event_json. Use "
                "`histvault export DIR --payloads` and query DIR, or search with `histvault grep`."
            ) from None
        raise BadInput(str(error)) from None


def _distinct(names: list[str]) -> list[str]:
    """A join can give two columns one name, and a JSON object would keep only the last."""
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(1))
        free = (each for each in numbered if each not in distinct and each not in names)
        distinct.append(next(free) if name in distinct else name)
    return distinct


def _printable(result: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    """With DuckDB's own text for the types that Python has no good one for."""
    as_text = [bool(re.search(r"\b(INTERVAL|BLOB|BIT)\b", str(kind))) for kind in result.types]
    columns = (f"#{number}{'::VARCHAR' * cast}" for number, cast in enumerate(as_text, 1))
    return result.project(", ".join(columns)) if any(as_text) else result


def _values(name: str, column: pa.ChunkedArray) -> list[Any]:
    try:
        values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    except (OverflowError, TypeError, ValueError) as error:
        raise BadInput(f"Cannot print the column {name!r}: {error}. Cast it to VARCHAR.") from None
    return values


class Tables:
    """The archive's own copy of the tables, in its data folder."""

    def __init__(self, repo: Repository, progress: Callable[[int], None] = lambda _: None) -> None:
        self._progress = progress
        self._repo, self._folder = repo, repo.tables_path
        self._store = FolderStore(self._folder)

    async def query(self, scope: Scope, statement: str) -> Answer:
        """For a statement that a person wrote."""

        def check_and_run(database: duckdb.DuckDBPyConnection) -> Answer:
            refuse_impossible_values(database, statement)
            return run_statement(database, statement)

        return await self.run(scope, check_and_run)

    async def run(self, scope: Scope, work: Work) -> Answer:
        """Brings the tables up to date first."""
        run = partial(_on_tables, self._folder, scope, work)
        is_new, head = not self._folder.exists(), self._repo.identity.seen
        async with locked(self._folder, exclusive=False):
            if is_new:
                await mark_seen(self._folder, head)
            if (await ManifestStore(self._repo, self._store).state(scope.namespaces)).is_current:
                return await asyncio.to_thread(run)
        # It parses histories, which takes longer to import than most queries take to run.
        from histvault.analytics.export import Export

        # The export looks again, since another process may have done the work meanwhile.
        async with locked(self._folder, exclusive=True):
            await Export(self._repo, self._store, progress=self._progress).run(scope.namespaces)
            return await asyncio.to_thread(run)

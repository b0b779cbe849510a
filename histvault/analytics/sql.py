"""DuckDB over the exported tables."""

import asyncio
import glob
import itertools
import re
from collections.abc import Callable, Collection, Mapping
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from histvault.analytics.answer import Answer
from histvault.analytics.manifest import ManifestStore
from histvault.analytics.schemas import SCHEMAS
from histvault.errors import BadInput
from histvault.storage import layout
from histvault.storage.repository import Repository
from histvault.storage.stores.folder import FolderStore
from histvault.storage.tables import locked, mark_seen


class Scope(NamedTuple):
    """The files that a query's tables are made of. Both days are included, whole and in UTC."""

    namespaces: Collection[str] | None = None
    first_day: date = date.min
    last_day: date = date.max
    tables: Collection[str] = tuple(SCHEMAS)


def connect(folder: Path, scope: Scope) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute("SET TimeZone = 'UTC'")
    prefixes = (
        [f"{layout.PACKS}*/"]
        if scope.namespaces is None
        else map(layout.namespace_prefix, scope.namespaces)
    )
    patterns = [f"{prefix}day=*/*.parquet" for prefix in prefixes]
    days = f"day={scope.first_day.isoformat()}", f"day={scope.last_day.isoformat()}"
    for table in scope.tables:
        found = (path for pattern in patterns for path in (folder / table).glob(pattern))
        files = [glob.escape(str(path)) for path in found if days[0] <= path.parent.name <= days[1]]
        if files:
            types = "{'namespace': VARCHAR, 'day': DATE}"
            database.sql(f"FROM read_parquet({_as_list(files)}, hive_types = {types})").create_view(
                table
            )
        else:
            partitions = [pa.field("day", pa.date32()), pa.field("namespace", pa.string())]
            database.register(table, pa.schema([*SCHEMAS[table], *partitions]).empty_table())
    return database


def _as_list(paths: list[str]) -> str:
    """A view cannot take parameters."""
    return "[{}]".format(", ".join("'{}'".format(path.replace("'", "''")) for path in paths))


def run_statement(
    folder: Path, scope: Scope, statement: str, parameters: Mapping[str, Any] | None = None
) -> Answer:
    try:
        with connect(folder, scope) as database:
            result: Any = database.sql(statement, params=parameters)
            if result is None:
                return Answer([], [])
            names, table = _distinct(result.columns), _printable(result).to_arrow_table()
    except duckdb.Error as error:
        raise BadInput(str(error)) from None
    return Answer(names, list(zip(*map(_values, names, table.columns), strict=True)))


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

    async def query(
        self, scope: Scope, statement: str, parameters: Mapping[str, Any] | None = None
    ) -> Answer:
        """Brings the tables up to date first."""
        run = partial(run_statement, self._folder, scope, statement, parameters)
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

"""DuckDB over the exported tables."""

import asyncio
import glob
from collections.abc import Callable, Collection, Mapping
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from histvault.analytics.export import Export
from histvault.analytics.tables import SCHEMAS
from histvault.errors import BadInput
from histvault.storage import layout
from histvault.storage.stores.folder import FolderStore
from histvault.storage.vault import Vault


class Answer(NamedTuple):
    columns: list[str]
    rows: list[tuple[Any, ...]]

    def as_objects(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


class Scope(NamedTuple):
    """Which files the tables are made of. The days are whole, in UTC, and both included."""

    namespaces: Collection[str] | None = None
    first_day: date = date.min
    last_day: date = date.max


def connect(folder: Path, scope: Scope, statement: str) -> duckdb.DuckDBPyConnection:
    """With a view of each table that the statement may name."""
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute("SET TimeZone = 'UTC'")
    prefixes = (
        [f"{layout.PACKS}*/"]
        if scope.namespaces is None
        else map(layout.namespace_prefix, scope.namespaces)
    )
    patterns = [f"{prefix}day=*/part.parquet" for prefix in prefixes]
    days = f"day={scope.first_day.isoformat()}", f"day={scope.last_day.isoformat()}"
    for table, schema in SCHEMAS.items():
        if table not in statement.lower():
            continue
        found = (path for pattern in patterns for path in (folder / table).glob(pattern))
        files = [glob.escape(str(path)) for path in found if days[0] <= path.parent.name <= days[1]]
        if files:
            types = "{'namespace': VARCHAR, 'day': DATE}"
            database.sql(f"FROM read_parquet({_as_list(files)}, hive_types = {types})").create_view(
                table
            )
        else:
            partitions = [pa.field("day", pa.date32()), pa.field("namespace", pa.string())]
            database.register(table, pa.schema([*schema, *partitions]).empty_table())
    return database


def _as_list(paths: list[str]) -> str:
    """A view cannot take parameters."""
    return "[{}]".format(", ".join("'{}'".format(path.replace("'", "''")) for path in paths))


def run_statement(
    folder: Path, scope: Scope, statement: str, parameters: Mapping[str, Any] | None = None
) -> Answer:
    try:
        with connect(folder, scope, statement) as database:
            result: Any = database.sql(statement, params=parameters)
            if result is None:
                return Answer([], [])
            table = result.to_arrow_table()
    except duckdb.Error as error:
        raise BadInput(str(error)) from None
    columns = (column.to_pylist(maps_as_pydicts="lossy") for column in table.columns)
    return Answer(table.column_names, list(zip(*columns, strict=True)))


class Tables:
    """The archive's own copy of the tables, in its data folder."""

    def __init__(self, vault: Vault, progress: Callable[[int], None] = lambda _: None) -> None:
        self._progress = progress
        self.vault, self._folder = vault, vault.settings.tables_path
        self._refreshing = asyncio.Lock()

    async def refresh(self, namespaces: Collection[str] | None) -> None:
        async with self._refreshing:
            await Export(self.vault, FolderStore(self._folder), progress=self._progress).run(
                namespaces
            )

    async def query(
        self, scope: Scope, statement: str, parameters: Mapping[str, Any] | None = None
    ) -> Answer:
        return await asyncio.to_thread(run_statement, self._folder, scope, statement, parameters)

"""Catching the comparisons in a statement that no row can satisfy, such as status = 'Failed'."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import duckdb

from histvault.analytics.schemas import SCHEMAS
from histvault.errors import BadInput, suggest
from histvault.model.runs import Status

_COMPARISONS = {
    f"COMPARE_{name}"
    for name in ("EQUAL", "NOTEQUAL", "IN", "NOT_IN", "DISTINCT_FROM", "NOT_DISTINCT_FROM")
}


def refuse_impossible_values(database: duckdb.DuckDBPyConnection, statement: str) -> None:
    if not re.search("status|event_type", statement, re.IGNORECASE):
        return
    nodes: list[dict[str, Any]] = []
    for each in database.extract_statements(statement):
        ((tree,),) = database.execute("SELECT json_serialize_sql(?)", [each.query]).fetchall()
        with suppress(RecursionError):
            nodes += _nodes(tree)
    # A column of the statement's own making, or from a file, can hold anything.
    tables = {node["table_name"].lower() for node in nodes if node.get("type") == "BASE_TABLE"}
    tables -= {
        each["key"].lower() for node in nodes for each in node.get("cte_map", {}).get("map", ())
    }
    if not tables <= SCHEMAS.keys() or any(node.get("type") == "TABLE_FUNCTION" for node in nodes):
        return
    own = {
        name.lower()
        for node in nodes
        for name in (
            node.get("alias", ""),
            *node.get("column_name_alias", ()),
            *node.get("aliases", ()),
        )
    }
    for node in nodes:
        if node.get("type") in _COMPARISONS:
            sides = node.get("children") or [node["left"], node["right"]]
            columns = {side["column_names"][-1].lower() for side in sides if "column_names" in side}
            for column in columns & {"status", "event_type"} - own:
                for text in map(_text_in, sides):
                    if text is not None:
                        _require_possible(column, text)


def _text_in(node: dict[str, Any]) -> str | None:
    """DuckDB 2 calls a constant a literal, and DuckDB 1 a value."""
    if (literal := node.get("literal", {})).get("kind") == "STRING":
        return str(literal["text"])
    value = node.get("value", {}).get("value") if node.get("class") == "CONSTANT" else None
    return value if isinstance(value, str) else None


def _nodes(tree: str) -> Iterator[dict[str, Any]]:
    unvisited = [json.loads(tree)]
    while unvisited:
        if isinstance(value := unvisited.pop(), dict):
            # A constant's own `type` is an object.
            if not isinstance(value.get("type"), dict):
                yield value
            unvisited += value.values()
        elif isinstance(value, list):
            unvisited += value


def _require_possible(column: str, text: str) -> None:
    if column == "status":
        values = [*map(str, Status), "UNFINISHED"]
    else:
        from temporalio.api.enums.v1 import EventType

        from histvault.enrich.events import type_name

        values = list(map(type_name, EventType.values()))
    # An event that is newer than this release has its number as its type.
    if text in values or (column == "event_type" and text.isdecimal()):
        return
    meant = next((value for value in values if _letters(value) == _letters(text)), None)
    hint = f" Write {meant!r}." if meant else suggest(text[:100], values)
    if not hint and column == "status":
        hint = f" It is one of {', '.join(values)}."
    raise BadInput(f"No row has the {column} {text[:100]!r}.{hint}")


def _letters(text: str) -> str:
    letters = re.sub("[^a-z]", "", text.lower()).replace("cancelled", "canceled")
    return letters.removeprefix("eventtype").removeprefix("workflowexecutionstatus")

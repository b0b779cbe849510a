"""Filters, orders and groups as SQL over the tables of the SQLite catalog."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from histvault.filters import fields
from histvault.filters.tree import (
    And,
    Compare,
    Condition,
    Exists,
    Field,
    Filter,
    In,
    Not,
    Or,
    Order,
    Phrase,
    Prefix,
    all_of,
    words_of,
)
from histvault.storage.catalogs.base import as_indexed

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
# In the order in which they usually narrow a search.
_INDEX_OF = {
    fields.RUN_ID: "by_run",
    fields.WORKFLOW_ID: "by_workflow",
    fields.WORKFLOW_TYPE: "by_type",
    fields.STATUS: "by_status",
    fields.NAMESPACE: "by_state",
}
# Up to this many matches, sorting them beats walking all runs by close time.
_FEW = 2000


def term_of(field: Field) -> str:
    return f"{field.type}:{field.name}"


def spaced_words(text: str) -> str:
    return f" {' '.join(words_of(text))} "


class Query:
    """Builds one statement. Values only ever reach it as parameters."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._parameters: list[Any] = []

    def _bind(self, value: Any) -> str:
        self._parameters.append(as_indexed(value))
        return f"?{len(self._parameters)}"

    def _run(self, statement: str) -> list[Any]:
        return self._database.execute(statement, self._parameters).fetchall()

    def search(
        self, where: Filter, order: Sequence[Order], limit: int, after: list[Any] | None
    ) -> list[Any]:
        """Rows of the record followed by its sort values."""
        by_time = order[0].field == fields.CLOSE_TIME
        source, close_time, narrowed = self._source(all_of(where), by_time)
        keys = [close_time if o.field == fields.CLOSE_TIME else self._value(o.field) for o in order]
        conditions = [narrowed, self._where(where)]
        # An archived run always has a close time, and NULLS LAST would keep an index from sorting.
        never_null = by_time and fields.IS_ARCHIVED in all_of(where).parts
        if after is not None:
            conditions.append(self._after(keys, order, after))
            if never_null:
                bound = "<=" if order[0].descending else ">="
                conditions.append(f"{close_time} {bound} {self._bind(after[0])}")
        sorting = [
            f"{key} DESC" if each.descending else f"{key} NULLS LAST"
            for key, each in zip(keys, order, strict=True)
        ]
        if never_null and not order[0].descending:
            sorting[0] = close_time
        return self._run(
            f"SELECT record, {', '.join(keys)} FROM {source} WHERE {' AND '.join(conditions)} "
            f"ORDER BY {', '.join(sorting)} LIMIT {self._bind(limit)}"
        )

    def count(self, where: Filter) -> int:
        source, _, narrowed = self._source(all_of(where), by_time=False)
        statement = f"SELECT count(*) FROM {source} WHERE {narrowed} AND {self._where(where)}"
        return int(self._run(statement)[0][0])

    def tally(self, where: Filter, group_by: Sequence[Field]) -> list[Any]:
        """Rows of the count and the earliest close time, followed by the group."""
        source, _, narrowed = self._source(all_of(where), by_time=False)
        keys = []
        for number, field in enumerate(group_by):
            if field.is_attribute:
                term = self._bind(term_of(field))
                source += f" LEFT JOIN terms g{number} ON g{number}.run = runs.id"
                source += f" AND g{number}.term = {term}"
            elif field.type == "KeywordList":
                source += f" LEFT JOIN json_each(record, '$.{field.name}') g{number}"
            is_joined = field.is_attribute or field.type == "KeywordList"
            keys.append(f"g{number}.value" if is_joined else self._value(field))
        return self._run(
            f"SELECT {', '.join(['count(*)', 'min(runs.close_time)', *keys])} FROM {source} "
            f"WHERE {narrowed} AND {self._where(where)} GROUP BY {', '.join(keys)}"
        )

    def _source(self, where: And, by_time: bool) -> tuple[str, str, str]:
        """What to read runs from, its close time column, and a condition that goes with it.

        SQLite cannot know that one workflow type is rare and one status common, so each indexed
        condition is tried for how many runs it leaves.
        """
        if fields.IS_ARCHIVED not in where.parts:
            return "runs", "runs.close_time", "1"
        by_attribute = [part for part in where.parts if _is_on_attributes(part)]
        by_column = [
            part
            for field in _INDEX_OF
            for part in where.parts
            if isinstance(part, In | Prefix) and part.field == field
        ]
        candidates = [(Query(self._database)._matches(p), p) for p in (*by_attribute, *by_column)]
        # With many matches, only an index that yields them by close time is of use.
        usable = [(count, part) for count, part in candidates if count < _FEW or _is_sorted(part)]
        if not usable:
            return "runs INDEXED BY by_time" if by_time else "runs", "runs.close_time", "1"
        best = min(usable, key=lambda candidate: candidate[0])[1]
        if best in by_column:
            assert isinstance(best, In | Prefix)
            return f"runs INDEXED BY {_INDEX_OF[best.field]}", "runs.close_time", "1"
        if _is_sorted(best):
            source = "terms t INDEXED BY by_term CROSS JOIN runs ON runs.id = t.run"
            times = [
                self._test("t.close_time", part)
                for part in where.parts
                if isinstance(part, Compare) and part.field == fields.CLOSE_TIME
            ]
            return source, "t.close_time", " AND ".join([self._terms(best, "t."), *times])
        source = f"(SELECT DISTINCT run FROM terms WHERE {self._terms(best)}) t"
        return f"{source} CROSS JOIN runs ON runs.id = t.run", "runs.close_time", "1"

    def _matches(self, part: Filter) -> int:
        if _is_on_attributes(part):
            rows = f"terms WHERE {self._terms(part)}"
        else:
            rows = f"runs WHERE {self._where(And((fields.IS_ARCHIVED, part)))}"
            assert isinstance(part, In | Prefix)
            rows = rows.replace("runs WHERE", f"runs INDEXED BY {_INDEX_OF[part.field]} WHERE", 1)
        return int(self._run(f"SELECT count(*) FROM (SELECT 1 FROM {rows} LIMIT {_FEW})")[0][0])

    def _terms(self, part: Filter, table: str = "") -> str:
        if isinstance(part, Or):
            return f"({' OR '.join(self._terms(each, table) for each in part.parts)})"
        assert isinstance(part, Condition)
        term = self._bind(term_of(part.field))
        return f"({table}term = {term} AND {self._test(f'{table}value', part)})"

    def _after(self, keys: list[str], order: Sequence[Order], values: list[Any]) -> str:
        later, same = [], ["1"]
        for key, each, value in zip(keys, order, values, strict=True):
            bound = self._bind(value)
            if value is not None:
                beyond = f"{key} {'<' if each.descending else '>'} {bound} OR {key} IS NULL"
                later.append(f"{' AND '.join(same)} AND ({beyond})")
            same.append(f"{key} IS {bound}")
        return f"({' OR '.join(later) or '0'})"

    def _value(self, field: Field) -> str:
        if field.is_attribute:
            term = self._bind(term_of(field))
            return f"(SELECT value FROM terms WHERE run = runs.id AND term = {term})"
        if field in COLUMNS:
            return f"runs.{COLUMNS[field]}"
        value = f"json_extract(record, '$.{field.name}')"
        return f"micros({value})" if field.type == "Datetime" else value

    def _where(self, part: Filter) -> str:
        match part:
            case And(parts) | Or(parts):
                joint, empty = (" AND ", "1") if isinstance(part, And) else (" OR ", "0")
                return f"({joint.join(map(self._where, parts)) or empty})"
            case Not(inner):
                return f"({self._where(inner)}) IS NOT TRUE"
        if part == fields.IS_ARCHIVED:
            # Spelt out, because a parameter cannot select a partial index.
            return "runs.state = 'ARCHIVED'"
        field = part.field
        if field.is_attribute:
            return f"EXISTS (SELECT 1 FROM terms WHERE run = runs.id AND {self._terms(part)})"
        if field.type in ("KeywordList", "Text"):
            value = "spaced_words(value)" if field.type == "Text" else "value"
            items = f"json_each(record, '$.{field.name}')"
            return f"EXISTS (SELECT 1 FROM {items} WHERE {self._test(value, part)})"
        return self._test(self._value(field), part)

    def _test(self, value: str, condition: Condition) -> str:
        match condition:
            case In(_, values):
                return f"{value} IN ({', '.join(map(self._bind, values))})"
            case Compare(_, operator, other):
                return f"{value} {operator} {self._bind(other)}"
            case Prefix(_, text):
                # No UTF-8 text holds the byte FF, so it sorts after every continuation.
                start = self._bind(text)
                return f"({value} >= {start} AND {value} < {start} || CAST(x'FF' AS TEXT))"
            case Phrase(_, text):
                return f"instr({value}, {self._bind(spaced_words(text))}) > 0"
            case Exists():
                return f"{value} IS NOT NULL"


def _is_on_attributes(part: Filter) -> bool:
    if isinstance(part, Or):
        return bool(part.parts) and all(map(_is_on_attributes, part.parts))
    return isinstance(part, In | Compare | Prefix | Exists) and part.field.is_attribute


def _is_sorted(part: Filter) -> bool:
    return isinstance(part, In) and len(part.values) == 1

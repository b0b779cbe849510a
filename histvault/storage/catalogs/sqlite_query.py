"""Filters, orders and groups as SQL over the tables of the SQLite catalog."""

import hashlib
import sqlite3
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import msgspec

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
    Substring,
    all_of,
    words_of,
)
from histvault.model.times import parse_time, to_micros
from histvault.storage.catalogs.base import as_indexed
from histvault.storage.catalogs.sqlite_rows import (
    COLUMNS,
    SELECTION,
    column_value,
    has_terms,
    shared_part,
)
from histvault.storage.catalogs.sqlite_schema import (
    HAS_PARENT,
    SHORT_BYTES,
    SHORT_RUN_ID,
    has_search_indexes,
)

# In the order in which they usually narrow a search.
_INDEX_OF = {
    fields.RUN_ID: "by_run",
    fields.WORKFLOW_ID: "by_workflow",
    # Temporal's UI asks by these two for each run that it shows.
    fields.FIELDS["parentWorkflowId"]: "by_parent",
    fields.FIELDS["rootWorkflowId"]: "by_root",
    fields.DURATION: "by_duration",
    fields.WORKFLOW_TYPE: "by_type",
    fields.STATUS: "by_status",
    fields.NAMESPACE: "by_state",
}
_BY_SHARED_PART = ("by_place", "by_profile")
# Up to this many matches, sorting them beats walking all runs by close time.
_FEW = 2000


@cache
def term_of(field: Field) -> int:
    return int.from_bytes(hashlib.sha256(f"{field.type}:{field.name}".encode()).digest()[:6]) >> 1


def spaced_words(text: str) -> str:
    return f" {' '.join(words_of(text))} "


def add_functions(database: sqlite3.Connection) -> None:
    """Texts reach these as JSON, since SQLite's own decoding would end them at a NUL."""
    decode = msgspec.json.decode
    functions: dict[str, Callable[[str], Any]] = {
        "first_item": lambda items: decode(items)[0],
        "all_words": lambda texts: texts and "|".join(map(spaced_words, decode(texts))),
        "micros": lambda text: text and to_micros(parse_time(text)),
    }
    for name, function in functions.items():
        database.create_function(name, 1, function, deterministic=True)


class Query:
    """The builder of one SQL statement. Values only ever reach it as parameters."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._parameters: list[Any] = []
        self._counts: dict[Filter, int] = {}

    def _bind(self, value: Any) -> str:
        self._parameters.append(as_indexed(value))
        return f"?{len(self._parameters)}"

    def _run(self, statement: str) -> list[Any]:
        return self._database.execute(statement, self._parameters).fetchall()

    def search(
        self, where: Filter, order: Sequence[Order], limit: int, after: list[Any] | None
    ) -> list[Any]:
        """Rows of the record followed by its sort values."""
        source, close_time, narrowed = self._source(all_of(where), order[0].field)
        keys = [close_time if o.field == fields.CLOSE_TIME else self._value(o.field) for o in order]
        conditions = [narrowed, self._where(where)]
        # An archived run always has a close time, and NULLS LAST would keep an index from sorting.
        never_null = (
            order[0].field == fields.CLOSE_TIME and fields.IS_ARCHIVED in all_of(where).parts
        )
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
            f"SELECT {SELECTION}, {', '.join(keys)} FROM {source} WHERE {' AND '.join(conditions)} "
            f"ORDER BY {', '.join(sorting)} LIMIT {self._bind(limit)}"
        )

    def count(self, where: Filter) -> int:
        source, _, narrowed = self._source(all_of(where))
        statement = f"SELECT count(*) FROM {source} WHERE {narrowed} AND {self._where(where)}"
        return int(self._run(statement)[0][0])

    def tally(self, where: Filter, group_by: Sequence[Field]) -> list[Any]:
        """Rows of the count and the earliest close time, followed by the group."""
        source, _, narrowed = self._source(all_of(where))
        own, joins, keys = [], "", []
        for number, field in enumerate(group_by):
            keys.append(f"key{number}")
            if has_terms(field):
                source += f" LEFT JOIN terms g{number} ON g{number}.run = runs.id"
                source += f" AND g{number}.term = {self._bind(term_of(field))}"
                own.append(f"g{number}.value")
            elif field in COLUMNS:
                own.append(column_value(field))
            else:
                # Grouped by the part first, so that each part is read once.
                part, path = shared_part(field)
                own.append(f"runs.{part}")
                joins += f" JOIN shared s{number} ON s{number}.id = key{number}"
                keys[-1] = _shared_value(field, f"s{number}.fields")
                if field.type == "KeywordList":
                    joins += f" LEFT JOIN json_each(s{number}.fields, '{path}') g{number}"
                    keys[-1] = f"g{number}.value"
        names = ", ".join(f"key{number}" for number in range(len(own)))
        return self._run(
            f"WITH own (runs, earliest, {names}) AS (SELECT count(*), min(runs.close_time), "
            f"{', '.join(own)} FROM {source} WHERE {narrowed} AND {self._where(where)} "
            f"GROUP BY {', '.join(own)}) SELECT sum(runs), min(earliest), {', '.join(keys)} "
            f"FROM own{joins} GROUP BY {', '.join(keys)}"
        )

    def _source(self, where: And, sorted_by: Field | None = None) -> tuple[str, str, str]:
        """What to read runs from, its close time column, and a condition that goes with it.

        SQLite cannot know that one workflow type is rare and one status common, so each indexed
        condition is tried for how many runs it leaves.
        """
        if fields.IS_ARCHIVED not in where.parts or not has_search_indexes(self._database):
            return "runs", "runs.close_time", "1"
        indexed = [part for part in where.parts if _is_on_attributes(part)]
        for index in (*_INDEX_OF.values(), *_BY_SHARED_PART):
            indexed += [part for part in where.parts if _index_for(part) == index]
        candidates = [(self._matches(part), part) for part in indexed]
        # With many matches, only an index that yields them in the wanted order is of use.
        usable = [
            (count, part)
            for count, part in candidates
            if count < _FEW or (_is_by_time(part) and sorted_by != fields.DURATION)
        ]
        if not usable:
            is_timed = any(
                getattr(part, "field", None) == fields.CLOSE_TIME for part in where.parts
            )
            if sorted_by == fields.DURATION and not is_timed:
                return self._using("by_duration")
            if sorted_by == fields.CLOSE_TIME or is_timed:
                return self._using("by_time")
            return "runs", "runs.close_time", "1"
        best = min(usable, key=lambda candidate: candidate[0])[1]
        if best_index := _index_for(best):
            return self._using(best_index, best)
        if _is_by_time(best):
            source = "terms t INDEXED BY by_term CROSS JOIN runs ON runs.id = t.run"
            times = [
                self._test("t.close_time", part)
                for part in where.parts
                if isinstance(part, Compare) and part.field == fields.CLOSE_TIME
            ]
            return source, "t.close_time", " AND ".join([self._terms(best, "t."), *times])
        source = f"(SELECT DISTINCT run FROM terms WHERE {self._terms(best)}) t"
        return f"{source} CROSS JOIN runs ON runs.id = t.run", "runs.close_time", "1"

    def _using(self, index: str, part: Filter | None = None) -> tuple[str, str, str]:
        """A query can use a partial index, or one on an expression, only if it repeats that."""
        narrowed = HAS_PARENT if index == "by_parent" else "1"
        if index == "by_run" and isinstance(part, In):
            ends = (self._bind(str(value)[-SHORT_BYTES:]) for value in part.values)
            narrowed = f"{SHORT_RUN_ID} IN ({', '.join(ends)})"
        return f"runs INDEXED BY {index}", "runs.close_time", narrowed

    def _matches(self, part: Filter) -> int:
        """How many runs an indexed condition leaves, counted up to a few."""
        if part not in self._counts:
            self._counts[part] = Query(self._database)._count_matches(part)
        return self._counts[part]

    def _count_matches(self, part: Filter) -> int:
        if index := _index_for(part):
            source, _, narrowed = self._using(index, part)
            where = all_of(fields.IS_ARCHIVED, part)
            rows = f"{source} WHERE {narrowed} AND {self._where(where)}"
        else:
            rows = f"terms WHERE {self._terms(part)}"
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
        if has_terms(field):
            term = self._bind(term_of(field))
            return f"(SELECT value FROM terms WHERE run = runs.id AND term = {term})"
        if field in COLUMNS:
            return column_value(field)
        return (
            f"(SELECT {_shared_value(field)} FROM shared WHERE id = runs.{shared_part(field)[0]})"
        )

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
        if has_terms(field):
            # Listing a few matches once beats a look into the terms of each run. The plus
            # keeps SQLite from seeking each of them in the index that was chosen.
            if _is_on_attributes(part) and self._matches(part) < _FEW:
                return f"+runs.id IN (SELECT run FROM terms WHERE {self._terms(part)})"
            return f"EXISTS (SELECT 1 FROM terms WHERE run = runs.id AND {self._terms(part)})"
        if field in COLUMNS:
            return self._test(column_value(field), part)
        column, path = shared_part(field)
        if field.type == "KeywordList":
            items = f"json_each(fields, '{path}')"
            test = f"EXISTS (SELECT 1 FROM {items} WHERE {self._test('value', part)})"
        else:
            test = self._test(_shared_value(field), part)
        return f"runs.{column} IN (SELECT id FROM shared WHERE {test})"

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
                before, after = ("" if is_open else " " for is_open in condition.open_ends)
                return f"instr({value}, {self._bind(before + text + after)}) > 0"
            case Substring(_, text):
                return f"instr(lower({value}), lower({self._bind(text)})) > 0"
            case Exists():
                return f"{value} IS NOT NULL"


def _is_on_attributes(part: Filter) -> bool:
    if isinstance(part, Or):
        return bool(part.parts) and all(map(_is_on_attributes, part.parts))
    return isinstance(part, In | Compare | Prefix | Exists) and has_terms(part.field)


def _shared_value(field: Field, part: str = "fields") -> str:
    path = shared_part(field)[1]
    value = f"json_extract({part}, '{path}')"
    if field.type == "Keyword":
        whole = f"first_item(json_extract({part}, '{path}', '{path}'))"
        return f"iif(instr({part}, '\\u0000'), {whole}, {value})"
    return {"Datetime": f"micros({value})", "Text": f"all_words({value})"}.get(field.type, value)


def _index_for(part: Filter) -> str | None:
    """The index of the table of runs that finds every run that this condition can hold for."""
    if not isinstance(part, Condition) or has_terms(part.field):
        return None
    if part.field not in COLUMNS:
        return f"by_{shared_part(part.field)[0]}"
    index = _INDEX_OF.get(part.field)
    fitting: Any = {"by_duration": Compare, "by_run": In}.get(index or "", In | Prefix)
    return index if isinstance(part, fitting) else None


def _is_by_time(part: Filter) -> bool:
    """Whether its index yields its runs by close time."""
    is_one_value = isinstance(part, In) and len(part.values) == 1
    return is_one_value and _index_for(part) not in (*_BY_SHARED_PART, "by_root")

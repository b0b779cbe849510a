"""From a filter's text to conditions on fields, with the meaning that Temporal gives it."""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from typing import Any

from lark import Token, Transformer, Tree, v_args
from lark.exceptions import VisitError

from histvault.errors import BadInput
from histvault.filters.names import TEMPORALS, Names
from histvault.filters.syntax import BadFilter, parse_tree, text_of
from histvault.filters.tree import (
    And,
    Compare,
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
    Value,
    all_of,
    words_of,
)
from histvault.filters.values import value_for
from histvault.model.times import EPOCH, MICROSECOND

MAX_WORDS = 32
_MAX_PREFIX_BYTES = 1000
_MAX_SUBSTRING_BYTES = 200
_SCHEDULE_PREFIX = "temporal-sys-scheduler:"
_PRECISION = "SearchPrecision"
_PRECISIONS = {
    unit: timedelta(**{f"{unit.lower()}s": 1}) for unit in ("Day", "Hour", "Minute", "Second")
}


@dataclass
class Query:
    """A parsed filter: its conditions, its order and its groups."""

    where: Filter = field(default_factory=all_of)
    order: list[Order] = field(default_factory=list)
    # By the name as it was written.
    group_by: dict[str, Field] = field(default_factory=dict)
    mentioned: set[Field] = field(default_factory=set)


async def parse_query(
    text: str, load_names: Callable[[], Awaitable[Names]], *, exact: bool = False
) -> Query:
    """Raises BadInput, with a position where there is one.

    `exact` refuses what matches far more than it seems to.
    """
    tree = parse_tree(text)
    tokens = tree.scan_values(lambda each: isinstance(each, Token) and "NAME" in each.type)
    used = set(map(text_of, tokens))
    precision = _take_precision(tree, text) if _PRECISION in used else None
    # Temporal's own names need no trip to the catalog.
    names = Names() if used <= TEMPORALS.keys() else await load_names()
    try:
        query: Query = _Meaning(text, names, precision, exact=exact).transform(tree)
    except VisitError as error:
        raise error.orig_exc from None
    return query


def _take_precision(tree: Tree[Token], text: str) -> timedelta | None:
    """Native archival's way to say how exactly a time must be equal. It leaves the tree."""
    for both in tree.find_data("both"):
        for part in both.children:
            if isinstance(part, Tree) and part.children[:2] == [_PRECISION, "="]:
                value = part.children[2]
                assert isinstance(value, Token)
                if (unit := _PRECISIONS.get(text_of(value).title())) is None:
                    problem = f"{_PRECISION} is one of {', '.join(_PRECISIONS)}."
                    raise BadFilter(text, value.start_pos or 0, problem)
                both.children.remove(part)
                return unit
    return None


def _any_of(parts: list[Filter]) -> Filter:
    return parts[0] if len(parts) == 1 else Or(tuple(parts))


@v_args(inline=True)
class _Meaning(Transformer[Token, Any]):
    def __init__(
        self, text: str, names: Names, precision: timedelta | None, *, exact: bool
    ) -> None:
        super().__init__()
        self._text, self._names, self._exact = text, names, exact
        self._mentioned: set[Field] = set()
        self._words, self._precision = 0, precision
        # What goes before each value of the condition at hand.
        self._value_prefix = ""

    def start(self, where: Filter | None, order: Any, group_by: Any) -> Query:
        return Query(all_of(where), order or [], group_by or {}, self._mentioned)

    def either(self, *parts: Filter) -> Filter:
        return Or(parts)

    def both(self, *parts: Filter) -> Filter:
        return And(parts)

    def negation(self, part: Filter) -> Filter:
        return Not(part)

    def comparison(self, name: Token, operator: Token, value: Token) -> Filter:
        if operator in ("=", "==", "!=", "<>"):
            return self.membership(name, None if operator[0] == "=" else operator, value)
        return self._for_each_type(name, None, lambda field: self._compare(field, operator, value))

    def membership(self, name: Token, negated: Token | None, *values: Token) -> Filter:
        def build(field: Field) -> Filter:
            if field.type == "Text" and self._exact:
                raise BadInput(
                    f"{name} is a text, which equals every value that shares a word with it. "
                    f"Write {name} CONTAINS {values[0]} for those words in a row."
                )
            if field.type == "Text":
                # In Temporal, a text equals a value when it holds any part between its spaces.
                parts = (part for each in values for part in self._parts_of(each))
                return _any_of([Phrase(field, part) for part in parts])
            if field.type == "Datetime" and len(values) == 1 and (unit := self._precision):
                moment = self._value(field, values[0])
                assert isinstance(moment, datetime)
                return _within(field, moment, unit)
            if field.type == "Datetime" and len(values) == 1 and _is_plain_date(values[0]):
                return self._between(field, values[0], values[0])
            return In(field, tuple(dict.fromkeys(self._value(field, each) for each in values)))

        return self._for_each_type(name, negated, build)

    def between(self, name: Token, negated: Token | None, low: Token, high: Token) -> Filter:
        return self._for_each_type(name, negated, lambda field: self._between(field, low, high))

    def prefix(self, name: Token, negated: Token | None, value: Token) -> Filter:
        def build(field: Field) -> Filter:
            if field.type not in ("Keyword", "KeywordList"):
                raise BadInput(f"STARTS_WITH is for keywords, and this field is a {field.type}.")
            if len(text_of(value).encode()) > _MAX_PREFIX_BYTES:
                raise BadInput(f"a prefix is at most {_MAX_PREFIX_BYTES} bytes.")
            return Prefix(field, self._text_in(value))

        return self._for_each_type(name, negated, build)

    def phrase(self, name: Token, negated: Token | None, value: Token) -> Filter:
        def build(field: Field) -> Filter:
            if field.type == "Text":
                return Phrase(field, " ".join(self._parts_of(value)))
            if field.type not in ("Keyword", "KeywordList"):
                raise BadInput(f"CONTAINS is for texts and keywords, and this is a {field.type}.")
            if not 0 < len(text_of(value).encode()) <= _MAX_SUBSTRING_BYTES:
                raise BadInput(f"a keyword is searched by 1 to {_MAX_SUBSTRING_BYTES} bytes.")
            return Substring(field, self._text_in(value).removeprefix(self._value_prefix))

        return self._for_each_type(name, negated, build)

    def absence(self, name: Token, negated: Token | None) -> Filter:
        present = self._for_each_type(name, None, Exists)
        return present if negated else Not(present)

    def order(self, *keys: Order) -> list[Order]:
        return list(keys)

    def key(self, name: Token, direction: Token | None) -> Order:
        field = self._one_field(name, "ordered by", unfit=("Text", "KeywordList"))
        return Order(field, descending=direction is not None and direction.lower() == "desc")

    def group(self, *names: Token) -> dict[str, Field]:
        unfit = ("Text", "Datetime", "Double")
        return {text_of(name): self._one_field(name, "grouped by", unfit) for name in names}

    @contextmanager
    def _blaming(self, token: Token) -> Iterator[None]:
        try:
            yield
        except BadFilter:
            raise
        except BadInput as error:
            raise BadFilter(self._text, token.start_pos or 0, str(error)) from None

    def _fields(self, name: Token) -> list[Field]:
        with self._blaming(name):
            fields = self._names.resolve(text_of(name))
        self._mentioned.update(fields)
        is_schedule = text_of(name) == "ScheduleId" and not fields[0].is_attribute
        self._value_prefix = _SCHEDULE_PREFIX * is_schedule
        return fields

    def _one_field(self, name: Token, use: str, unfit: tuple[str, ...]) -> Field:
        first, *others = self._fields(name)
        with self._blaming(name):
            if others:
                raise BadInput(f"{name} has different types in these namespaces. Choose one.")
            if first.type in unfit:
                raise BadInput(f"runs cannot be {use} {name}, which is a {first.type}.")
        return first

    def _for_each_type(
        self, name: Token, negated: Token | None, build: Callable[[Field], Filter]
    ) -> Filter:
        """A condition holds for whichever of a name's types it suits."""
        parts, errors = [], []
        for each in self._fields(name):
            try:
                with self._blaming(name):
                    part = build(each)
            except BadFilter as error:
                errors.append(error)
                continue
            # As in SQL, a missing value is not unequal to anything. Lists and texts are searched.
            is_searched = each.type in ("KeywordList", "Text") or (
                each.type == "Bool" and not each.is_attribute
            )
            parts.append(
                all_of(None if is_searched else Exists(each), Not(part)) if negated else part
            )
        if not parts:
            raise errors[0]
        return _any_of([_with_default(part) for part in parts])

    def _value(self, field: Field, token: Token) -> Value:
        with self._blaming(token):
            return value_for(field, self._text_in(token), is_quoted=token.type == "STRING")

    def _text_in(self, token: Token) -> str:
        if self._exact and not text_of(token).strip():
            raise BadInput("this value is empty. Is a variable unset?")
        return self._value_prefix + text_of(token)

    def _parts_of(self, token: Token) -> list[str]:
        """The words of each part between spaces."""
        words = words_of(text_of(token))
        self._words += len(words)
        with self._blaming(token):
            if not words or len(words) > MAX_WORDS or self._words > 10 * MAX_WORDS:
                raise BadInput(f"a text is searched by 1 to {MAX_WORDS} words.")
        return [" ".join(each) for part in text_of(token).split() if (each := words_of(part))]

    def _compare(self, field: Field, operator: Any, token: Token) -> Filter:
        if field.type in ("Text", "KeywordList", "Bool"):
            raise BadInput(f"a {field.type} has no order. Use = or !=.")
        value = self._value(field, token)
        if operator == "<=" and isinstance(value, datetime) and _is_plain_date(token):
            value = datetime.combine(value.date(), time.max, value.tzinfo)
        return Compare(field, str(operator), value)  # type: ignore[arg-type]

    def _between(self, field: Field, low: Token, high: Token) -> Filter:
        return all_of(self._compare(field, ">=", low), self._compare(field, "<=", high))


def _within(field: Field, moment: datetime, unit: timedelta) -> Filter:
    start = moment - (moment - EPOCH) % unit
    return all_of(Compare(field, ">=", start), Compare(field, "<=", start + (unit - MICROSECOND)))


def _is_plain_date(token: Token) -> bool:
    return re.fullmatch(r"\s*\d{4}-\d\d-\d\d\s*", text_of(token)) is not None


def _with_default(part: Filter) -> Filter:
    """A record leaves out its own flags when they are false."""
    match part:
        case In(field, values) if (
            field.type == "Bool" and not field.is_attribute and False in values
        ):
            return Or((part, Not(Exists(field))))
        case And((Not(inner),)):
            return Not(_with_default(inner))
    return part

"""The conditions. A record that lacks a field meets no condition on it, except through Not."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from histvault.model.runs import AttributeType

Value = str | int | float | bool | datetime
Operator = Literal["<", "<=", ">", ">="]
# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)


class Field(NamedTuple):
    """A searchable field of the record, or a search attribute."""

    # A path in the record's JSON, or the name of a search attribute.
    name: str
    type: AttributeType
    is_attribute: bool = False


@dataclass(frozen=True)
class In:
    """The condition that a field, or any item of a list field, equals one of the values."""

    field: Field
    values: tuple[Value, ...]


@dataclass(frozen=True)
class Compare:
    """The condition that a field is less or greater than a value."""

    field: Field
    operator: Operator
    value: Value


@dataclass(frozen=True)
class Prefix:
    """The condition that a field starts with a text."""

    field: Field
    text: str


@dataclass(frozen=True)
class Phrase:
    """The condition that a text holds these words in a row, whatever its case and punctuation."""

    field: Field
    # As `words_of` gives them, with spaces between.
    text: str

    @property
    def open_ends(self) -> tuple[bool, bool]:
        """Whether it may begin and end within a word, as in scripts that have no spaces."""
        return bool(_UNSPACED.match(self.text[0])), bool(_UNSPACED.match(self.text[-1]))


@dataclass(frozen=True)
class Substring:
    """The condition that a keyword holds a text, whatever the case of its ASCII letters."""

    field: Field
    text: str


@dataclass(frozen=True)
class Exists:
    """The condition that a record has the field."""

    field: Field


@dataclass(frozen=True)
class Not:
    """The negation of a filter."""

    part: "Filter"


@dataclass(frozen=True)
class And:
    """The filter that holds when all of its parts do."""

    parts: tuple["Filter", ...]


@dataclass(frozen=True)
class Or:
    """The filter that holds when any of its parts does."""

    parts: tuple["Filter", ...]


Condition = In | Compare | Prefix | Phrase | Substring | Exists
Filter = Condition | Not | And | Or


class Order(NamedTuple):
    """One key of a sort. Records that lack the field come last in either direction."""

    field: Field
    descending: bool = False


def is_in(field: Field, *values: Value) -> In:
    return In(field, values)


def all_of(*parts: Filter | None) -> And:
    """Flat, so that a catalog sees every condition that must hold."""
    flat: list[Filter] = []
    for part in parts:
        if isinstance(part, And):
            flat += all_of(*part.parts).parts
        elif part is not None:
            flat.append(part)
    return And(tuple(flat))


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())

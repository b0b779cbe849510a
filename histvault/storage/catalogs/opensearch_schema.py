"""How records are laid out in OpenSearch, and filters as its query language."""

import re
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from histvault.filters.fields import FIELDS, NEWEST_FIRST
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
)
from histvault.model.record import Record
from histvault.model.runs import ATTRIBUTE_TYPES, AttributeType
from histvault.model.times import EPOCH, MICROSECOND, MILLISECOND, rfc3339, to_micros
from histvault.storage.catalogs.base import as_indexed, indexed_attributes

# Version 2 says that the archive has a ledger, and so keeps out the releases that would delete
# packs without an entry.
SCHEMA_VERSION = 2
# Search attributes are indexed by type and name, since a name's type differs between namespaces.
TYPED = "typedAttributes"
LAG = "archivalLagMs"
_MAPPING: dict[AttributeType, dict[str, Any]] = {
    "Keyword": {"type": "keyword"},
    "KeywordList": {"type": "keyword"},
    "Text": {"type": "text", "analyzer": "words", "norms": False},
    "Int": {"type": "long"},
    "Double": {"type": "double"},
    "Bool": {"type": "boolean"},
    "Datetime": {"type": "date_nanos"},
}
# An attribute can hold the year 1 or 9999, which `date_nanos` cannot, so it is microseconds.
_ATTRIBUTE_MAPPING = _MAPPING | {"Datetime": {"type": "long"}}
# OpenSearch searches these by their doc values. An index of their own would add a quarter.
_SELDOM_NARROWING = (
    *("firstRunId", "rootRunId", "executionTime", "archival.archivedAt"),
    *("durationMs", "durationNanos", "historySizeBytes"),
)
_LAST_NANOS_TIME = EPOCH + (2**63 // 1000) * MICROSECOND
_RANGE = {"<": "lt", "<=": "lte", ">": "gt", ">=": "gte"}
_encode = msgspec.json.Encoder().encode


def index_body(shards: int) -> dict[str, Any]:
    properties = missing_properties({})
    properties[TYPED] = {"type": "object", "dynamic": True}
    properties[LAG] = {"type": "long", "index": False}
    templates = [
        {kind: {"path_match": f"{TYPED}.{kind}.*", "mapping": _ATTRIBUTE_MAPPING[kind]}}
        for kind in ATTRIBUTE_TYPES
    ]
    # The same words as `filters.tree.words_of` finds.
    tokenizer = {"type": "pattern", "pattern": r"[\p{L}\p{N}]+", "group": 0}
    return {
        "settings": {
            "number_of_shards": shards,
            "codec": "best_compression",
            # Stored in the order of a listing, so that a first page need not visit every match.
            "sort.field": [path_of(order.field) for order in NEWEST_FIRST],
            "sort.order": ["desc"] * len(NEWEST_FIRST),
            "mapping.total_fields.limit": 5000,
            "analysis": {
                "tokenizer": {"words": tokenizer},
                "analyzer": {"words": {"tokenizer": "words", "filter": ["lowercase"]}},
            },
        },
        "mappings": {"dynamic": False, "dynamic_templates": templates, "properties": properties},
    }


def missing_properties(mappings: dict[str, Any]) -> dict[str, Any]:
    """The searchable fields that an index lacks, because they are newer than it."""

    def is_mapped(path: str) -> bool:
        inner = mappings
        for name in path.split("."):
            inner = inner.get("properties", {}).get(name, {})
        return bool(inner)

    return {
        path: _MAPPING[field.type] | ({"index": False} if path in _SELDOM_NARROWING else {})
        for path, field in FIELDS.items()
        if not is_mapped(path)
    }


def document(record: Record) -> bytes:
    """The record, and the two fields that exist only to be searched."""
    extra: dict[str, Any] = {}
    for field, value in indexed_attributes(record):
        extra.setdefault(TYPED, {}).setdefault(field.type, {})[_escape(field.name)] = value
    if record.archival.archived_at and record.close_time:
        extra[LAG] = (record.archival.archived_at - record.close_time) // MILLISECOND
    encoded = _encode(record)
    return b"%b,%b" % (encoded[:-1], _encode(extra)[1:]) if extra else encoded


def _escape(name: str) -> str:
    # A dot would make a nested object, which can clash with another attribute.
    return quote(name, safe="").replace(".", "%2E")


def mapped_attributes(mappings: dict[str, Any]) -> list[Field]:
    by_type = mappings["properties"][TYPED].get("properties", {})
    return sorted(
        Field(unquote(name), kind, True)
        for kind, mapping in by_type.items()
        for name in mapping.get("properties", {})
    )


def path_of(field: Field) -> str:
    return f"{TYPED}.{field.type}.{_escape(field.name)}" if field.is_attribute else field.name


def sort_clause(order: Order) -> dict[str, Any]:
    options = {"order": "desc" if order.descending else "asc"}
    if order.field.is_attribute:
        options["unmapped_type"] = _ATTRIBUTE_MAPPING[order.field.type]["type"]
    return {path_of(order.field): options}


def _value(field: Field, value: Value) -> Any:
    if field.type == "Datetime" and not field.is_attribute:
        micros = min(max(int(as_indexed(value)), 0), to_micros(_LAST_NANOS_TIME))
        return rfc3339(EPOCH + micros * MICROSECOND)
    return as_indexed(value)


def _phrase_query(phrase: Phrase) -> dict[str, Any]:
    path, (open_start, open_end) = path_of(phrase.field), phrase.open_ends
    if not (open_start or open_end):
        return {"match_phrase": {path: phrase.text}}
    words = f"{'*' * open_start}{phrase.text}{'*' * open_end}".split()
    if len(words) == 1:
        return {"wildcard": {path: words[0]}}
    spans = [
        {"span_multi": {"match": {"wildcard": {path: word}}}}
        if "*" in word
        else {"span_term": {path: word}}
        for word in words
    ]
    return {"span_near": {"clauses": spans, "slop": 0, "in_order": True}}


def query_of(part: Filter) -> dict[str, Any]:
    match part:
        case And(parts):
            return {"bool": {"filter": [query_of(each) for each in parts]}}
        case Or(()):
            return {"match_none": {}}
        case Or(parts):
            return {"bool": {"should": [query_of(each) for each in parts]}}
        case Not(inner):
            return {"bool": {"must_not": query_of(inner)}}
        case In(field, (value,)):
            return {"term": {path_of(field): _value(field, value)}}
        case In(field, values):
            return {"terms": {path_of(field): [_value(field, value) for value in values]}}
        case Compare(field, operator, value):
            return {"range": {path_of(field): {_RANGE[operator]: _value(field, value)}}}
        case Prefix(field, text):
            return {"prefix": {path_of(field): text}}
        case Phrase():
            return _phrase_query(part)
        case Substring(field, text):
            pattern = "*{}*".format(re.sub(r"[\\*?]", r"\\\g<0>", text))
            return {"wildcard": {path_of(field): {"value": pattern, "case_insensitive": True}}}
        case Exists(field):
            return {"exists": {"field": path_of(field)}}

"""The one search box, which takes a filter or else plain words."""

import re
from collections.abc import Iterable

from histvault.errors import BadInput
from histvault.filters.language import MAX_WORDS
from histvault.filters.names import SearchField
from histvault.filters.syntax import MAX_CONDITIONS, parse_tree
from histvault.filters.tree import words_of

_MAX_CHARACTERS = 1000
_STRINGS = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`"""
_TAIL = re.compile(rf"{_STRINGS}|(?<![\w.@-])((?:order|group)\s+by\b)", re.IGNORECASE | re.DOTALL)
_OPENING = re.compile(
    r"[\s(]*(?:not\s+)?`?(?P<name>[\w.@-]+)`?(?:(?P<sign>\s+[=<>!])|[=<>!]|"
    r"\s+(?:not|in|is|between|starts_with|contains|like)\b)",
    re.IGNORECASE,
)


def quoted(text: object) -> str:
    return "'{}'".format(str(text).replace("\\", "\\\\").replace("'", "\\'"))


def split_tail(query: str) -> tuple[str, str]:
    """A filter's conditions, and its ORDER BY and GROUP BY."""
    start = next((found.start() for found in _TAIL.finditer(query) if found[1]), len(query))
    return query[:start].strip(), query[start:]


def has_groups(query: str) -> bool:
    return any((found[1] or "").lower().startswith("group") for found in _TAIL.finditer(query))


def narrowed(query: str, condition: str) -> str:
    conditions, tail = split_tail(query)
    return f"{f'({conditions}) AND ' * bool(conditions)}{condition} {tail}".strip()


def is_filter(text: str) -> bool:
    """A text that is all comment to the grammar, such as #1042, is not."""
    try:
        return not text.strip() or any(part is not None for part in parse_tree(text).children)
    except BadInput:
        return False


def is_meant_as_filter(text: str, names: Iterable[SearchField]) -> bool:
    """Whether a text that is no filter, and finds nothing as words, should be told its mistake."""
    opening = _OPENING.match(text)
    known = {each.name.lower() for each in names}
    return is_filter(text) or bool(
        opening and (opening["sign"] or opening["name"].lower() in known)
    )


def as_id(text: str) -> str:
    """The filter for the runs that have just this workflow id, or this run id."""
    is_uuid = re.fullmatch(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text)
    return f"WorkflowId = {quoted(text)}" + f" OR RunId = {quoted(text.lower())}" * bool(is_uuid)


def as_words(text: str, names: Iterable[SearchField]) -> str:
    """The filter for the runs that have the text in an id, an attribute, a type or an error."""
    if len(text) > _MAX_CHARACTERS:
        raise BadInput(f"A text to search for has up to {_MAX_CHARACTERS:,} characters.")
    value, words = quoted(text), len(words_of(text))
    conditions = [f"{name} CONTAINS {value}" for name in ("WorkflowId", "rootCause")]
    # Fewer digits would be found in run ids by chance.
    if re.fullmatch(r"(?i)[0-9a-f-]{8,36}", text):
        conditions.append(f"RunId CONTAINS {value}")
    conditions += [f"{name} = {value}" for name in ("WorkflowType", "failureTypes")]
    texts = ["failureMessages"]
    for each in (each for each in names if each.is_search_attribute and "`" not in each.name):
        if {"Keyword", "KeywordList"}.intersection(each.types):
            conditions.append(f"`{each.name}` = {value}")
        elif "Text" in each.types:
            texts.append(f"`{each.name}`")
        elif re.fullmatch(r"-?[0-9]{1,18}" + r"(\.[0-9]+)?" * ("Double" in each.types), text):
            conditions += [f"`{each.name}` = {text}"] * bool({"Int", "Double"} & {*each.types})
    # A filter has a limit on its words, of which failures have the first share.
    conditions += [f"{name} CONTAINS {value}" for name in texts[: words and MAX_WORDS // words]]
    if len(conditions) > MAX_CONDITIONS:
        raise BadInput("There are too many search attributes to try. Choose a namespace.")
    return " OR ".join(conditions)

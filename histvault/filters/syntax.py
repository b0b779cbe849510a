"""Temporal's List Filter language, from text to a parse tree."""

import re
from functools import cache

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from histvault.errors import BadInput, suggest

MAX_CHARACTERS = 100_000
MAX_NESTING = 12
MAX_CONDITIONS = 200

_GRAMMAR = r"""
start: [either] [order] [group] ";"?
?either: both (_OR both)*
?both: part (_AND part)*
?part: "(" either ")" | _NOT part -> negation | condition
?condition: name OPERATOR value -> comparison
    | name [NOT] _IN "(" value ("," value)* ")" -> membership
    | name [NOT] _BETWEEN value _AND value -> between
    | name [NOT] _STARTS_WITH value -> prefix
    | name [NOT] _CONTAINS value -> phrase
    | name _IS [NOT] _NULL -> absence
order: _ORDER _BY key ("," key)*
key: name [DIRECTION]
group: _GROUP _BY name ("," name)*
?name: NAME | QUOTED_NAME
?value: STRING | NUMBER | BOOLEAN

_OR.2: /or\b/i | "||"
_AND.2: /and\b/i | "&&"
_NOT.2: /not(?=[\s(])/i
NOT.2: /not\b/i
_IN: /in\b/i
_BETWEEN: /between\b/i
_STARTS_WITH: /starts_with\b/i
_CONTAINS: /contains\b/i
_IS: /is\b/i
_NULL: /null\b/i
_ORDER.2: /order(?=\s+by\b)/i
_GROUP.2: /group(?=\s+by\b)/i
_BY: /by\b/i
DIRECTION: /(asc|desc)\b/i
BOOLEAN: /(true|false)\b/i
OPERATOR: /==?|!=|<>|<=?|>=?/
NAME: /([^\W\d]|@)[\w.@-]*/
QUOTED_NAME: /`[^`]+`/
NUMBER: /([-+]\s*)?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(?![\w.:-])/
STRING: /'([^'\\]|\\.|'')*+'/s | /"([^"\\]|\\.|"")*+"/s
    | /\u2018[^\u2019]*\u2019/ | /\u201c[^\u201d]*\u201d/
%ignore /\s+/
%ignore /\/\*.*?\*\//s
%ignore /(--|\/\/|#)[^\n]*/
"""
_WORD_OF_TERMINAL = {
    "NAME": "a field's name",
    "STRING": "a value",
    "OPERATOR": "a comparison such as = or >",
    "DIRECTION": "ASC or DESC",
    "LPAR": "(",
    "RPAR": ")",
    "COMMA": "a comma",
    "_ORDER": "ORDER BY",
    "_GROUP": "GROUP BY",
    "$END": "the end",
}
_SAID_OTHERWISE = ("QUOTED_NAME", "NUMBER", "BOOLEAN", "_NOT", "SEMICOLON")
_INSTEAD_OF = {
    "LIKE": "Write STARTS_WITH 'text' for a prefix, or CONTAINS 'text' for a part.",
    "&": "Write AND.",
    "|": "Write OR.",
    "[": "Put a list in parentheses: IN ('a', 'b').",
    "NULL": "Write IS NULL or IS NOT NULL.",
    "LIMIT": "A limit is an option of its own, not part of the filter.",
}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "0": "\0", "b": "\b", "Z": "\x1a"}


class BadFilter(BadInput):
    """A filter that cannot be understood, with the position of the mistake."""

    def __init__(self, text: str, position: int, problem: str) -> None:
        start = max(0, position - 60)
        excerpt = re.sub(r"\s", " ", text[start : position + 40])
        super().__init__(
            f"Bad filter at position {position + 1}: {problem}\n"
            f"  {excerpt}\n  {' ' * (position - start)}^"
        )
        self.position = position + 1


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr")


def parse_tree(text: str) -> Tree[Token]:
    if len(text) > MAX_CHARACTERS:
        raise BadInput(f"The filter is over the limit of {MAX_CHARACTERS:,} characters.")
    try:
        tree = _parser().parse(text)
    except UnexpectedInput as error:
        raise _explain(text, error) from None
    conditions, level, depth = 0, [tree], 0
    while level := [child for node in level for child in node.children if isinstance(child, Tree)]:
        conditions += sum(node.data not in ("either", "both") for node in level)
        if (depth := depth + 1) > MAX_NESTING or conditions > MAX_CONDITIONS:
            raise BadInput(
                f"The filter is over the limit of {MAX_CONDITIONS} conditions or {MAX_NESTING} "
                "levels. For many values of one field, use IN (...)."
            )
    return tree


def _explain(text: str, error: UnexpectedInput) -> BadFilter:
    is_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
    position = len(text.rstrip()) if is_end else error.pos_in_stream or 0
    found = re.match(r"[\w.:/+-]+|.|", text[position:], re.DOTALL)
    word = found[0] if found and not is_end else ""
    assert isinstance(error, UnexpectedToken | UnexpectedCharacters)
    terminals = error.accepts if isinstance(error, UnexpectedToken) else error.allowed
    expected = sorted(
        {
            _WORD_OF_TERMINAL.get(name, name.lstrip("_"))
            for name in terminals
            if name not in _SAID_OTHERWISE
        }
    )
    if word.upper() in _INSTEAD_OF:
        advice = _INSTEAD_OF[word.upper()]
    elif word in ("'", '"', "`") and word not in text[position + 1 :]:
        advice = "This quote is never closed."
    elif "STRING" in terminals and word[:1].isalnum():
        advice = f"Put text, times and durations in quotes: '{word}'."
    else:
        keywords = [each for each in expected if each.isupper()]
        advice = suggest(word, keywords).strip() or f"Expected {' or '.join(expected)}."
    return BadFilter(
        text, position, f"{f'unexpected {word!r}' if word else 'it ends early'}. {advice}"
    )


def text_of(token: Token) -> str:
    """A name or a value without its quotes."""
    if token.type == "QUOTED_NAME" or token[0] in "\u2018\u201c":
        return token[1:-1]
    if token.type != "STRING":
        return "".join(token.split())

    def unescape(found: re.Match[str]) -> str:
        return _ESCAPES.get(found[1], found[1]) if found[1] else token[0]

    return re.sub(rf"\\(.)|{token[0] * 2}", unescape, token[1:-1], flags=re.DOTALL)

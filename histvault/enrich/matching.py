"""Finding a text in a history's payloads and failures, however their JSON spells it."""

import json
import re
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from re import _parser
from typing import NamedTuple

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent

from histvault.errors import BadInput

MAX_TEXT_CHARACTERS = 1000
_CONTEXT_CHARACTERS, _MATCH_CHARACTERS = 40, 200
_REGEX_SECONDS = 2
_READABLE = (b"json/plain", b"json/protobuf", b"binary/plain", b"binary/protobuf")
# Besides payloads: what failures, terminations and cancellations say.
_TEXT_FIELDS = ("message", "stack_trace", "type", "reason", "cause")
_UNNAMED_LEVELS = ("payloads", "fields", "indexed_fields")
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
# No JSON writer escapes the characters of the first alternative.
_PIECES = re.compile(r"([A-Za-z0-9 _.,:@-]+)|(.)", re.DOTALL)
_MAX_PIECES = 6


class Match(NamedTuple):
    """Where in an event a text was found, and what stands around it."""

    field: str
    before: str
    text: str
    after: str


class Pattern:
    """A text or a regular expression to look for. Making one may raise BadInput."""

    def __init__(
        self, text: str, *, ignore_case: bool = False, word: bool = False, regex: bool = False
    ) -> None:
        if not 0 < len(text) <= MAX_TEXT_CHARACTERS:
            raise BadInput(f"The text to look for has 1 to {MAX_TEXT_CHARACTERS:,} characters.")
        self.text, self._is_regex = text, regex
        try:
            self.compiled = re.compile(text if regex else re.escape(text), re.I * ignore_case)
            literals = _literals_of(text) if regex else [text]
            if word:
                bare = re.sub(r"^(\(\?[a-zA-Z]+\))+", "", self.compiled.pattern)
                self.compiled = re.compile(rf"(?<!\w)(?:{bare})(?!\w)", self.compiled.flags)
        except (re.error, RecursionError, OverflowError) as error:
            raise BadInput(f"The regular expression is not valid: {error}.") from None
        # With an unset shell variable in it, it must not choose every run for an erasure.
        if self.compiled.fullmatch(""):
            raise BadInput("The regular expression matches the empty text, and so every run.")
        self._folds = bool(self.compiled.flags & re.I)
        pieces = {each for literal in literals for each in _spellings(literal, self._folds)}
        self._pieces = sorted(pieces, key=lambda each: (len(each), -len(each[0])))[:_MAX_PIECES]

    def may_be_in(self, data: bytes) -> bool:
        """Quick, and never wrongly False, for any bytes that hold whole events."""
        if self._folds and self._pieces:
            data = data.lower()
        return all(any(each in data for each in spellings) for spellings in self._pieces)

    def first_in(self, event: HistoryEvent) -> Match | None:
        with _time_limit(self._is_regex):
            for field, text in _texts(event, ""):
                if found := self.compiled.search(text):
                    start, end = found.start(), min(found.end(), found.start() + _MATCH_CHARACTERS)
                    first, last = max(0, start - _CONTEXT_CHARACTERS), end + _CONTEXT_CHARACTERS
                    before = "…" * (first > 0) + text[first:start]
                    after = text[end:last] + "…" * (last < len(text))
                    return Match(field, before, text[start:end], after)
        return None


def _literals_of(regex: str) -> list[str]:
    """Texts that every match holds."""
    runs = groupby(_parser.parse(regex), lambda item: item[0] is _parser.LITERAL)
    return ["".join(chr(code) for _, code in items) for is_literal, items in runs if is_literal]


def _spellings(literal: str, folds: bool) -> Iterator[tuple[bytes, ...]]:
    """For each piece of a text, the bytes that it can be stored as."""
    for plain, other in _PIECES.findall(literal):
        forms = {plain} if plain else set[str]()
        cases = {other, other.lower(), other.upper(), other.upper().lower()} if folds else {other}
        for character in filter(None, cases):
            digits = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
            forms |= {character, json.dumps(character)[1:-1]}
            forms |= {"".join(f"\\u{case(d)}" for d in digits) for case in (str.lower, str.upper)}
        encoded = (form.encode(errors="replace") for form in forms)
        yield tuple(sorted({each.lower() if folds else each for each in encoded}))


def _texts(message: Message, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(message, Payload):
        encoding = message.metadata.get("encoding", b"json/plain")
        if encoding in _READABLE:
            text = message.data.decode(errors="replace")
            if encoding.startswith(b"json/") and "\\" in text:
                yield path, _ESCAPES.sub(_unescaped, text)
            yield path, text
        return
    for field, value in message.ListFields():
        is_named = field.name not in _UNNAMED_LEVELS and not field.name.endswith("event_attributes")
        inner = f"{path}.{field.json_name}".lstrip(".") if is_named else path
        if isinstance(value, str):
            if field.name in _TEXT_FIELDS:
                yield inner, value
        elif isinstance(value, Message):
            yield from _texts(value, inner)
        elif isinstance(value, Mapping):
            for key in sorted(value):
                if isinstance(value[key], Message):
                    yield from _texts(value[key], f"{inner}.{key}")
        elif field.message_type:
            for item in value:
                yield from _texts(item, inner)


def _unescaped(found: re.Match[str]) -> str:
    text: str = json.loads(f'"{found[0]}"')
    # Half of a surrogate pair cannot be printed.
    return text.encode(errors="replace").decode()


@contextmanager
def _time_limit(is_needed: bool) -> Iterator[None]:
    """A regular expression can backtrack for years, and only a signal interrupts it."""
    if not is_needed or threading.current_thread() is not threading.main_thread():
        yield
        return

    def give_up(*_: object) -> None:
        raise BadInput(
            f"The regular expression took over {_REGEX_SECONDS} seconds on one event. "
            "Write it without a repetition inside a repetition."
        )

    previous = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _REGEX_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)

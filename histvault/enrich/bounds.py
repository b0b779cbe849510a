"""Cutting lists and texts so that a record stays small, and saying where that happened."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

MAX_NAME_CHARACTERS = 1000
MAX_TEXT_CHARACTERS = 4000
# Over all the texts of one list.
MAX_LIST_CHARACTERS = 64_000
MAX_NAMES = 1000
MAX_SUMMARIES = 100


class Bounds:
    """The limits on one record's lists and texts, with the fields that they have cut."""

    def __init__(self) -> None:
        self.truncated: list[str] = []

    def _note(self, field: str) -> None:
        if field not in self.truncated:
            self.truncated.append(field)

    def text(self, field: str, text: str, limit: int = MAX_NAME_CHARACTERS) -> str:
        if len(text) > limit:
            self._note(field)
        return text[:limit]

    def items(self, field: str, items: list[T], limit: int = MAX_SUMMARIES) -> list[T]:
        if len(items) > limit:
            self._note(field)
        return items[:limit]

    def texts(
        self, field: str, texts: Iterable[str], limit: int = MAX_NAME_CHARACTERS
    ) -> list[str]:
        """The distinct texts that are not empty, in their order."""
        distinct = [text for text in dict.fromkeys(texts) if text]
        if sum(map(len, distinct)) <= limit:
            return distinct
        kept: list[str] = []
        room = MAX_LIST_CHARACTERS
        for text in self.items(field, distinct, MAX_NAMES):
            if room <= 0:
                self._note(field)
                break
            kept.append(self.text(field, text, limit))
            room -= len(kept[-1])
        return kept


def shortened(text: str, limit: int) -> str:
    """For a reader, who must see that there is more."""
    rest = len(text) - limit
    return f"{text[:limit]}[... cut: {rest:,} more characters]" if rest > 0 else text

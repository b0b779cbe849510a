"""The answer to a query or a report."""

from datetime import datetime
from typing import Any, NamedTuple


class Answer(NamedTuple):
    """The columns and rows that a query gave, and what they leave out."""

    columns: list[str]
    rows: list[tuple[Any, ...]]
    # How many more rows there are than the limit let through.
    rows_left: int = 0
    # The close times that were counted. `until` is exclusive, and None is no bound.
    since: datetime | None = None
    until: datetime | None = None
    # Sentences on all that was left out, and on how to get it. Show them with the rows.
    notes: tuple[str, ...] = ()

    def as_objects(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]

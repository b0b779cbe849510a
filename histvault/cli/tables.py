"""Printing the rows of a query or a report."""

from typing import TYPE_CHECKING

from histvault.cli import options
from histvault.cli.output import Table, err, print_csv, print_items
from histvault.model.times import rfc3339

if TYPE_CHECKING:
    from histvault.analytics.answer import Answer

TABULAR = [options.output_option("text", "json", "jsonl", "csv")]


def _cell(value: object) -> object:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return value


def print_answer(answer: "Answer", output: str) -> None:
    if output == "text":
        Table(*answer.columns).add([*map(_cell, row)] for row in answer.rows)
    elif output == "csv":
        print_csv(answer.columns, answer.rows)
    else:
        print_items(answer.as_objects(), output)
    if output == "text" and (answer.since or answer.until):
        bounds = (("from", answer.since), ("before", answer.until))
        told = " and ".join(f"{word} {rfc3339(time)}" for word, time in bounds if time)
        err(f"This counts the runs that closed {told}.")
    for note in answer.notes:
        err(note)

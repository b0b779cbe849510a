"""Printing the rows of a query or a report."""

from typing import TYPE_CHECKING

from histvault.cli import options
from histvault.cli.output import Table, print_csv, print_items

if TYPE_CHECKING:
    from histvault.analytics.answer import Answer

TABULAR = [options.output_option("text", "json", "jsonl", "csv")]


def print_answer(answer: "Answer", output: str) -> None:
    if output == "text":
        Table(*answer.columns).add(answer.rows)
    elif output == "csv":
        print_csv(answer.columns, answer.rows)
    else:
        print_items(answer.as_objects(), output)

"""The command `histvault sql`."""

import sys

import click

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import (
    progress,
)
from histvault.cli.tables import TABULAR, print_answer
from histvault.errors import BadInput, needs_extra


@command("sql", [click.argument("statement")], options.NAMESPACES, TABULAR)
async def sql(call: Invocation, statement: str) -> None:
    """Run DuckDB SQL over the tables runs, activities and events; - reads it from stdin."""
    from histvault.storage.opening import open_repository

    with needs_extra("analytics"):
        from histvault.analytics.sql import Scope, Tables
    call.prepare_for_work()
    if statement == "-":
        statement = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    if not statement.strip():
        raise BadInput("The statement is empty.")
    async with open_repository(call.settings) as repo:
        with progress("runs") as advance:
            answer = await Tables(repo, advance).query(Scope(call.namespaces), statement)
    print_answer(answer, call.output)


# A statement may begin with a comment, which looks like an option.
sql.ignore_unknown_options = True

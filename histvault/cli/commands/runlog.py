"""The command `histvault runlog`."""

import click

from histvault.cli.options import Invocation, command
from histvault.cli.output import out
from histvault.errors import BadInput, needs_extra, suggest


@command(
    "runlog",
    [
        click.argument("action", type=click.Choice(["ddl", "create", "sync"])),
        click.argument("name"),
    ],
)
async def runlog(call: Invocation, action: str, name: str) -> None:
    """Print or create a run log's table, or write the end rows that it lacks."""
    from histvault.storage.opening import open_repository

    with needs_extra("runlog"):
        from histvault.analytics.run_log import RunLog
        from histvault.analytics.run_log_table import RunLogTable
    entries = {entry.name: entry for entry in call.settings.run_logs}
    if name not in entries:
        raise BadInput(f"No [[run_logs]] entry is named {name!r}.{suggest(name, entries)}")
    if action == "ddl":
        out(RunLogTable(entries[name]).ddl())
    elif action == "create":
        RunLogTable(entries[name]).create()
    else:
        async with open_repository(call.settings) as repo:
            await RunLog(entries[name], repo).write_end_rows()

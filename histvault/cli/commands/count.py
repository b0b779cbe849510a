"""The command `histvault count`."""

from typing import Any

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import Table, err, out, print_json
from histvault.cli.reading import MANY_RUNS, opened_archive, search_of


@command("count", MANY_RUNS, options.OUTPUT)
async def count(call: Invocation, **which: Any) -> None:
    """Count archived runs; the filter may end in GROUP BY."""
    async with opened_archive(call) as archive:
        counted = await archive.count(search_of(call, **which))
    if call.output != "text":
        print_json(counted, call.output)
    else:
        out(f"Total: {counted.count}")
        if counted.groups:
            table = Table(*counted.groups[0].values, "Count")
            table.add((*group.values.values(), group.count) for group in counted.groups)
    for note in counted.notes:
        err(note)

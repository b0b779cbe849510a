"""The command `histvault fields`."""

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import Table, print_items
from histvault.cli.reading import opened_archive


@command("fields", options.NAMESPACES, options.OUTPUT)
async def fields(call: Invocation) -> None:
    """List the names that filters can use."""
    async with opened_archive(call) as archive:
        described = (await archive.names(call.namespaces)).described()
    if call.output != "text":
        print_items(described, call.output)
        return
    Table("Name", "Type", "").add(
        (each.name, " or ".join(each.types), "search attribute" if each.is_search_attribute else "")
        for each in described
    )

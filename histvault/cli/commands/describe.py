"""The command `histvault describe`."""

from typing import Any

from histvault.cli import options
from histvault.cli.one_run import ONE_RUN
from histvault.cli.options import Invocation, command
from histvault.cli.output import Table, out, print_json
from histvault.cli.reading import opened_archive


@command("describe", ONE_RUN, options.OUTPUT)
async def describe(call: Invocation, workflow_id: str, run_id: str | None) -> None:
    """Print a run's record; without a run id, the latest run's."""
    import msgspec

    async with opened_archive(call) as archive:
        record = await archive.describe(call.namespace, workflow_id, run_id)
        holds = await archive.holds_on(record)
    fields = msgspec.to_builtins(record) | ({"holds": holds} if holds else {})
    if call.output != "text":
        return print_json(fields, call.output)
    lists = {name: fields.pop(name) for name in ("activities", "children") if name in fields}
    fields.pop("searchAttributeTypes", None)
    Table("", "").add(_flattened(fields))
    for rows in lists.values():
        headings = list({name: None for row in rows for name in row})
        out()
        Table(*headings).add([row.get(name) for name in headings] for row in rows)
    return None


def _flattened(fields: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    rows = []
    for name, value in fields.items():
        if isinstance(value, dict):
            rows += _flattened(value, f"{prefix}{name}.")
        else:
            rows.append(
                (prefix + name, ", ".join(map(str, value)) if isinstance(value, list) else value)
            )
    return rows

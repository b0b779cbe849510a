"""The command `histvault describe`."""

import sys
from typing import Any

import click

from histvault.cli import options
from histvault.cli.one_run import DECODING, ONE_RUN
from histvault.cli.options import Invocation, command
from histvault.cli.output import Table, out, print_json
from histvault.cli.reading import opened_archive, print_payloads, tell_about_run


@command(
    "describe",
    ONE_RUN,
    DECODING,
    [
        click.option(
            "--payloads/--no-payloads",
            "with_payloads",
            default=None,
            help="Input, result, memo and summary. By default text has them, and JSON does not.",
        )
    ],
    options.OUTPUT,
)
async def describe(
    call: Invocation, workflow_id: str, run_id: str | None, decode: bool, with_payloads: bool | None
) -> None:
    """Print a run's record, input, result and memo; without a run id, the latest run's."""
    import msgspec

    from histvault.model.record import State

    if with_payloads is None:
        with_payloads = decode or call.output == "text"
    async with opened_archive(call) as archive:
        record, payloads = await archive.describe(call.namespace, workflow_id, run_id), None
        holds = await archive.holds_on(record)
        fields = msgspec.to_builtins(record) | ({"holds": holds} if holds else {})
        try:
            if with_payloads and record.state is State.ARCHIVED and not record.archival.minimal:
                payloads = await archive.payloads(*record.key, decode=decode)
        finally:
            # The record is of most use just when its history cannot be read.
            if call.output != "text":
                print_json(fields | ({"payloads": payloads} if payloads else {}), call.output)
            else:
                _print_record(fields)
                if payloads:
                    print_payloads(payloads)
            sys.stdout.flush()
        await tell_about_run(archive, record)


def _print_record(fields: dict[str, Any]) -> None:
    lists = {name: fields.pop(name) for name in ("activities", "children") if name in fields}
    fields.pop("searchAttributeTypes", None)
    Table("", "").add(_flattened(fields))
    for rows in lists.values():
        headings = list({name: None for row in rows for name in row})
        out()
        Table(*headings).add([row.get(name) for name in headings] for row in rows)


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

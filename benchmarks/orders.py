"""Runs of the usual size that need no worker, and so cost the machine little."""

import msgspec
from temporalio.client import Client

from dev.samples import make_order
from dev.scripted import complete, marker, scripted_run


async def scripted_order(client: Client, number: int) -> None:
    """Thirty events, a third of them with a payload, and no two payloads alike."""
    commands = [marker() for _ in range(25)]
    for place, command in enumerate(commands[:10]):
        details = command.record_marker_command_attributes.details["data"]
        details.payloads.add(
            metadata={"encoding": b"json/plain"},
            data=msgspec.json.encode(make_order(number * 10 + place)),
        )
    await scripted_run(client, f"order-{number}", [[*commands, complete()]])

"""The command `histvault import`."""

import sys
from typing import Literal

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import err, out, print_json, progress
from histvault.errors import BadInput

_FOLLOW_PAUSE_SECONDS = 30


@command(
    "import",
    [
        click.argument("locations", nargs=-1, required=True, metavar="PATH|URL..."),
        click.option("-f", "--follow", is_flag=True, help="Keep importing new files."),
        click.option(
            "-n", "--namespace", "namespaces", multiple=True, help="For files that name none."
        ),
        click.option("-w", "--workflow-id", help="For a file that holds none."),
        click.option("-r", "--run-id", help="Instead of the one in the file."),
        click.option(
            "--payloads",
            type=click.Choice(["raw", "decoded"], case_sensitive=False),
            help="How a JSON file holds its payloads, where that is ambiguous.",
        ),
    ],
    options.PROFILE,
    options.OUTPUT,
)
async def import_files(
    call: Invocation,
    locations: tuple[str, ...],
    follow: bool,
    workflow_id: str | None,
    run_id: str | None,
    payloads: Literal["raw", "decoded"] | None,
) -> int:
    """Import Cloud export files, native archives, packs and saved histories; - is stdin."""
    import asyncio
    from contextlib import suppress

    from histvault.importing.importer import Importer
    from histvault.importing.naming import Naming
    from histvault.importing.sources import STANDARD_INPUT
    from histvault.runtime.retries import FOREVER, retry_budget
    from histvault.runtime.tasks import stop_on_signals
    from histvault.storage.opening import open_repository

    if follow and STANDARD_INPUT in locations:
        raise BadInput("--follow is for folders and buckets, not for standard input.")
    call.prepare_for_work()
    # Storing takes many turns in threads, each of which would wait 5 ms for the busy reader.
    sys.setswitchinterval(0.0002)
    stop_on_signals()
    naming = Naming(call.namespace if call.namespaces else None, workflow_id, run_id)
    async with open_repository(call.settings, "write") as repo:
        with progress("runs") as advance:
            importer = Importer(repo, naming, err, advance, payloads)
            await importer.run(list(locations), following=follow)
            with retry_budget(FOREVER), suppress(asyncio.CancelledError):
                while follow:
                    await asyncio.sleep(_FOLLOW_PAUSE_SECONDS)
                    await importer.run(list(locations), following=follow)
    counts = importer.counts
    if call.output == "text":
        words = {"alreadyArchived": "already archived"}
        out(
            ", ".join(
                f"{n:,} {words.get(name, name)}"
                for name, n in counts.items()
                if n or name == "imported"
            )
        )
    else:
        print_json(counts, call.output)
    return EXIT_FAILED if counts["refused"] else 0

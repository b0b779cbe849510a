"""The command `histvault export`."""

import click

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import out, plural, print_json, progress
from histvault.errors import BadInput, needs_extra


@command(
    "export",
    [
        click.argument("location", metavar="DIR|URL"),
        click.option("--payloads", is_flag=True, help="Include whole events, payloads and all."),
        click.option("--decode", is_flag=True, help="Decode them through the codec server."),
        click.option("--full", is_flag=True, help="Write every day again."),
    ],
    options.CODEC,
    options.NAMESPACES,
    options.OUTPUT,
)
async def export(call: Invocation, location: str, payloads: bool, decode: bool, full: bool) -> None:
    """Write or update Parquet tables of runs, activities and events."""
    from pathlib import Path

    from histvault.retrieval.archive import Archive
    from histvault.runtime.tasks import stop_on_signals
    from histvault.settings import locate
    from histvault.storage.opening import open_repository
    from histvault.storage.stores import open_store

    with needs_extra("analytics"):
        from histvault.analytics.export import Export
    if decode and not payloads:
        raise BadInput("--decode needs --payloads.")
    call.prepare_for_work()
    target = open_store(locate(location, Path.cwd()), call.settings)
    target.is_private = payloads
    stop_on_signals()
    async with open_repository(call.settings) as repo:
        codec = Archive(repo).codec() if decode else None
        with progress("runs") as advance:
            exporting = Export(repo, target, payloads=payloads, codec=codec, progress=advance)
            done = await exporting.run_in_turn(call.namespaces, full=full)
    if call.output == "text":
        out(
            f"{plural(done.runs, 'run')} of {plural(done.days_written, 'day')} written, "
            f"{plural(done.days_removed, 'day')} removed"
        )
    else:
        days = {"daysWritten": done.days_written, "daysRemoved": done.days_removed}
        print_json({"runs": done.runs, "events": done.events, **days}, call.output)

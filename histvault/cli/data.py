"""Commands that bring histories in and get answers out."""

import re
import sys
from typing import TYPE_CHECKING, Any

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import (
    Table,
    err,
    out,
    plural,
    print_csv,
    print_items,
    print_json,
    progress,
)
from histvault.errors import BadInput, needs_extra, suggest

if TYPE_CHECKING:
    from histvault.analytics.sql import Answer

TABULAR = [options.output_option("text", "json", "jsonl", "csv")]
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
) -> int:
    """Import Cloud export files, native archives and saved JSON histories; - is stdin."""
    import asyncio
    from contextlib import suppress

    from histvault.cli.running import stop_on_signals
    from histvault.importing.importer import Importer
    from histvault.importing.naming import Naming
    from histvault.importing.sources import STANDARD_INPUT
    from histvault.runtime.retries import FOREVER, retry_budget
    from histvault.storage.repository import open_repository

    if follow and STANDARD_INPUT in locations:
        raise BadInput("--follow is for folders and buckets, not for standard input.")
    call.prepare_for_work()
    # Storing takes many turns in threads, each of which would wait 5 ms for the busy reader.
    sys.setswitchinterval(0.0002)
    stop_on_signals()
    naming = Naming(call.namespace if call.namespaces else None, workflow_id, run_id)
    async with open_repository(call.settings, "write") as repo:
        with progress("runs") as advance:
            importer = Importer(repo, naming, err, advance)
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


@command(
    "export",
    [
        click.argument("location", metavar="DIR|URL"),
        click.option("--payloads", is_flag=True, help="Include whole events, payloads and all."),
        click.option("--decode", is_flag=True, help="Decode them through the codec server."),
        click.option("--full", is_flag=True, help="Write every day again, as after a rebuild."),
    ],
    options.CODEC,
    options.NAMESPACES,
    options.OUTPUT,
)
async def export(call: Invocation, location: str, payloads: bool, decode: bool, full: bool) -> None:
    """Write or update Parquet tables of runs, activities and events."""
    from pathlib import Path

    from histvault.retrieval.archive import Archive
    from histvault.settings import locate
    from histvault.storage.repository import open_repository
    from histvault.storage.stores import open_store

    with needs_extra("analytics"):
        from histvault.analytics.export import Export
    if decode and not payloads:
        raise BadInput("--decode needs --payloads.")
    call.prepare_for_work()
    target = open_store(locate(location, Path.cwd()), call.settings)
    async with open_repository(call.settings) as repo:
        codec = Archive(repo).codec() if decode else None
        with progress("runs") as advance:
            exporting = Export(repo, target, payloads=payloads, codec=codec, progress=advance)
            done = await exporting.run(call.namespaces, full=full)
    if call.output == "text":
        out(
            f"{plural(done.runs, 'run')} of {plural(done.days_written, 'day')} written, "
            f"{plural(done.days_removed, 'day')} removed"
        )
    else:
        days = {"daysWritten": done.days_written, "daysRemoved": done.days_removed}
        print_json({"runs": done.runs, "events": done.events, **days}, call.output)


def _print_answer(answer: "Answer", output: str) -> None:
    if output == "text":
        Table(*answer.columns).add(answer.rows)
    elif output == "csv":
        print_csv(answer.columns, answer.rows)
    else:
        print_items(answer.as_objects(), output)


@command("sql", [click.argument("statement")], options.NAMESPACES, TABULAR)
async def sql(call: Invocation, statement: str) -> None:
    """Run DuckDB SQL over the tables runs, activities and events; - reads it from stdin."""
    from histvault.storage.repository import open_repository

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
    _print_answer(answer, call.output)


# A statement may begin with a comment, which looks like an option.
sql.ignore_unknown_options = True


def _whole_number(text: str) -> int:
    if not re.fullmatch(r"\d{1,3}([,_ ]?\d{3})*", text.strip(), re.ASCII):
        raise ValueError(f"{text!r} is not a whole number such as 500000 or 500,000.")
    return int(re.sub(r"\D", "", text))


@command(
    "report",
    [
        click.argument("name", required=False),
        *options.FILTER[1:],
        click.option("--limit", type=int, help="At most this many rows (50)."),
        click.option("--price", type=float, help="Of a million actions (50)."),
        click.option(
            "--threshold",
            type=_whole_number,
            metavar="BYTES",
            help="History bytes, for eviction (500000).",
        ),
        click.option("--min-wait", metavar="DURATION", help="What eviction calls a wait (10s)."),
    ],
    options.NAMESPACES,
    TABULAR,
)
async def report(call: Invocation, name: str | None, **given: Any) -> None:
    """Answer a common question; without a name, list the reports."""
    from histvault.analytics import reports
    from histvault.storage.repository import open_repository

    if name is None:
        Table("Report", "").add((each, found.about) for each, found in reports.REPORTS.items())
        return
    with needs_extra("analytics"):
        from histvault.analytics.sql import Tables
    call.prepare_for_work()
    question = reports.ReportRequest(
        name, **{key: value for key, value in given.items() if value is not None}
    )
    async with open_repository(call.settings) as repo:
        with progress("runs") as advance:
            answer = await reports.answer(Tables(repo, advance), question, call.namespaces)
    _print_answer(answer, call.output)


@command(
    "runlog",
    [
        click.argument("action", type=click.Choice(["ddl", "create", "sync"])),
        click.argument("name"),
    ],
)
async def runlog(call: Invocation, action: str, name: str) -> None:
    """Print or create a run log's table, or write the end rows that it lacks."""
    from histvault.storage.repository import open_repository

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
